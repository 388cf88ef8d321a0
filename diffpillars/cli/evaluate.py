from json import dumps
from pathlib import Path
from typing import Any

from tqdm import trange

from diffpillars.cli.options import Model, command
from diffpillars.data.clevr import Clevr
from diffpillars.errors import InputError
from diffpillars.metrics.report import Report


def evaluate(
    data: Path,
    options: Model,
    split: str = "val",
    limit: int | None = None,
    no_render: bool = False,
    json: bool = False,
) -> None:
    """Scores boxes (AP in percent, R40, IoU 0.7) and re-rendered images (PSNR at 192 x 128).

    Args:
        data: A data set in CLEVR's layout.
        split: The split to score.
        limit: Score only this many images, from the first.
        no_render: Skip the images.
        json: Print JSON in place of a table.
    """
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be at least 1, got {limit}")
    dataset, model, report = Clevr(data, split), options.load(), Report()
    count = min(len(dataset), limit or len(dataset))
    for index in trange(count, desc="evaluate", unit="image", disable=None):
        view = dataset[index].view
        scene = model.reconstruct(view.image, view.truth.camera, **options.sampling)
        report.add(view, scene, None if no_render else model.render(scene, **options.sampling))
    figures = report.figures() | {"weights": model.fingerprint}
    print(dumps(figures, indent=2) if json else _table(figures))


def _table(figures: dict[str, Any]) -> str:
    lines = [f"{figures['images']} images", f"{'':10}{'ap_bev':>8}{'ap_3d':>8}"]
    for name, row in (figures["classes"] | {"mean": figures}).items():
        lines.append(f"{name:10}{row['ap_bev']:8.2f}{row['ap_3d']:8.2f}")
    for name in ("psnr", "psnr_objects"):
        if figures[name] is not None:
            lines.append(f"{name:13}{figures[name]:5.2f} dB")
    return "\n".join(lines)


main = command("evaluate", evaluate)
