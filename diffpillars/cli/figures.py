from pathlib import Path

from diffpillars.cli.options import ModelOptions, Overwrite, command
from diffpillars.experiments import draw_figures


def figures(
    *,
    options: ModelOptions,
    data: Path | None = None,
    split: str = "val",
    out: Path = Path("out/figures"),
    rows: int = 4,
    overwrite: Overwrite = False,
) -> None:
    """Draws DiffusionPillars' Figures 3 to 6 and 8, its seeds and its denoising.

    The seed chooses the scenes at random, and their edits.

    Args:
        data: The data set whose scenes are reconstructed. By default, generated test scenes.
        split: The split of that data set.
        out: The folder for the pictures.
        rows: The number of scenes in each figure.
    """
    paths = draw_figures(
        options.load(), data, split, out=out, rows=rows, overwrite=overwrite, **options.sampling
    )
    print(f"Wrote {len(paths)} pictures to {out}")


main = command("figures", figures)
