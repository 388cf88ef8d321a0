"""Installs one generation of OpenMMLab's packages beside the present torch, with no compiler.

Run it as `python -m dp_kernels.compat.recipes mmcv2`, or with `mmcv1` or `detr3d`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec


@dataclass(frozen=True)
class Recipe:
    """The packages of one generation.

    `wheels` and `sources` are installed without their own requirements, which would bring back an
    old NumPy, an old numba or a second OpenCV. `libraries` is what they really import.
    """

    wheels: tuple[str, ...]
    sources: tuple[str, ...]
    libraries: tuple[str, ...]


DEVKITS = ("nuscenes-devkit==1.2.0", "lyft-dataset-sdk==0.0.8")
LIBRARIES = (
    *("addict", "cachetools", "descartes", "fire", "numba", "pandas", "plotly", "plyfile"),
    *("pycocotools", "pyquaternion", "pyyaml", "scikit-image", "scikit-learn", "shapely"),
    *("six", "termcolor", "terminaltables", "trimesh"),
)
PROJECTS_LIBRARIES = ("fvcore", "ipython", "seaborn")  # which BEVFormer and its kin import
RECIPES = {
    "mmcv2": Recipe(
        wheels=("mmcv-lite==2.1.0", "mmengine==0.10.7", "mmdet==3.3.0", "mmdet3d==1.4.0", *DEVKITS),
        sources=(),
        libraries=(*LIBRARIES, "rich", "yapf"),
    ),
    "detr3d": Recipe(  # mmdetection3d's DETR3D predates a rewrite of mmdet's DETR
        wheels=(
            "mmcv-lite==2.0.1",
            "mmengine==0.10.7",
            "mmdet==3.0.0rc5",
            "mmdet3d==1.4.0",
            *DEVKITS,
        ),
        sources=(),
        libraries=(*LIBRARIES, "rich", "yapf"),
    ),
    "mmcv1": Recipe(
        wheels=("mmdet==2.28.2", "mmsegmentation==0.30.0", *DEVKITS),
        sources=("mmcv==1.7.0", "mmdet3d==1.0.0rc6"),
        # Later releases of yapf refuse mmcv's call.
        libraries=(*LIBRARIES, *PROJECTS_LIBRARIES, "prettytable", "yapf==0.40.1"),
    ),
}
MMCV_DISTRIBUTIONS = ("mmcv", "mmcv-lite", "mmcv-full", "onedl-mmcv")  # each owns the folder mmcv/
BUILD_TOOLS = "setuptools==80.9.0"  # which still has the pkg_resources that mmcv's setup imports


def obstacle(recipe: Recipe) -> str | None:
    """Returns why the recipe cannot be installed in this environment, or None if it can."""
    if recipe.sources and sys.version_info >= (3, 13):
        return "mmcv 1.x's setup.py cannot read its own version from Python 3.13 on; use 3.11"
    for name in MMCV_DISTRIBUTIONS:
        try:
            present = f"{name}=={metadata.version(name)}"
        except metadata.PackageNotFoundError:
            continue
        if present not in (*recipe.wheels, *recipe.sources):
            return (
                f"this environment has {present}, whose files would be overwritten; use another "
                f"environment, or run `pip uninstall {name}` first"
            )
    return None


def install_recipe(recipe: Recipe) -> None:
    """Runs pip in this Python's environment."""
    opencv = [] if find_spec("cv2") else ["opencv-python-headless"]
    _pip_install(*recipe.libraries, *opencv)
    _pip_install("--no-deps", *recipe.wheels)
    if not recipe.sources:
        return
    # Only the build sees the older setuptools. These packages hold nothing but Python.
    with tempfile.TemporaryDirectory() as tools:
        _pip_install("--no-deps", "--target", tools, BUILD_TOOLS)
        path = os.pathsep.join(filter(None, [tools, os.environ.get("PYTHONPATH")]))
        options = "--no-deps", "--no-build-isolation", "--use-pep517"
        _pip_install(*options, *recipe.sources, PYTHONPATH=path, MMCV_WITH_OPS="0")


def _pip_install(*arguments: str, **variables: str) -> None:
    command = [sys.executable, "-m", "pip", "install", *arguments]
    subprocess.run(command, check=True, env=os.environ | variables)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m dp_kernels.compat.recipes",
        description="Installs OpenMMLab's packages beside the present torch, with no compiler.",
    )
    parser.add_argument("generation", choices=RECIPES)
    generation = parser.parse_args().generation
    recipe = RECIPES[generation]
    if reason := obstacle(recipe):
        sys.exit(f"Cannot install {generation}: {reason}.")
    try:
        install_recipe(recipe)
    except subprocess.CalledProcessError:
        sys.exit(f"Cannot install {generation}: pip failed, for the reason that it gave above.")
    print("Now run a script with: python -m dp_kernels.compat SCRIPT ...")


if __name__ == "__main__":
    main()
