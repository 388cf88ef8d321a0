"""Rivals that are unpacked from their wheels into .rivals/, and not installed.

Both wheels are made for Python 3.12, but torch can load vision3d's library on any version.
`python -m benchmarks.rival_wheels` downloads them to gpu-bundle/.
"""

import sys
import zipfile
from importlib import import_module

import torch

from benchmarks.absent import not_installed, rival_loader
from benchmarks.mmcv_ops import FOLDER
from tools.gpu_bundle import RIVAL_WHEELS, download_rival_wheels

NOT_DOWNLOADED = not_installed("run `python -m benchmarks.rival_wheels`")


def unpacked(name):
    """The folder that holds the package, or None if its wheel has not been downloaded."""
    for wheel in RIVAL_WHEELS.glob(f"{name}-*.whl"):
        if not (FOLDER / wheel.stem).exists():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(FOLDER / wheel.stem)
        return FOLDER / wheel.stem
    return None


@rival_loader
def vision3d():
    """Its function from two sets of corners to their shared volumes and IoUs."""
    folder = unpacked("vision3d")
    if not folder:
        return NOT_DOWNLOADED
    torch.ops.load_library(folder / "vision3d/_C.abi3.so")
    return torch.ops.vision3d.iou_box3d


@rival_loader
def deformops():
    """Its module `registry`."""
    if sys.version_info < (3, 12):
        return not_installed("it needs Python 3.12, and then `python -m benchmarks.rival_wheels`")
    folder = unpacked("deformops")
    if not folder:
        return NOT_DOWNLOADED
    sys.path.append(str(folder))
    return import_module("deformops.registry")


if __name__ == "__main__":
    download_rival_wheels()
