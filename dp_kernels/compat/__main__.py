"""Runs a script after `install()`, as in `python -m dp_kernels.compat tools/train.py CONFIG`."""

import argparse
import logging
import runpy
import sys
from pathlib import Path

from dp_kernels.compat import install
from dp_kernels.compat._stand_ins.module import LOG


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m dp_kernels.compat",
        description="Runs a script with dp_kernels in place of other projects' compiled modules.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--replace", action="store_true", help="also stand in for modules that are compiled here"
    )
    parser.add_argument(
        "--unused",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="let the script import this missing package, whose names raise when they are called",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    # torch.distributed.launch puts this before the script. Old scripts know only the underscore.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ...")
    options = parser.parse_args()
    if not options.command:
        parser.error("name a script to run")
    script, *arguments = options.command
    if not options.is_module and not Path(script).is_file():
        parser.error(f"there is no script {script}")
    if options.local_rank is not None:
        arguments.insert(0, f"--local_rank={options.local_rank}")

    LOG.addHandler(logging.StreamHandler())
    LOG.setLevel(logging.INFO)
    LOG.propagate = False  # the script's own logging would print each line again
    install(replace=options.replace, unused=options.unused)
    sys.argv = [script, *arguments]
    if options.is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(script).resolve().parent))
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
