"""Loose images, folders of them and videos, without labels, as `detect` takes them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.kitti import RESULT_FILES, Calibration
from diffpillars.datasets.kitti.calibration import camera_number
from diffpillars.errors import InputError, error_context
from diffpillars.images import Size, as_image, images_in, load_image
from diffpillars.io.videos import VIDEO_SUFFIXES, Video
from diffpillars.runtime.console import log
from diffpillars.structures import Camera, Sample, Scene
from diffpillars.structures.calibration_file import CalibrationFile
from diffpillars.structures.opencv import Intrinsics


class GivenCamera(NamedTuple):
    """The ways of giving the images' camera, as `detect` describes them. At most one is set."""

    camera: Camera | str | Path | None = None
    intrinsics: Sequence[float] | None = None
    focal: float | None = None
    fov: float | None = None

    def options(self) -> list[str]:
        return [f"--{name}" for name, value in self._asdict().items() if value is not None]

    def level(self, size: Size) -> Camera:
        """The camera that the numbers give an image of this size."""
        if self.fov is not None:
            return Camera.from_fov(self.fov, width=size.width, height=size.height)
        if self.focal is not None:
            if not 0 < self.focal < math.inf:
                raise InputError(f"--focal must be a positive number of pixels, got {self.focal}")
            return Camera.level(self.focal, size)
        if self.intrinsics is None or len(self.intrinsics) != 4:
            raise InputError(f"--intrinsics takes fx, fy, cx and cy, got {self.intrinsics}")
        fx, fy, cx, cy = self.intrinsics
        return Camera.from_intrinsics(Intrinsics((fx, 0, cx, 0, fy, cy, 0, 0, 1)), size)


class ImageFiles(DetectionDataset):
    """The first `limit` images and frames of some files and folders, with no objects.

    Without a `given` camera, `camera_for` gives each image its own. KITTI's calibration file also
    brings KITTI's result files.
    """

    def __init__(
        self,
        inputs: Sequence[Path],
        given: GivenCamera,
        camera_for: Callable[[Tensor], Camera],
        limit: int | None = None,
    ) -> None:
        if len(given.options()) > 1:
            raise InputError(f"give only one of {' and '.join(given.options())}")
        self.has_cameras = bool(given.options())
        self._given = given
        self._camera_for = camera_for
        self._camera = None
        self._calibration: CalibrationFile | None = None
        self._kitti: dict[int, Calibration] = {}
        self._noted_sizes: set[Size] = set()
        self._files = [file for path in inputs for file in _files_of(path)]
        if isinstance(given.camera, str | Path):
            self._read_camera(Path(given.camera))
        elif given.camera is not None:
            self._camera = given.camera
        elif self.has_cameras:
            given.level(Size(1, 1))  # so that a bad value is not blamed on each image

        self.paths: list[Path] = []
        """A video's frames have names such as clip_000012.mp4, which no file has."""
        self.videos: dict[int, Video] = {}
        """Each video, by the index of its first frame."""
        self._frames: dict[int, tuple[Video, int]] = {}
        for file in self._files:
            room = None if limit is None else limit - len(self.paths)
            if room == 0:
                break
            if file.suffix.lower() in VIDEO_SUFFIXES:
                self._add_video(Video(file, room))
            else:
                self.paths.append(file)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        path = self.paths[index]
        image = self.image(index)
        with error_context(path):
            return Sample.from_scene(image, Scene(self._camera_of(path, image), (), ()))

    def image(self, index: int) -> Tensor:
        if not self.is_frame(index):
            return load_image(self.paths[index])
        video, number = self._frames[index]
        return as_image(video.frame(number))

    def is_frame(self, index: int) -> bool:
        return index in self._frames

    def source_files(self) -> list[Path]:
        return self._files

    def _add_video(self, video: Video) -> None:
        self.videos[len(self.paths)] = video
        for number in range(video.count):
            self._frames[len(self.paths)] = video, number
            self.paths.append(video.path.with_stem(f"{video.path.stem}_{number:06}"))

    def _read_camera(self, path: Path) -> None:
        self._calibration = CalibrationFile.load(path)
        if self._calibration:
            return
        if path.suffix.lower() == ".txt":
            numbers = {*map(camera_number, self._files)}
            self._kitti = {number: Calibration.load(path, number) for number in numbers}
            self.result_files = RESULT_FILES
        else:
            self._camera = Camera.load(path)

    def _camera_of(self, path: Path, image: Tensor) -> Camera:
        if not self.has_cameras:
            return self._camera_for(image)
        if self._camera is not None:
            return self._camera
        size = Size.of(image)
        notes: list[str] = []
        if self._calibration:
            intrinsics = self._calibration.intrinsics(path)
            camera = Camera.from_intrinsics(intrinsics, size)
            notes = self._calibration.notes(intrinsics, camera.size)
        elif self._kitti:
            camera = self._kitti[camera_number(path)].camera(size)
        else:
            camera = self._given.level(size)
        if camera.size not in self._noted_sizes:
            self._noted_sizes.add(camera.size)
            for note in filter(None, [*notes, camera.off_center_note()]):
                log(f"{path}: {note}")
        return camera


def _files_of(path: Path) -> list[Path]:
    """A folder's images, or else the file itself."""
    if not path.is_dir():
        return [path]
    if images := images_in(path):
        return images
    raise InputError(
        f"cannot read image {path}: it is a folder that holds no images. A data set goes in --data"
    )
