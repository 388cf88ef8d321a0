"""Rivals that are unpacked from their wheels into .rivals/, and not installed.

Both wheels are made for Python 3.12, but torch can load vision3d's library on any version.
`python -m benchmarks.rival_wheels` downloads them to gpu-bundle/.
"""

import sys
import zipfile
from functools import cache
from importlib import import_module

import torch

from benchmarks.mmcv_ops import FOLDER
from tools.gpu_bundle import RIVAL_WHEELS, download_rival_wheels


def unpacked(name):
    """The folder that holds the package, or None if its wheel has not been downloaded."""
    for wheel in RIVAL_WHEELS.glob(f"{name}-*.whl"):
        if not (FOLDER / wheel.stem).exists():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(FOLDER / wheel.stem)
        return FOLDER / wheel.stem
    return None


@cache
def vision3d():
    """Its function from two sets of corners to their shared volumes and IoUs, or None."""
    if folder := unpacked("vision3d"):
        torch.ops.load_library(folder / "vision3d/_C.abi3.so")
        return torch.ops.vision3d.iou_box3d
    return None


@cache
def deformops():
    """Its module `registry`, or None."""
    if sys.version_info >= (3, 12) and (folder := unpacked("deformops")):
        sys.path.append(str(folder))
        return import_module("deformops.registry")
    return None


if __name__ == "__main__":
    download_rival_wheels()
