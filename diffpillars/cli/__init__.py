"""The `diffpillars` command. Each subcommand parses its options, calls the library and prints."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import diffpillars
from diffpillars.errors import CheckFailed, InputError, TrainingStopped, running_command
from diffpillars.runtime.console import log
from diffpillars.runtime.signals import orderly_termination

COMMANDS = {
    "demo": "reconstruct, edit and re-render a bundled image, or your own",
    "studio": "edit a scene in a browser",
    "detect": "write a scene file for each image or frame, and any official result files",
    "render": "edit scene files, and write a picture or an animation of each",
    "sample": "draw new scenes, or fill one in, and write a picture of each",
    "evaluate": "score detection, rendering and editing on a labelled split",
    "score": "score a detector's result files as KITTI or ApolloCar3D does",
    "generate": "trace random CLEVR scenes into a data set",
    "streets": "draw random street scenes into a data set for BAAM and GSNet",
    "train": "train a preset or a recipe file",
    "import": "convert a detector's published KITTI checkpoint",
    "export": "write a detector as an ONNX file",
    "ablate": "train and score the variants of DiffusionPillars or of BAAM",
    "figures": "draw DiffusionPillars' Figures 3 to 6 and 8, and its denoising",
    "compare": "train and score the detectors of DiffusionPillars' Table 2",
    "compare-bca": "train and score DEVIANT without and with BCA, as in BAAM's Table S-2",
    "compare-cars": "train and score GSNet and BAAM, and draw BAAM's Figures S-3 to S-5",
    "compare-generators": "train BlobGAN and GIRAFFE, and score them beside the scene prior",
    "overfit": "check that each detector can learn a few KITTI frames",
    "info": "show versions, and which kernels are built",
    "check": "run every op on this machine's devices against its reference",
    "tune": "find the fastest kernels and tile sizes for this machine's GPU",
}


@running_command()
def main(argv: Sequence[str] | None = None) -> int:
    """Runs the subcommand that the arguments name, and returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="diffpillars",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="commands:\n" + "\n".join(f"  {name:20}{does}" for name, does in COMMANDS.items()),
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {diffpillars.__version__}"
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="see: diffpillars COMMAND --help")
    call = parser.parse_args(argv)
    try:
        with orderly_termination():
            module = import_module(f"diffpillars.cli.{call.command.replace('-', '_')}")
            module.main(call.args)
    except (InputError, CheckFailed, OSError, FloatingPointError) as error:
        print(f"diffpillars {call.command}: error: {error}", file=sys.stderr)
        return 1
    except TrainingStopped as stop:
        log(str(stop))
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        print(f"diffpillars {call.command}: interrupted", file=sys.stderr)
        return 130
    return 0
