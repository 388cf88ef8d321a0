from collections.abc import Iterator
from pathlib import Path

import tyro
from torch import Tensor
from tqdm import tqdm

from diffpillars.cli.options import Model, Overwrite, claim, command
from diffpillars.data.clevr import scenes_path
from diffpillars.data.splits import open_split
from diffpillars.errors import InputError, concerning
from diffpillars.files import load_image
from diffpillars.geometry import Camera

Inputs = Iterator[tuple[Tensor, Camera | None]]


def detect(
    images: tyro.conf.Positional[tuple[Path, ...]] = (),
    *,
    out: Path,
    options: Model,
    data: Path | None = None,
    split: str = "val",
    camera: Path | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Writes a scene file, OUT/<image stem>.json, for each image.

    Args:
        images: Image files.
        out: The folder for the scene files.
        data: A labelled data set, in place of image files. Its records give the cameras.
        split: The split of --data.
        camera: The images' camera, as JSON or in a scene file. By default, CLEVR's nominal one.
    """
    if bool(images) == bool(data):
        raise InputError("give either image files or --data")
    if data and camera:
        raise InputError("--camera goes with image files: --data brings its own cameras")
    if data:
        paths, inputs = _split(data, split)
    else:
        known = Camera.load(camera) if camera else None
        paths, inputs = list(images), ((load_image(path), known) for path in images)
    targets = [out / f"{path.stem}.json" for path in paths]
    claim(targets, overwrite)

    # Nothing is written until every image has been read, so a failed command can simply be rerun.
    model, scenes = options.load(), []
    progress = tqdm(paths, desc="detect", unit="image", disable=None)
    for path, (image, its_camera) in zip(progress, inputs, strict=True):
        with concerning(path):
            scenes.append(model.reconstruct(image, its_camera, **options.sampling))
    for scene, target in zip(scenes, targets, strict=True):
        scene.save(target)
    objects = sum(len(scene.objects) for scene in scenes)
    print(f"Wrote {len(scenes)} scene file(s) with {objects} objects to {out}")
    if scenes[0].camera.nominal:
        print("The images have no camera of their own, so CLEVR's nominal camera was assumed.")


def _split(root: Path, split: str) -> tuple[list[Path], Inputs]:
    folder = root / "images" / split
    unlabelled = [] if scenes_path(root, split).exists() else sorted(folder.glob("*.[pP][nN][gG]"))
    if unlabelled:  # as CLEVR's test split is
        return unlabelled, ((load_image(path), None) for path in unlabelled)
    dataset = open_split(root, split)
    views = map(dataset.view, range(len(dataset)))
    return dataset.paths, ((view.image, view.truth.camera) for view in views)


main = command("detect", detect)
