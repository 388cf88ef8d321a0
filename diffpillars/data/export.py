"""Writes generated scenes in CLEVR's layout, with cameras, depth and masks beside it."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image
from tqdm import trange

from diffpillars.data.clevr import FORMAT_VERSION, SceneRecord, scenes_path
from diffpillars.data.clevr_look import trace
from diffpillars.data.synthetic import DIRECTIONS, SyntheticClevr, offset_along
from diffpillars.files import atomic, write_json
from diffpillars.images import save_image
from diffpillars.staging import staging

FOLDERS = ("images", "edits", "depth", "masks")
RELATION_MARGIN = 0.2  # how far to one side an object must be to count as "left of" another


def split_paths(root: Path, split: str) -> list[Path]:
    """Everything that `write_split` creates."""
    return [scenes_path(root, split), *(root / folder / split for folder in FOLDERS)]


def write_split(scenes: SyntheticClevr, root: Path) -> None:
    """All or nothing. It replaces every file of an earlier split of this name."""
    sets = {Path(folder, scenes.split): f"CLEVR_{scenes.split}_*" for folder in FOLDERS}
    with staging(root, sets) as staged:
        _write_files(scenes, staged)


def _write_files(scenes: SyntheticClevr, root: Path) -> None:
    images, edits, depths, masks = (root / folder / scenes.split for folder in FOLDERS)
    entries = []
    for index in trange(len(scenes), desc="generate", unit="scene", disable=None):
        record, shots = scenes.describe(index)
        raster, name = trace(shots, scenes.samples, scenes.device), record.image_filename
        for image, folder in zip(raster.image, (images, edits), strict=False):
            save_image(image, folder / name)
        with atomic((depths / name).with_suffix(".npy")) as path:
            np.save(path, raster.depth[0].cpu().numpy())
        with atomic(masks / name) as path:
            Image.fromarray((raster.mask[0] + 1).byte().cpu().numpy()).save(path)
        entries.append(official_entry(record, scenes.split, index))

    info = {
        "format_version": FORMAT_VERSION,
        "split": scenes.split,
        "seed": scenes.seed,
        "samples": scenes.samples,
    }
    write_json(scenes_path(root, scenes.split), {"info": info, "scenes": entries})


def official_entry(record: SceneRecord, split: str, index: int) -> dict[str, Any]:
    """The record, with the remaining fields that CLEVR's scene files have."""
    relationships = {
        direction: [
            [
                i
                for i, item in enumerate(record.objects)
                if offset_along(direction, item, origin) > RELATION_MARGIN
            ]
            for origin in record.objects
        ]
        for direction in DIRECTIONS
    }
    return msgspec.to_builtins(record) | {
        "split": split,
        "image_index": index,
        "directions": DIRECTIONS | {"above": (0.0, 0.0, 1.0), "below": (0.0, 0.0, -1.0)},
        "relationships": relationships,
    }
