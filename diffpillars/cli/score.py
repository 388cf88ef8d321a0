import sys
from collections.abc import Callable, Sequence
from json import dumps
from pathlib import Path

import tyro

import diffpillars
from diffpillars.cli.options import STYLE, AllObjects, Classes, Json, Overwrite, parameter_names
from diffpillars.errors import declare_options


def kitti(
    labels: Path,
    results: Path,
    split: str | None = None,
    classes: Classes = (),
    all_objects: AllObjects = False,
    json: Json = False,
    plots: Path | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Scores KITTI result files: 2D, AOS, BEV and 3D, at R40 and R11, strict and loose.

    Args:
        labels: The folder of label files, such as training/label_2.
        results: The folder of result files: one for every frame, empty if nothing was detected.
        split: The frames to score: a name in KITTI's ImageSets, such as val, or a list's file. By
            default, all that are labelled.
        plots: A folder in which to draw each class's precision-recall curves.
    """
    scores = diffpillars.score_kitti(
        labels, results, split, classes=classes, all_objects=all_objects
    )
    if scores.labels_as_results:
        print("The results are the labels themselves, each with a score of 1.", file=sys.stderr)
    if plots is not None:
        scores.save_plots(plots, overwrite)
    print(dumps(scores.figures(), indent=2) if json else scores.table())
    if scores.notes:
        notes = "\n".join(scores.notes)
        if json:  # standard output holds the JSON alone
            print(notes, file=sys.stderr)
        else:
            print(f"\n{notes}")


def a3dp(
    labels: Path,
    results: Path,
    similarity: Path | None = None,
    meshes: Path | None = None,
    full: bool = False,
    json: Json = False,
) -> None:
    """Scores ApolloCar3D result files by the toolkit's A3DP, and by BAAM's A3DP-Abs and A3DP-Rel.

    Args:
        labels: The folder of label files, such as val/car_poses.
        results: The folder of result files, one for every frame, or the --out of `detect`.
        similarity: The toolkit's table of shape similarities, sim_mat.txt.
        meshes: The true meshes, such as car_deform_result or car_models, from which to render
            the similarities. BAAM's variants then compare the meshes that `detect` wrote.
        full: Render BAAM's 100 views at 1280², in place of its quick 10 at 128².
    """
    from diffpillars.datasets.apollo.evaluation import a3dp_table  # which loads PyTorch

    figures = diffpillars.score_a3dp(labels, results, similarity, meshes, full)
    print(dumps(figures, indent=2) if json else a3dp_table(figures))


def main(args: Sequence[str]) -> None:
    commands: dict[str, Callable[..., None]] = {"kitti": kitti, "a3dp": a3dp}
    if args and args[0] in commands:
        declare_options(parameter_names(commands[args[0]]))
    tyro.extras.subcommand_cli_from_dict(
        commands,
        args=args,
        prog="diffpillars score",
        description="Scores a detector's result files by a benchmark's official rules.",
        config=STYLE,
    )
