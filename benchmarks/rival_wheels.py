"""Rivals that are unpacked from their wheels into .rivals/, and not installed.

Both wheels are made for Python 3.12, but torch can load vision3d's library on any version.
`python -m benchmarks.rival_wheels` downloads them to gpu-bundle/.
"""

import shutil
import sys
from importlib import import_module

import torch
from filelock import FileLock

from benchmarks.absent import not_installed, rival_loader
from tools.gpu_bundle import RIVAL_WHEELS, ROOT, download_rival_wheels

FOLDER = ROOT / ".rivals"
NOT_DOWNLOADED = not_installed("run `python -m benchmarks.rival_wheels`")


def unpacked(archive):
    """The folder that holds the files of a wheel or a tarball. Processes may ask at once."""
    folder = FOLDER / archive.name
    FOLDER.mkdir(exist_ok=True)
    with FileLock(FOLDER / "unpacking.lock"):
        if not folder.exists():
            options = {"format": "zip"} if archive.suffix == ".whl" else {"filter": "data"}
            shutil.unpack_archive(archive, FOLDER / "unpacking", **options)
            (FOLDER / "unpacking").rename(folder)
    return folder


def _wheel(name):
    return next(RIVAL_WHEELS.glob(f"{name}-*.whl"), None)


@rival_loader
def vision3d():
    """Its function from two sets of corners to their shared volumes and IoUs."""
    wheel = _wheel("vision3d")
    if not wheel:
        return NOT_DOWNLOADED
    torch.ops.load_library(unpacked(wheel) / "vision3d/_C.abi3.so")
    return torch.ops.vision3d.iou_box3d


@rival_loader
def deformops():
    """Its package, with `registry` and its stand-in for torchvision imported."""
    if sys.version_info < (3, 12):
        return not_installed("it needs Python 3.12, and then `python -m benchmarks.rival_wheels`")
    wheel = _wheel("deformops")
    if not wheel:
        return NOT_DOWNLOADED
    sys.path.append(str(unpacked(wheel)))
    import_module("deformops.registry")
    import_module("deformops.integrations.torchvision")
    return import_module("deformops")


if __name__ == "__main__":
    download_rival_wheels()
