"""`detect`: runs a model over images, and writes a scene file and any result files for each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from diffpillars.console import log, progress_bar
from diffpillars.datasets.base import DetectionDataset, Writer
from diffpillars.datasets.catalog import DATASETS, as_dataset, dataset_class
from diffpillars.datasets.image_files import ImageFiles
from diffpillars.errors import InputError
from diffpillars.files import atomic, remove
from diffpillars.inference import predict_dataset
from diffpillars.locks import claim
from diffpillars.models.base import Model
from diffpillars.models.catalog import as_model
from diffpillars.staging import install
from diffpillars.structures import Camera, Scene

SCENE = "{}.json"
UNFINISHED = "unfinished-results"  # holds new results until they can replace the earlier ones


class DetectionSummary(NamedTuple):
    scenes: list[Path]  # the scene files
    objects: int  # in all of them
    folders: list[Path]  # the subfolders that hold result files and pictures
    assumed_camera: bool  # whether any image got the model's nominal camera
    estimated_camera: bool  # whether any got one that the model estimated


class ImagesFailed(InputError):
    """Some images have no result. Those of the others were written, as `summary` says."""

    def __init__(
        self, failures: Sequence[InputError], count: int, summary: DetectionSummary
    ) -> None:
        lead = [f"{len(failures)} of {count} images failed, and have no new result:"] * (count > 1)
        super().__init__("\n  ".join([*lead, *map(str, failures)]))
        self.summary = summary


def detect(
    model: Model[Any] | str | Path | None,
    images: Sequence[str | Path] = (),
    *,
    out: str | Path,
    data: Any = None,
    split: str = "val",
    camera: Camera | str | Path | None = None,
    pictures: bool = False,
    force: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    **sampling: Any,
) -> DetectionSummary:
    """Writes ``out/<image stem>.json`` for each image, and the data set's official result files.

    The arguments are the options of `diffpillars detect`. `model` may be a weights file, or None
    for the bundled weights. `data` may be a folder or any `Dataset` of `Sample`s.

    Raises:
        InputError: if an option cannot be used, or at the end if any image could not be read,
            or if an image file is one that the model cannot explain.
    """
    if resume and overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    if bool(images) == (data is not None):
        raise InputError("give either image files or --data")
    if data is not None and camera:
        raise InputError("--camera goes with image files: --data brings its own cameras")
    model, out = as_model(model), Path(out)
    options = model.inference_options(**sampling)
    paths = [images] if isinstance(images, str | Path) else images or _unlabelled(data, split)
    if paths:
        dataset: DetectionDataset = ImageFiles([*map(Path, paths)], camera, model.camera_for)
    else:
        dataset = as_dataset(data, split, model.classes)
    writers: dict[str, Writer] = {**dataset.writers(model), **model.writers(pictures)}
    writers[SCENE] = lambda sample, found, path: found.scene.save(path)  # last: it marks completion
    stems = [dataset.source(index).stem for index in range(len(dataset))]
    targets = [out / pattern.format(stem) for pattern in reversed(writers) for stem in stems]

    with claim(out, targets, overwrite or resume):
        if overwrite:
            remove(out / UNFINISHED)
        # Earlier results are replaced only once every image is done, so that two runs never mix.
        replaces = (out / UNFINISHED).exists() if resume else any(map(Path.exists, targets))
        folder = out / UNFINISHED if replaces else out
        done = _finished(folder, stems, writers, model.fingerprint) if resume else {}
        waiting, failures = [index for index in range(len(stems)) if index not in done], {}
        results = predict_dataset(
            model, dataset, waiting, options, checks=bool(paths) and not force
        )
        for index, result in progress_bar(results, "detect", "image", total=len(waiting)):
            if isinstance(result, InputError):
                failures[index] = result
                continue
            sample, prediction = result
            for pattern, write in writers.items():
                with atomic(folder / pattern.format(stems[index])) as partial:
                    write(sample, prediction, partial)
            done[index] = _brief(prediction.scene)
        if replaces and folder.exists():
            install(folder, out)
            remove(folder)

    written = {out / pattern.format(stems[index]) for pattern in writers for index in done}
    known = {*writers, *model.writers(True), *(x for kind in DATASETS for x in kind.result_files)}
    every = (out / pattern.format(stem) for stem in stems for pattern in sorted(known))
    if stale := [path for path in every if path not in written and path.exists()]:
        log(
            f"{len(stale)} file(s) of an earlier run were not replaced, such as {stale[0]}. "
            "Do not score them with the new ones."
        )
    summary = DetectionSummary(
        [out / SCENE.format(stems[index]) for index in sorted(done)],
        sum(count for count, _ in done.values()),
        [(out / pattern).parent for pattern in writers if pattern != SCENE],
        any(camera.nominal for _, camera in done.values()),
        any(camera.estimated for _, camera in done.values()),
    )
    if failures:
        raise ImagesFailed([failures[index] for index in sorted(failures)], len(stems), summary)
    return summary


def _unlabelled(data: Any, split: str) -> list[Path]:
    """The images of a folder that has ``images/<split>`` but no labels, as CLEVR's test split."""
    if not isinstance(data, str | Path) or dataset_class(Path(data), split):
        return []
    return sorted(Path(data, "images", split).glob("*.[pP][nN][gG]"))


def _finished(
    folder: Path, stems: Sequence[str], writers: Mapping[str, Writer], weights: str | None
) -> dict[int, tuple[int, Camera]]:
    """The `_brief` of each image that an interrupted run finished, by its index."""
    if weights is None:
        raise InputError(
            "resuming needs a model from a weights file, to tell whose results these are"
        )
    done = {}
    for index, stem in enumerate(stems):
        if all((folder / pattern.format(stem)).exists() for pattern in writers):
            if (scene := Scene.load(path := folder / SCENE.format(stem))).weights != weights:
                raise InputError(f"{path} is by other weights: pass --overwrite instead")
            done[index] = _brief(scene)
    return done


def _brief(scene: Scene) -> tuple[int, Camera]:
    """The number of objects, and the camera."""
    return len(scene.objects), scene.camera
