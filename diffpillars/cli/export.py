from pathlib import Path

import diffpillars
from diffpillars.cli.options import Overwrite, command


def export(*, weights: Path, out: Path, overwrite: Overwrite = False) -> None:
    """Writes a detector of boxes, such as CaDDN or GUPNet, as an ONNX file that needs no plugin.

    The file takes an image and its projection, and gives boxes, labels and scores.

    Args:
        weights: The detector's weights file.
        out: The file to write, such as detector.onnx.
    """
    diffpillars.export_onnx(weights, out, overwrite=overwrite)
    print(f"Wrote {out}")


main = command("export", export)
