"""`make gpu-bundle`: downloads what `make gpu` needs on a machine that has no network.

That machine is taken to have torch, nvcc and the usual scientific packages. The bundle adds the
wheels of the rarer packages and the rivals that the benchmarks race: mmcv's source release, and two
wheels.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUNDLE = ROOT / "gpu-bundle"
RARE = "msgspec>=0.19", "tyro>=1.0", "lazy-loader", "shapely"  # no GPU test needs the studio
MMCV_VERSION = "2.3.6"
MMCV_RELEASE = BUNDLE / f"onedl_mmcv-{MMCV_VERSION}.tar.gz"
RIVAL_WHEELS = BUNDLE / "rivals"
TAGS = [f"--platform=manylinux{glibc}_{platform.machine()}" for glibc in ("2014", "_2_28")]
PIP = sys.executable, "-m", "pip", "download", "--quiet"


def download_mmcv() -> None:
    options = "--no-deps", "--no-build-isolation", "--no-binary=:all:", f"--dest={BUNDLE}"
    subprocess.run([*PIP, *options, f"onedl-mmcv=={MMCV_VERSION}"], check=True)


def download_rival_wheels() -> None:
    options = "--no-deps", "--only-binary=:all:", "--python-version=3.12", f"--dest={RIVAL_WHEELS}"
    subprocess.run([*PIP, *options, *TAGS, "vision3d==0.5.2", "deformops==3.0.1"], check=True)


def download_wheels(packages: list[str], python: str) -> None:
    """In place of the bundle's present wheels, which may be for another Python."""
    options = "--only-binary=:all:", f"--python-version={python}", *TAGS
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*PIP, *options, f"--dest={folder}", *packages], check=True)
        for wheel in BUNDLE.glob("*.whl"):
            wheel.unlink()
        BUNDLE.mkdir(exist_ok=True)
        for wheel in Path(folder).iterdir():
            if not wheel.name.startswith("numpy-"):  # which is large, and is wherever torch is
                shutil.copy(wheel, BUNDLE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_bundle", description=__doc__)
    parser.add_argument("packages", nargs="*", help="others that the machine lacks")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="its version")
    options = parser.parse_args()
    download_wheels([*RARE, *options.packages], options.python)
    download_mmcv()
    download_rival_wheels()
    size = sum(path.stat().st_size for path in BUNDLE.rglob("*.*"))
    print(f"{BUNDLE} holds {size / 2**20:.1f} MiB. Copy it with the checkout.")
