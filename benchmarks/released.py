"""The model package of the last release, imported beside today's, as a rival for whole jobs."""

import io
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest import mock

RELEASE = "3fa9ca5"
ROOT = Path(__file__).parents[1]
RELEASED_MODULES = {}  # those imported so far


def extract_release(folder):
    """Writes the released package into the folder. Returns False if git does not have it."""
    archive = subprocess.run(
        f"git archive {RELEASE} diffpillars", shell=True, cwd=ROOT, capture_output=True
    )
    if archive.returncode == 0:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
    return archive.returncode == 0


@contextmanager
def released_package(folder):
    """Makes `diffpillars` the extracted release. It runs on today's kernels, which favours it."""

    def take_modules():
        return {x: sys.modules.pop(x) for x in [*sys.modules] if x.split(".")[0] == "diffpillars"}

    todays = take_modules()
    sys.modules.update(RELEASED_MODULES)
    try:
        with mock.patch.object(sys, "path", [str(folder), *sys.path]):
            yield import_module("diffpillars")
    finally:
        RELEASED_MODULES.update(take_modules())
        sys.modules.update(todays)
