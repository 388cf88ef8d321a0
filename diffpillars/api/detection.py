"""`detect`: runs a model over images, and writes a scene file and any result files for each."""

from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from diffpillars.api.result_folder import VIDEO, ResultFolder
from diffpillars.datasets.base import DatasetSubset, DetectionDataset
from diffpillars.datasets.catalog import as_dataset, dataset_class
from diffpillars.datasets.image_files import GivenCamera, ImageFiles
from diffpillars.errors import InputError
from diffpillars.models.base import Model
from diffpillars.models.catalog import as_detector
from diffpillars.models.dataset_inference import predict_dataset
from diffpillars.models.detection import camera_for, score_cut
from diffpillars.models.protocols import inference_options
from diffpillars.runtime.console import progress_bar
from diffpillars.structures import Camera, Scene


class DetectionSummary(NamedTuple):
    """What `detect` wrote."""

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
        lines = [failure.message for failure in failures]
        if count > 1:
            lines.insert(0, f"{len(failures)} of {count} images failed, and have no new result:")
        super().__init__("\n  ".join(lines))
        self.summary = summary


def detect(
    model: Model[Any] | str | Path | None,
    images: Sequence[str | Path] | str | Path = (),
    *,
    out: str | Path,
    data: Any = None,
    split: str = "val",
    camera: Camera | str | Path | None = None,
    intrinsics: Sequence[float] | None = None,
    focal: float | None = None,
    fov: float | None = None,
    limit: int | None = None,
    min_score: float | None = None,
    pictures: bool = False,
    video: bool = False,
    force: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    **sampling: Any,
) -> DetectionSummary:
    """Writes ``out/<image stem>.json`` for each image, and the data set's official result files.

    The arguments are the options of `diffpillars detect`. `model` may be a weights file, or None
    for the bundled weights. `images` are image files, folders of them, or videos. `data` may be a
    data set's folder or any `Dataset` of `Sample`s.

    Raises:
        InputError: if an option cannot be used, or at the end if any image could not be read,
            or is one that the model cannot explain.
    """
    if resume and overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    images = [images] if isinstance(images, str | Path) else list(images)
    given = GivenCamera(camera, intrinsics, focal, fov)
    _check_inputs(images, data, given, limit)
    detector = as_detector(model)
    out = Path(out)
    options = inference_options(detector, **sampling) | score_cut(min_score)
    dataset: DetectionDataset
    if paths := images or _unlabelled(data, split):
        dataset = ImageFiles([*map(Path, paths)], given, partial(camera_for, detector), limit)
    else:
        dataset = as_dataset(data, split, detector.classes)
        if limit is not None:
            dataset = DatasetSubset(dataset, range(len(dataset))[:limit])
    videos = dataset.videos if video and isinstance(dataset, ImageFiles) else {}
    if video and not videos:
        raise InputError("--video draws the boxes onto a video, and no input is one")
    writers = {**dataset.writers(detector), **detector.writers(pictures)}
    sources = [*dataset.source_files(), camera, detector.weights_path]
    folder = ResultFolder(out, dataset, writers, sources, detector, options, videos)

    with folder.writing(resume, overwrite):
        finished = folder.finished() if resume else ()
        done = {index: _count_and_camera(scene) for index, scene in finished}
        waiting = [index for index in range(len(dataset)) if index not in done]
        failures = {}
        results = predict_dataset(detector, dataset, waiting, options, checks=not force)
        for index, result in progress_bar(results, "detect", "image", total=len(waiting)):
            if isinstance(result, InputError):
                failures[index] = result
                continue
            sample, prediction = result
            folder.write(index, sample, prediction)
            done[index] = _count_and_camera(prediction.scene)
        if videos and done:
            folder.write_videos(done)

    folders = [(out / pattern).parent for pattern in writers]
    if videos:
        folders.append((out / VIDEO).parent)
    summary = DetectionSummary(
        scenes=[folder.scene_path(index) for index in sorted(done)],
        objects=sum(count for count, _ in done.values()),
        folders=folders,
        assumed_camera=any(camera.nominal for _, camera in done.values()),
        estimated_camera=any(camera.estimated for _, camera in done.values()),
    )
    if failures:
        raise ImagesFailed([failures[index] for index in sorted(failures)], len(dataset), summary)
    return summary


def _check_inputs(images: Sequence[Any], data: Any, given: GivenCamera, limit: int | None) -> None:
    if not all(isinstance(image, str | PathLike) for image in images):
        raise InputError("images must be paths: for one in memory, call the model's `reconstruct`")
    if bool(images) == (data is not None):
        raise InputError("give either image files or --data")
    if data is not None and (options := given.options()):
        raise InputError(f"{options[0]} goes with image files: --data brings its own cameras")
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be at least 1, got {limit}")


def _unlabelled(data: Any, split: str) -> list[Path]:
    """The images of a folder that has ``images/<split>`` but no labels, as CLEVR's test split."""
    if not isinstance(data, str | Path) or dataset_class(Path(data), split):
        return []
    return sorted(Path(data, "images", split).glob("*.[pP][nN][gG]"))


def _count_and_camera(scene: Scene) -> tuple[int, Camera]:
    """What the summary needs of a scene: its number of objects, and its camera."""
    return len(scene.objects), scene.camera
