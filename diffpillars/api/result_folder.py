"""The folder that `detect` writes, in which no earlier result is lost or passes for a new one."""

import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from diffpillars.api import provenance
from diffpillars.api.provenance import Provenance, input_digests, model_digests
from diffpillars.datasets.base import DetectionDataset, Writer
from diffpillars.datasets.catalog import DATASETS
from diffpillars.errors import InputError
from diffpillars.files import REPLACED, atomic, check_not_sources, remove, unused, writing
from diffpillars.io.locks import claim
from diffpillars.io.staging import install, staged_files
from diffpillars.io.videos import Pixels, Video, is_redrawn
from diffpillars.models.detection import DetectionMixin
from diffpillars.runtime.console import log
from diffpillars.runtime.signals import uninterrupted
from diffpillars.structures import Prediction, Sample, Scene

SCENE = "{}.json"
VIDEO = "videos/{}.mp4"
FRAME_SCENE = re.compile(r"(.*)_\d{6,}\.json")
UNFINISHED = "unfinished-results"  # holds new results until they can replace the earlier ones
SET_ASIDE = f"{REPLACED}-results"  # with a number, keeps the earlier results that none replaced
START_AGAIN = "choose another --out, or pass --overwrite instead"


class ResultFolder:
    """Writes each image's scene file, and then a file for each of the `writers`' patterns.

    It neither replaces nor moves any of the `sources`, which are the files that the run reads.
    `videos` are those to draw the boxes onto, by the index of each one's first frame.
    """

    def __init__(
        self,
        out: Path,
        dataset: DetectionDataset,
        writers: Mapping[str, Writer],
        sources: Sequence[object],
        model: DetectionMixin,
        options: Mapping[str, Any],
        videos: Mapping[int, Video],
    ) -> None:
        self._out = out
        self._dataset = dataset
        self._writers = writers
        self._sources = sources
        self._videos = videos
        self._classes = model.classes
        self._made_by = model_digests(model, options)
        self._stems = [dataset.source(index).stem for index in range(len(dataset))]
        # The files that may go with a scene file which does not list its own.
        self._usual_patterns = {SCENE, *model.writers(pictures=True)}
        for kind in DATASETS:
            self._usual_patterns.update(kind.result_files)
        self._place = out  # where new results go first

    def scene_path(self, index: int) -> Path:
        return self._out / SCENE.format(self._stems[index])

    @contextmanager
    def writing(self, resume: bool, overwrite: bool) -> Iterator[None]:
        """Locks the folder. Earlier results are replaced only once the block has succeeded."""
        targets = [self._out / name for stem in self._stems for name in self._names(stem)]
        videos = [self._out / VIDEO.format(each.path.stem) for each in self._videos.values()]
        targets += videos
        unfinished = self._out / UNFINISHED
        with claim(self._out, targets, overwrite or resume, self._sources):
            if overwrite or resume:
                check_not_sources(unfinished.rglob("*"), self._sources)
            if resume and unfinished.exists():
                self._check_same_command(unfinished, targets)
            for path in videos:
                if resume and not unfinished.exists() and path.exists() and not is_redrawn(path):
                    raise InputError(f"{path} is not this run's: {START_AGAIN}")
            if overwrite:
                remove(unfinished)
            replaces = unfinished.exists() if resume else overwrite
            earlier = self._earlier_results(targets) if replaces else []
            if earlier or (resume and replaces):
                self._place = unfinished
            yield
            if self._place == unfinished and unfinished.exists():
                self._replace(earlier)

    def finished(self) -> Iterator[tuple[int, Scene]]:
        """The index and the scene of each image that an interrupted run finished.

        Raises:
            InputError: if a file that this run would write is not an interrupted run's.
        """
        for index, stem in enumerate(self._stems):
            names = self._names(stem)
            path = self._place / names[0]
            own = self._checked_provenance(index, path).files if path.exists() else ()
            present = [name for name in names if (self._place / name).exists()]
            foreign = [name for name in present if name not in own]
            if foreign and self._place == self._out:
                raise InputError(f"{self._out / foreign[0]} is not this run's: {START_AGAIN}")
            if len(present) == len(names):
                yield index, Scene.load(path)

    def write(self, index: int, sample: Sample, prediction: Prediction) -> None:
        """Writes an image's results. The scene file is first, since it lists the others."""
        names = self._names(self._stems[index])
        image, camera = input_digests(self._dataset, index, sample)
        weights, options = self._made_by
        record = Provenance(image, camera, weights, options, names)
        with atomic(self._place / names[0]) as path:
            prediction.scene.save(path, {provenance.FIELD: record})
        for name, write in zip(names[1:], self._writers.values(), strict=True):
            with atomic(self._place / name) as path:
                write(sample, prediction, path)

    def write_videos(self, done: Collection[int]) -> None:
        """Writes each video, with the boxes of those frames that are `done`."""
        from diffpillars.viz.overlay import with_boxes  # matplotlib is slow to import

        def draw(first: int, number: int, pixels: Pixels) -> Pixels:
            if first + number not in done:
                return pixels
            scene = Scene.load(self._place / SCENE.format(self._stems[first + number]))
            return np.asarray(with_boxes(Image.fromarray(pixels), scene, self._classes))

        for first, video in self._videos.items():
            video.save_redrawn(self._place / VIDEO.format(video.path.stem), partial(draw, first))

    def _names(self, stem: str) -> tuple[str, ...]:
        return tuple(pattern.format(stem) for pattern in (SCENE, *self._writers))

    def _checked_provenance(self, index: int, path: Path) -> Provenance:
        """A scene file's provenance, which must be what this run would record for the image."""
        found = Provenance.load(path)
        if found is None:
            raise InputError(f"{path} does not say what it was detected from: {START_AGAIN}")
        image, camera = input_digests(self._dataset, index)
        weights, options = self._made_by
        differences = {
            "by other weights": found.weights != weights,
            "by other options or another config": found.options != options,
            f"of another picture than {self._dataset.source(index)}": found.image != image,
            "for another camera": found.camera != camera,
        }
        for difference, differs in differences.items():
            if differs:
                raise InputError(f"{path} is {difference}: {START_AGAIN}")
        return found

    def _check_same_command(self, unfinished: Path, targets: Sequence[Path]) -> None:
        """Raises if an interrupted --overwrite left results that this run would not write."""
        others = {self._out / name for name in staged_files(unfinished)} - {*targets}
        if others:
            raise InputError(
                f"the interrupted command also wrote {min(others).relative_to(self._out)} in "
                f"{unfinished}: resume with its images and options, or {START_AGAIN}"
            )

    def _earlier_results(self, targets: Sequence[Path]) -> list[Path]:
        """The files that must not stay beside the new results, with the scene files last.

        They are all results for this run's images, and those of other weights or options for any.
        """
        own_scenes = {SCENE.format(stem) for stem in self._stems}
        names: set[str] = set()
        for path in self._out.glob(SCENE.format("*")):
            found = Provenance.load(path)
            if found is None:
                if path.name in own_scenes:
                    names.update(pattern.format(path.stem) for pattern in self._usual_patterns)
            elif path.name in own_scenes or (found.weights, found.options) != self._made_by:
                names.update(found.files)
        frames = filter(None, map(FRAME_SCENE.fullmatch, names))
        videos = {self._out / VIDEO.format(frame[1]) for frame in frames}
        candidates = {*targets, *(self._out / name for name in names), *filter(is_redrawn, videos)}
        paths = [path for path in candidates if path.is_file()]
        check_not_sources(paths, self._sources)
        return sorted(paths, key=lambda path: (path.parent == self._out, path))

    def _replace(self, earlier: Sequence[Path]) -> None:
        """Installs the new results, and sets aside the `earlier` ones that they do not replace."""
        new = {self._out / name for name in staged_files(self._place)}
        stale = [path for path in earlier if path not in new]
        aside = unused(self._out / SET_ASIDE)
        with uninterrupted(), writing(self._out):
            for path in stale:
                target = aside / path.relative_to(self._out)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, target)
            install(self._place, self._out)
            remove(self._place)
            if stale:
                log(
                    f"{len(stale)} file(s) of an earlier run have no new result, and are in {aside}"
                )
