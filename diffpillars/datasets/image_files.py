"""Loose image files without labels, as `detect` takes them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.kitti import RESULT_FILES, Calibration
from diffpillars.errors import error_context
from diffpillars.images import load_image
from diffpillars.structures import Camera, Sample, Scene


class ImageFiles(DetectionDataset):
    """`camera` serves every image. Without it, `camera_for` gives each image its own.

    A camera from KITTI's calibration file, which ends in .txt, also brings KITTI's result files.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        camera: Camera | str | Path | None,
        camera_for: Callable[[Tensor], Camera],
    ) -> None:
        self.paths, self.camera_for = paths, camera_for
        if isinstance(camera, str | Path) and Path(camera).suffix.lower() == ".txt":
            calibration = Calibration.load(Path(camera))
            self.camera_for = lambda image: calibration.camera(image.shape[1:])
            self.result_files = RESULT_FILES
        elif camera is not None:
            known = Camera.load(camera) if isinstance(camera, str | Path) else camera
            self.camera_for = lambda image: known

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        image = load_image(self.paths[index])
        with error_context(self.paths[index]):
            return Sample.from_scene(image, Scene(self.camera_for(image), (), ()))
