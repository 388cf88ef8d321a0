import sys
from collections.abc import Iterable, Sequence
from itertools import groupby
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import tyro

from diffpillars.cli.claims import claim
from diffpillars.cli.options import STYLE, Overwrite
from diffpillars.files import atomic
from diffpillars.metrics.cars import score_a3dp
from diffpillars.metrics.kitti import KittiScores, score_kitti

Classes = Annotated[
    tuple[str, ...],
    tyro.conf.arg(
        metavar="NAME[=IOU] ...",
        help="The KITTI-format classes to score, and the overlap that a match must exceed, as in "
        "Sedan=0.7 Bus=0.5. A name alone gets KITTI's overlaps for that class, or else Car's.",
    ),
]
AllObjects = Annotated[
    bool,
    tyro.conf.arg(
        help="Count every KITTI-format object, with no difficulty rule and no need for 2D boxes."
    ),
]


def kitti(
    labels: Path,
    results: Path,
    split: Path | None = None,
    classes: Classes = (),
    all_objects: AllObjects = False,
    json: bool = False,
    plots: Path | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Scores KITTI result files: 2D, AOS, BEV and 3D, at R40 and R11, strict and loose.

    Args:
        labels: The folder of label files, such as training/label_2.
        results: The folder of result files: one for every frame, empty if nothing was detected.
        split: A list of the frames to score, such as ImageSets/val.txt. By default, all labelled.
        json: Print JSON in place of a table.
        plots: A folder in which to draw each class's precision-recall curves.
    """
    scores = score_kitti(labels, results, split, classes=classes, all_objects=all_objects)
    if scores.labels_as_results:
        print("The results are the labels themselves, each with a score of 1.", file=sys.stderr)
    if plots is not None:
        _plot(scores, plots, overwrite)
    print_kitti(scores, json)


def print_kitti(scores: KittiScores, json: bool) -> None:
    """Prints the table, or else JSON, with the notes on standard error."""
    print(dumps(scores.figures(), indent=2) if json else kitti_table(scores))
    if json:
        sys.stderr.writelines(f"{note}\n" for note in scores.notes)


def _plot(scores: KittiScores, folder: Path, overwrite: bool) -> None:
    from diffpillars.viz.curves import precision_recall_figure  # matplotlib is slow to import

    paths = {
        curve.name: folder / f"{curve.name.lower().replace('/', '_')}.png"
        for curve in scores.curves
    }
    claim(folder, list(paths.values()), overwrite)
    for name, path in paths.items():
        with atomic(path) as partial:
            precision_recall_figure([c for c in scores.curves if c.name == name]).savefig(partial)


def kitti_table(scores: KittiScores) -> str:
    levels = "".join(f"{name:>9}" for name in dict.fromkeys(c.difficulty for c in scores.curves))
    lines = [
        f"frames: {scores.frames}" + ("" if scores.curves else ", with no detections to score")
    ]
    for (setting, name), group in groupby(scores.curves, lambda c: (c.setting, c.name)):
        curves = list(group)
        lines += ["", f"{f'{name}, {setting}':19} R40{levels}   R11{levels}"]
        for metric in dict.fromkeys(curve.metric for curve in curves):
            row = [curve for curve in curves if curve.metric == metric]
            r40, r11 = ("".join(f"{c.ap[key]:9.2f}" for c in row) for key in ("R40", "R11"))
            lines.append(f"{f'{metric:4}IoU > {row[0].min_overlap}':23}{r40}{'':6}{r11}")
        lines.append(f"{'objects':23}" + "".join(f"{curve.objects:9}" for curve in row))
    return "\n".join([*lines, "", *scores.notes] if scores.notes else lines)


def a3dp(
    labels: Path,
    results: Path,
    similarity: Path | None = None,
    meshes: Path | None = None,
    full: bool = False,
    json: bool = False,
) -> None:
    """Scores ApolloCar3D result files by the toolkit's A3DP, and by BAAM's A3DP-Abs and A3DP-Rel.

    Args:
        labels: The folder of label files, such as val/car_poses.
        results: The folder of result files, one for every frame, or the --out of `detect`.
        similarity: The toolkit's table of shape similarities, sim_mat.txt.
        meshes: The true meshes, such as car_deform_result or car_models, from which to render
            the similarities. BAAM's variants then compare the meshes that `detect` wrote.
        full: Render BAAM's 100 views at 1280², in place of its light 10 at 128².
        json: Print JSON in place of a table.
    """
    figures = score_a3dp(labels, results, similarity, meshes, full)
    print(dumps(figures, indent=2) if json else a3dp_table(figures))


def a3dp_table(figures: dict[str, Any]) -> str:
    def row(title: str, values: Iterable[float]) -> str:
        return f"{title:12}" + "".join(f"{100 * x:7.2f}" if x >= 0 else f"{'-':>7}" for x in values)

    def header(title: str, names: Iterable[str]) -> str:
        return f"\n{title:12}" + "".join(f"{name:>7}" for name in names)

    lines = [f"frames: {figures['frames']}, in percent; c0 is loose and c5 strict"]
    lines += [header("BAAM's", figures["baam"]["A3DP-Abs"])]
    lines += [row(name, levels.values()) for name, levels in figures["baam"].items()]
    if shapes := figures.get("baam_shapes"):
        lines += [f"Their shape similarities come from {shapes}."]
    if toolkit := figures.get("apolloscape"):
        lines += [header("", toolkit["metrics"]), row("The toolkit", toolkit["metrics"].values())]
    if figures.get("matched"):
        lines += [f"\nMean errors of the {figures['matched']} loose matches, in metres and degrees"]
        errors = {name: x for name, x in figures["errors"].items() if x is not None}
        lines += [f"{name.replace('_', ' '):19}{x:7.3f}" for name, x in errors.items()]
    return "\n".join(lines)


def main(args: Sequence[str]) -> None:
    tyro.extras.subcommand_cli_from_dict(
        {"kitti": kitti, "a3dp": a3dp},
        args=args,
        prog="diffpillars score",
        description="Scores a detector's result files by a benchmark's official rules.",
        config=STYLE,
    )
