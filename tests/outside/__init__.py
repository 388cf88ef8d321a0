"""Runs OpenMMLab's own scripts on `dp_kernels.compat`, with the packages that a recipe installs."""

import runpy
import sys
from pathlib import Path


def run_tool(package, script, *arguments):
    """Runs one of the scripts that OpenMMLab ships within a package, in this process."""
    path = Path(package.__file__).parent / ".mim" / "tools" / script
    sys.argv = [str(path), *map(str, arguments)]
    runpy.run_path(str(path), run_name="__main__")
