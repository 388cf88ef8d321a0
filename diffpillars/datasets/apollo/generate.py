"""Writes generated streets in ApolloCar3D's layout."""

from pathlib import Path

from diffpillars.datasets.apollo.labels import write_coco, write_poses
from diffpillars.datasets.apollo.mesh_files import TEMPLATES_FOLDER, read_templates, write_templates
from diffpillars.datasets.apollo.streets import SIZE, Streets
from diffpillars.errors import InputError
from diffpillars.files import check_split_name
from diffpillars.images import save_image
from diffpillars.io.locks import claim
from diffpillars.io.staging import staging
from diffpillars.runtime.console import progress_bar


def generate_streets(
    out: Path,
    count: int = 100,
    split: str = "train",
    width: int = SIZE[0],
    height: int = SIZE[1],
    seed: int = 0,
    overwrite: bool = False,
) -> Path:
    """Draws procedural cars on random streets, into ApolloCar3D's layout with GSNet's labels.

    Args:
        out: The data set's folder.
        count: The number of scenes.
        split: The split's name. Splits of one seed hold different scenes.
        width: The images' width, in pixels.
        height: The images' height, in pixels.
        seed: Decides every random choice.
        overwrite: Replace the split if it already exists.
    """
    check_split_name(split)
    out = Path(out)
    streets = Streets(count, split, seed, (width, height))
    coco = Path("annotations", f"apollo_{split}.json")
    templates = out / TEMPLATES_FOLDER
    folders = {Path(split, name): f"{split}_*" for name in ("images", "car_poses")}
    with claim(out, [out / split, out / coco], overwrite):
        if templates.exists() and not read_templates(templates).matches(streets.templates):
            raise InputError(
                f"{templates} holds other cars than the streets': choose another --out"
            )
        with staging(out, folders) as staged:
            labels = {}
            for index in progress_bar(range(count), "generate", "image"):
                sample = streets[index]
                name = streets.source(index)
                labels[name.name] = sample.instances
                save_image(sample.image, staged / split / "images" / name)
                write_poses(sample.instances, staged / split / "car_poses" / f"{name.stem}.json")
            write_coco(labels, streets.camera, staged / coco)
            if not templates.exists():
                write_templates(streets.templates, staged / TEMPLATES_FOLDER)
    return out
