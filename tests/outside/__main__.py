"""`python -m tests.outside mmcv2` makes a temporary environment by that recipe, and checks it.

The check runs on a GPU if there is one, and otherwise on the null GPU. On a plain CPU, mmdet would
avoid most compiled ops.
"""

import argparse
import os
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import torch

from tests import null_gpu

ROOT = Path(__file__).parents[2]


def make_environment(folder):
    """Returns the Python of a new environment that also sees this one's packages, such as torch."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "parent.pth").write_text("\n".join([str(ROOT), *site.getsitepackages()]))
    return folder / "bin" / "python"


def in_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    meeting = "--master-addr=127.0.0.1", f"--master-port={port}"
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.outside", description=__doc__)
    parser.add_argument("generation", choices=["mmcv1", "mmcv2"])
    generation = parser.parse_args().generation
    if torch.cuda.is_available():
        variables = dict(os.environ)
    elif obstacle := null_gpu.obstacle():
        print(f"Skipped, since there is no GPU and the null GPU cannot run: {obstacle}.")
        return
    else:
        variables = null_gpu.environment(values=True)
    # Compiling the metric would take numba longer than all the rest.
    variables |= {"NUMBA_DISABLE_JIT": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    with tempfile.TemporaryDirectory() as name:
        python = make_environment(Path(name) / "venv")
        quickly = os.environ | {"PIP_COMPILE": "0", "PIP_QUIET": "1"}
        recipe = [python, "-m", "dp_kernels.compat.recipes", generation]
        subprocess.run(recipe, check=True, env=quickly)
        launcher = in_two_processes() if generation == "mmcv1" else []
        check = [python, *launcher, "-m", "dp_kernels.compat", "-m", f"tests.outside.{generation}"]
        sys.exit(subprocess.run(check, cwd=name, env=variables).returncode)


main()
