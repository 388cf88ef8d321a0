"""Migrates a model's tensors and config, as weights files and checkpoints both hold them.

| Version | Differs from the next in that |
|---|---|
| 1 | some tensors have other names, and the presets limit the number of detections |
| 2 | `published` stands for all of a release's conventions, and DD3D's FPN has other names |

The tables are keyed by the names of this package's classes, and hold for their subclasses too.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor

Entry = TypeVar("Entry")

# For each dotted part of a tensor's name in version 1, what it is called today.
VERSION_1_NAMES = {
    "CaDDN": {"enlarge": "upsample"},
    "RoiDetector": {
        "enlarge": "upsample",
        "visual_doubt": "visual_log_variance",
        "attribute_doubt": "attribute_log_variance",
    },
    "Baam": {
        "proposer": "rpn",
        "points": "keypoints",
        "trust": "keypoint_gate",
        "placing": "translation_features",
        "turning": "rotation_features",
        "shares": "fusion_weights",
    },
}
# For each layer of version 2 and earlier that has moved, its path today.
VERSION_2_PATHS = {
    "DD3D": {"fpn.laterals": "fpn.fpn.inner_blocks", "fpn.outputs": "fpn.fpn.layer_blocks"},
}
# The presets' limits on detections in version 1, as (field, value).
VERSION_1_CAPS = {
    "DiffusionPillars": [("max_objects", 32)],
    "CaDDN": [("max_objects", 32), ("max_objects", 500), ("candidates", 4096)],
    "RoiDetector": [("max_objects", 16), ("max_objects", 50)],
}
# The fields that `published` stands for, up to version 2.
PUBLISHED_FIELDS = {
    "CaDDN": {"transform": "keep_focal", "edge_anchors": True, "float32": True},
    "RoiDetector": {
        "transform": "letterbox",
        "release_coding": True,
        "residual_bca": True,
        "float32": True,
    },
    "MonoFlex": {"transform": "pad", "release_coding": True, "float32": True},
}
# The tags of bundled weights whose files are older than tags, by their fingerprints.
BUNDLED_TAGS = {"277d113555b18a84": {"bf16", "renders-clevr"}}


def migrate_tensors(kind: type, tensors: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
    """The stored tensors of a model of this class, or of its optimiser, under today's names."""
    renames: dict[str, str] = {}
    if version == 1:
        renames |= _entry(VERSION_1_NAMES, kind, {})
    if version <= 2:
        renames |= _entry(VERSION_2_PATHS, kind, {})
    return {_renamed(name, renames): tensor for name, tensor in tensors.items()}


def migrate_config(kind: type, fields: Any, version: int) -> Any:
    """The stored config of a model of this class, as decoded JSON, with today's fields."""
    if version <= 2 and isinstance(fields, dict) and fields.get("published") is True:
        return fields | _entry(PUBLISHED_FIELDS, kind, {})
    return fields


def lift_caps(kind: type, fields: Any, version: int) -> Any:
    """A weights file's config without version 1's limits, which then take their defaults."""
    if version != 1 or not isinstance(fields, dict):
        return fields
    caps = _entry(VERSION_1_CAPS, kind, [])
    return {
        name: lift_caps(kind, value, version)
        for name, value in fields.items()
        if (name, value) not in caps
    }


def stored_tags(metadata: Mapping[str, str]) -> set[str]:
    """The tags of a weights file or a checkpoint. Versions 1 and 2 have none of their own."""
    if "tags" in metadata:
        return set(metadata["tags"].split())
    return set(BUNDLED_TAGS.get(metadata.get("fingerprint", ""), ()))


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    """A dotted name with these replacements, each of one or more whole parts."""
    dotted = f".{name}."
    for old, new in renames.items():
        dotted = dotted.replace(f".{old}.", f".{new}.")
    return dotted[1:-1]


def _entry(table: Mapping[str, Entry], kind: type, default: Entry) -> Entry:
    """The table's entry for this class, or for the class of this package that it derives from."""
    for base in kind.__mro__:
        if base.__module__.startswith("diffpillars.") and base.__name__ in table:
            return table[base.__name__]
    return default
