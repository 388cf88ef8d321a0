import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tyro
from torch import Tensor
from tqdm import tqdm

from diffpillars.cli.claims import claim
from diffpillars.cli.options import Model, Overwrite, command
from diffpillars.data.apollo import Apollo, apollo_camera, is_apollo
from diffpillars.data.apollo_files import write_poses
from diffpillars.data.clevr import scenes_path
from diffpillars.data.kitti import Calibration, Kitti, as_results, is_kitti
from diffpillars.data.kitti_files import CLASSES, write_results
from diffpillars.data.meshes import write_obj
from diffpillars.data.splits import open_split
from diffpillars.errors import InputError, concerning
from diffpillars.files import remove
from diffpillars.geometry import Camera, Scene
from diffpillars.geometry.cars import Cars, Mesh, as_scene, posed
from diffpillars.images import load_image, save_image
from diffpillars.models import base
from diffpillars.models.baam import Baam
from diffpillars.models.roi import RoiDetector
from diffpillars.staging import install

SCENE, RESULT, PICTURE = "{}.json", "data/{}.txt", "pictures/{}.png"
POSES, MESHES = "car_poses/{}.json", "meshes/{}.obj"
OVERLAY, PLAN = "overlays/{}.png", "above/{}.png"
KINDS = SCENE, RESULT, PICTURE, POSES, MESHES, OVERLAY, PLAN
UNFINISHED = "unfinished-results"  # holds those that are to replace earlier ones


class Shown(NamedTuple):
    image: Tensor
    camera: Camera | None = None
    truth: Scene | None = None
    cars: Cars | None = None
    counted: Callable[[Cars, Camera], Cars] = lambda found, camera: found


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
    resume: bool = False,
    overwrite: Overwrite = False,
) -> None:
    """Writes a scene file, OUT/<image stem>.json, for each image.

    With KITTI's data or calibration, it also writes the official OUT/data/<image stem>.txt.
    BAAM also writes its official results to OUT/car_poses, its meshes to OUT/meshes, and pictures
    to OUT/overlays and OUT/above.

    An image that cannot be read stops no other. The command names it, and exits with status 1.

    Args:
        images: Image files.
        out: The folder for the scene files.
        data: A labelled data set, in place of image files. Its records give the cameras.
        split: The split of --data.
        camera: The images' camera, as JSON, a scene file or KITTI's calibration (.txt). Without
            one, DiffusionPillars assumes CLEVR's nominal camera, and BAAM ApolloCar3D's.
        pictures: Also draw the boxes in the image and from above, and a --bca model's scores,
            as OUT/pictures/<image stem>.png.
        resume: Continue an interrupted command, and skip the images that have their results.
    """
    if resume and overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    if bool(images) == bool(data):
        raise InputError("give either image files or --data")
    if data and camera:
        raise InputError("--camera goes with image files: --data brings its own cameras")
    inputs = _split(data, split) if data else _files(list(images), camera)
    claim(out, [out / SCENE.format(path.stem) for path in inputs.paths], overwrite or resume)
    model = options.load()
    if data and pictures and inputs.is_kitti:  # whose pictures show the model's own classes
        inputs = _split(data, split, model.classes)
    names = [POSES, MESHES, OVERLAY, PLAN] if isinstance(model, Baam) else []
    names += [RESULT] * inputs.is_kitti + [PICTURE] * pictures
    targets = [out / name.format(path.stem) for name in (*names, SCENE) for path in inputs.paths]
    claim(out, targets, overwrite or resume)
    if overwrite:
        remove(out / UNFINISHED)
    # Earlier results are replaced only once every image is done, so that two runs never mix.
    replaces = (out / UNFINISHED).exists() if resume else any(map(Path.exists, targets))
    folder = out / UNFINISHED if replaces else out

    def detect_one(index: int, files: dict[str, Path]) -> Scene:
        shown = inputs.read(index)
        with concerning(inputs.paths[index]):
            if isinstance(model, Baam):
                scene = _write_cars(model, shown, files)
            else:
                scene = model.reconstruct(shown.image, shown.camera, **options.sampling(model))
        if RESULT in files:
            write_results(as_results([scene]), files[RESULT])
        if PICTURE in files:
            save_image(_picture(model, shown, scene), files[PICTURE])
        scene.save(files[SCENE])  # last, so an image that has its scene file has all its files
        return scene

    counts, failures, is_nominal, written = [], [], False, set[Path]()
    for index, path in enumerate(tqdm(inputs.paths, desc="detect", unit="image", disable=None)):
        files = {name: folder / name.format(path.stem) for name in (*names, SCENE)}
        if resume and all(map(Path.exists, files.values())):
            if (scene := Scene.load(files[SCENE])).weights != model.fingerprint:
                raise InputError(f"{files[SCENE]} is by other weights: pass --overwrite instead")
        else:
            try:
                scene = detect_one(index, files)
            except InputError as error:
                failures.append(error)
                continue
        counts.append(len(scene.objects))
        is_nominal |= scene.camera.nominal
        written |= {out / file.relative_to(folder) for file in files.values()}
    if replaces and folder.exists():
        install(folder, out)
        remove(folder)

    every = (out / kind.format(path.stem) for path in inputs.paths for kind in KINDS)
    if stale := [path for path in every if path not in written and path.exists()]:
        print(
            f"{len(stale)} file(s) of an earlier run were not replaced, such as {stale[0]}. "
            "Do not score them with the new ones.",
            file=sys.stderr,
        )
    if counts:
        print(f"Wrote {len(counts)} scene file(s) with {sum(counts)} objects to {out}")
        for name in {RESULT, POSES}.intersection(names):
            print(f"The official result files are in {(out / name).parent}")
    if is_nominal:
        print("The images have no camera of their own, so CLEVR's nominal camera was assumed.")
    if len(failures) == len(inputs.paths) == 1:
        raise failures[0]
    if failures:
        summary = f"{len(failures)} of {len(inputs.paths)} images failed, and have no new result:"
        raise InputError("\n  ".join([summary, *map(str, failures)]))


def _write_cars(model: Baam, shown: Shown, files: dict[str, Path]) -> Scene:
    from diffpillars.viz.cars import from_above, overlay  # matplotlib is slow to import

    camera, faces = shown.camera or apollo_camera(shown.image.shape[1:]), model.templates.faces
    found = shown.counted(model.find_cars(shown.image, camera), camera)
    write_poses(found, files[POSES])
    write_obj(Mesh(posed(found.vertices, found.poses), faces), files[MESHES])
    save_image(overlay(shown.image, camera, found, faces), files[OVERLAY])
    save_image(from_above(camera, found, faces, shown.cars), files[PLAN])
    return as_scene(found, camera, model.fingerprint)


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


def _split(root: Path, split: str, classes: Sequence[str] = (*CLASSES,)) -> Inputs:
    has_records = is_kitti(root) or is_apollo(root, split) or scenes_path(root, split).exists()
    unlabelled = [] if has_records else sorted((root / "images" / split).glob("*.[pP][nN][gG]"))
    if unlabelled:  # as CLEVR's test split is
        return _files(unlabelled, None)
    dataset = open_split(root, split, classes)

    def read(index: int) -> Shown:
        view = dataset.view(index)
        shown = Shown(view.image, view.truth.camera, view.truth if view.truth.objects else None)
        if isinstance(dataset, Apollo):
            return shown._replace(cars=view.cars, counted=partial(dataset.counted, index))
        return shown

    return Inputs(dataset.paths, read, isinstance(dataset, Kitti))


main = command("detect", detect)
