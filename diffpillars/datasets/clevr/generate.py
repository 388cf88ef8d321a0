"""Writes generated scenes in CLEVR's layout, with cameras, depth and masks beside it."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from diffpillars.datasets.clevr.layouts import CLEVR_COUNTS, DIRECTIONS, offset_along
from diffpillars.datasets.clevr.records import (
    FORMAT_VERSION,
    OFFICIAL_SIZE,
    SceneRecord,
    scenes_path,
)
from diffpillars.datasets.clevr.synthetic import SyntheticClevr
from diffpillars.datasets.clevr.tracing import trace
from diffpillars.files import atomic, check_split_name, write_json
from diffpillars.images import save_image
from diffpillars.io.locks import claim
from diffpillars.io.staging import staging
from diffpillars.runtime.console import progress_bar
from diffpillars.runtime.devices import choose_device

FOLDERS = ("images", "edits", "depth", "masks")
RELATION_MARGIN = 0.2  # how far to one side an object must be to count as "left of" another


def generate_clevr(
    out: Path,
    count: int = 100,
    split: str = "train",
    width: int = OFFICIAL_SIZE[0],
    height: int = OFFICIAL_SIZE[1],
    samples: int = 16,
    edits: bool = False,
    objects: tuple[int, int] = CLEVR_COUNTS,
    continuous: float = 0.0,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> Path:
    """Traces random scenes into CLEVR's layout, with cameras, depth and masks.

    Args:
        out: The data set's folder.
        count: The number of scenes.
        split: The split's name. Splits of one seed hold different scenes.
        width: The images' width, in pixels.
        height: The images' height, in pixels.
        samples: The number of paths that are traced for each pixel.
        edits: Also trace each scene after an edit or from another view, to train the renderer on.
        objects: The fewest and the most objects in a scene, from 0 to 15.
        continuous: The share of scenes whose objects have any size, in place of CLEVR's two.
        seed: Decides every random choice.
        device: cpu, cuda, cuda:N, or auto for a GPU if one is usable.
        overwrite: Replace every file of the split if it already exists.
    """
    check_split_name(split)
    out = Path(out)
    size = (width, height)
    place = choose_device(device, ["trace_scenes"])
    scenes = SyntheticClevr(count, split, seed, size, samples, edits, place, objects, continuous)
    folders = {Path(folder, split): f"CLEVR_{split}_*" for folder in FOLDERS}
    targets = [scenes_path(out, split), *(out / folder for folder in folders)]
    with claim(out, targets, overwrite), staging(out, folders) as staged:
        _write_files(scenes, staged)
    return out


def _write_files(scenes: SyntheticClevr, root: Path) -> None:
    images = root / "images" / scenes.split
    edits = root / "edits" / scenes.split
    depths = root / "depth" / scenes.split
    masks = root / "masks" / scenes.split
    entries = []
    for index in progress_bar(range(len(scenes)), "generate", "scene"):
        record, inputs = scenes.describe(index)
        raster = trace(inputs, scenes.samples, scenes.device)
        name = record.image_filename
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
