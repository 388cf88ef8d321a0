from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tyro
from torch import Tensor
from tqdm import tqdm

from diffpillars.cli.options import Model, Overwrite, claim, command
from diffpillars.data.clevr import scenes_path
from diffpillars.data.kitti import Calibration, Kitti, as_results, is_kitti
from diffpillars.data.kitti_files import write_results
from diffpillars.data.splits import open_split
from diffpillars.errors import InputError, concerning
from diffpillars.files import load_image, save_image
from diffpillars.geometry import Camera, Scene
from diffpillars.models import base
from diffpillars.models.roi import RoiDetector


class Shown(NamedTuple):
    image: Tensor
    camera: Camera | None = None
    truth: Scene | None = None


class Inputs(NamedTuple):
    paths: list[Path]
    read: Callable[[int], Shown]
    is_kitti: bool = False


def detect(
    images: tyro.conf.Positional[tuple[Path, ...]] = (),
    *,
    out: Path,
    options: Model,
    data: Path | None = None,
    split: str = "val",
    camera: Path | None = None,
    pictures: bool = False,
    overwrite: Overwrite = False,
) -> None:
    """Writes a scene file, OUT/<image stem>.json, for each image.

    With KITTI's data or calibration, it also writes the official OUT/data/<image stem>.txt.

    Args:
        images: Image files.
        out: The folder for the scene files.
        data: A labelled data set, in place of image files. Its records give the cameras.
        split: The split of --data.
        camera: The images' camera, as JSON, a scene file or KITTI's calibration (.txt). Without
            one, DiffusionPillars assumes CLEVR's nominal camera.
        pictures: Also draw the boxes in the image and from above, and any BCA's relation scores,
            as OUT/pictures/<image stem>.png.
    """
    if bool(images) == bool(data):
        raise InputError("give either image files or --data")
    if data and camera:
        raise InputError("--camera goes with image files: --data brings its own cameras")
    inputs = _split(data, split) if data else _files(list(images), camera)
    stems = [path.stem for path in inputs.paths]
    targets = [out / f"{stem}.json" for stem in stems]
    results = [out / "data" / f"{stem}.txt" for stem in stems if inputs.is_kitti]
    figures = [out / "pictures" / f"{stem}.png" for stem in stems if pictures]
    claim(targets + results + figures, overwrite)

    # Nothing is written until every image has been read, so a failed command can simply be rerun.
    model, scenes = options.load(), []
    for index, path in enumerate(tqdm(inputs.paths, desc="detect", unit="image", disable=None)):
        shown = inputs.read(index)
        with concerning(path):
            scenes.append(model.reconstruct(shown.image, shown.camera, **options.sampling(model)))
    for scene, target in zip(scenes, targets, strict=True):
        scene.save(target)
    for scene, target in zip(scenes, results, strict=False):
        write_results(as_results([scene]), target)
    for index, target in enumerate(tqdm(figures, desc="draw", disable=None if figures else True)):
        save_image(_picture(model, inputs.read(index), scenes[index]), target)

    objects = sum(len(scene.objects) for scene in scenes)
    print(f"Wrote {len(scenes)} scene file(s) with {objects} objects to {out}")
    if results:
        print(f"KITTI's result files are in {out / 'data'}")
    if scenes[0].camera.nominal:
        print("The images have no camera of their own, so CLEVR's nominal camera was assumed.")


def _picture(model: base.Model[Any], shown: Shown, scene: Scene) -> Tensor:
    from diffpillars.viz.boxes import boxes_figure  # matplotlib is slow to import

    has_bca = isinstance(model, RoiDetector) and model.config.bca
    relations = model.relations(shown.image, scene.camera) if has_bca else None  # type: ignore[operator]
    return boxes_figure(shown.image, scene, model.classes, shown.truth, relations)


def _files(paths: list[Path], camera: Path | None) -> Inputs:
    if camera and camera.suffix.lower() == ".txt":
        calibration = Calibration.load(camera)

        def read(index: int) -> Shown:
            image = load_image(paths[index])
            return Shown(image, calibration.camera(image.shape[1:]))

        return Inputs(paths, read, is_kitti=True)
    known = Camera.load(camera) if camera else None
    return Inputs(paths, lambda index: Shown(load_image(paths[index]), known))


def _split(root: Path, split: str) -> Inputs:
    has_records = is_kitti(root) or scenes_path(root, split).exists()
    unlabelled = [] if has_records else sorted((root / "images" / split).glob("*.[pP][nN][gG]"))
    if unlabelled:  # as CLEVR's test split is
        return _files(unlabelled, None)
    dataset = open_split(root, split)

    def read(index: int) -> Shown:
        view = dataset.view(index)
        return Shown(view.image, view.truth.camera, view.truth if view.truth.objects else None)

    return Inputs(dataset.paths, read, isinstance(dataset, Kitti))


main = command("detect", detect)
