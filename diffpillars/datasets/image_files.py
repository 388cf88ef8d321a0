"""Loose image files without labels, as `detect` takes them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.kitti import RESULT_FILES, Calibration
from diffpillars.errors import error_context
from diffpillars.images import load_image
from diffpillars.structures import Camera, Sample, Scene

CameraOfSize = Callable[[tuple[int, int]], Camera]


class ImageFiles(DetectionDataset):
    """`camera` serves every image. Without it, `default_camera` gives one for each image's size.

    A camera from KITTI's calibration file, which ends in .txt, also brings KITTI's result files.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        camera: Camera | str | Path | None,
        default_camera: CameraOfSize,
    ) -> None:
        self.paths, self.camera_of_size = paths, default_camera
        if isinstance(camera, str | Path) and Path(camera).suffix.lower() == ".txt":
            self.camera_of_size = Calibration.load(Path(camera)).camera
            self.result_files = RESULT_FILES
        elif camera is not None:
            known = Camera.load(camera) if isinstance(camera, str | Path) else camera
            self.camera_of_size = lambda size: known

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        image = load_image(self.paths[index])
        with error_context(self.paths[index]):
            camera = self.camera_of_size((image.shape[1], image.shape[2]))
            return Sample.from_scene(image, Scene(camera, (), ()))
