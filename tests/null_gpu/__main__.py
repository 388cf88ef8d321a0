"""Runs Python on the null GPU, as in `python -m tests.null_gpu -- -m pytest benchmarks`."""

import argparse
import os
import sys

from tests import null_gpu

parser = argparse.ArgumentParser(prog="python -m tests.null_gpu", description=__doc__)
parser.add_argument("--architecture", type=int, default=90, help="such as 75, 86 or 120")
parser.add_argument("--values", action="store_true", help="have the CPU fill in every result")
parser.add_argument("--if-possible", action="store_true", help="succeed where it cannot run")
parser.add_argument("arguments", nargs="+", help="for the Python interpreter")
options = parser.parse_args()
if obstacle := null_gpu.obstacle():
    print(f"The null GPU cannot run here: {obstacle}.", file=sys.stderr)
    sys.exit(not options.if_possible)
command = [sys.executable, *options.arguments]
os.execve(sys.executable, command, null_gpu.environment(options.architecture, options.values))
