"""The model package of the last release, imported beside today's, as a rival for whole jobs."""

import io
import subprocess
import sys
import tarfile
from importlib import import_module
from pathlib import Path
from unittest import mock

RELEASE = "3fa9ca5"
ROOT = Path(__file__).parents[1]


def extract_release(folder):
    """Writes the released package into the folder. Returns False if git does not have it."""
    archive = subprocess.run(
        f"git archive {RELEASE} diffpillars", shell=True, cwd=ROOT, capture_output=True
    )
    if archive.returncode == 0:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
    return archive.returncode == 0


def import_release(folder, *names):
    """These modules of an extracted release. They run on today's kernels, which favours them."""

    def take_modules():
        return {x: sys.modules.pop(x) for x in [*sys.modules] if x.split(".")[0] == "diffpillars"}

    todays = take_modules()
    try:
        with mock.patch.object(sys, "path", [str(folder), *sys.path]):
            return [import_module(name) for name in names]
    finally:
        take_modules()
        sys.modules.update(todays)
