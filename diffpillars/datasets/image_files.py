"""Loose image files without labels, as `detect` takes them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.kitti import RESULT_FILES, Calibration
from diffpillars.datasets.kitti.calibration import camera_number
from diffpillars.errors import InputError, error_context
from diffpillars.images import Size, load_image
from diffpillars.runtime.console import log
from diffpillars.structures import Camera, Sample, Scene


class ImageFiles(DetectionDataset):
    """Image files with their cameras, and no objects.

    One of `camera`, `intrinsics` and `fov` serves every image, as `detect` describes them. Without
    any, `camera_for` gives each image its own. A camera from KITTI's calibration file, which ends
    in .txt, also brings KITTI's result files.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        camera: Camera | str | Path | None,
        camera_for: Callable[[Tensor], Camera],
        intrinsics: Sequence[float] | None = None,
        fov: float | None = None,
    ) -> None:
        given = [option for option in (camera, intrinsics, fov) if option is not None]
        if len(given) > 1:
            raise InputError("give only one of --camera, --intrinsics and --fov")
        if intrinsics is not None and len(intrinsics) != 4:
            raise InputError(f"--intrinsics takes fx, fy, cx and cy, got {intrinsics}")
        self.paths = paths
        self.has_cameras = bool(given)
        self._camera_for = camera_for
        self._intrinsics: Sequence[float] = () if intrinsics is None else tuple(intrinsics)
        self._fov = fov
        self._camera = None
        self._calibrations: dict[int, Calibration] = {}
        self._noted_sizes: set[Size] = set()
        if not isinstance(camera, str | Path):
            self._camera = camera
        elif Path(camera).suffix.lower() == ".txt":
            numbers = {*map(camera_number, paths)}
            self._calibrations = {n: Calibration.load(Path(camera), n) for n in numbers}
            self.result_files = RESULT_FILES
        else:
            self._camera = Camera.load(camera)
        if intrinsics is not None or fov is not None:
            self._level_camera(Size(1, 1))  # so that a bad value is not blamed on each image

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        path = self.paths[index]
        image = load_image(path)
        with error_context(path):
            return Sample.from_scene(image, Scene(self._camera_of(path, image), (), ()))

    def _camera_of(self, path: Path, image: Tensor) -> Camera:
        if not self.has_cameras:
            return self._camera_for(image)
        if self._camera is not None:
            return self._camera
        size = Size.of(image)
        if self._calibrations:
            camera = self._calibrations[camera_number(path)].camera(size)
        else:
            camera = self._level_camera(size)
        if camera.size not in self._noted_sizes and (note := camera.off_center_note()):
            self._noted_sizes.add(camera.size)
            log(f"{path}: {note}")
        return camera

    def _level_camera(self, size: Size) -> Camera:
        height, width = size
        if self._fov is not None:
            return Camera.from_fov(self._fov, width=width, height=height)
        fx, fy, cx, cy = self._intrinsics
        matrix: list[list[float]] = [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]
        return Camera.from_opencv(matrix, width=width, height=height)
