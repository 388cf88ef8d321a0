"""Precision-recall plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def precision_recall_figure(curves: Sequence[Any]) -> Figure:
    """One class's KITTI `Curve`s, with a row per overlap setting and a column per metric."""
    settings = list(dict.fromkeys(curve.setting for curve in curves))
    metrics = list(dict.fromkeys(curve.metric for curve in curves))
    figure = Figure(figsize=(4 * len(metrics), 3.6 * len(settings)), layout="constrained")
    grid = figure.subplots(len(settings), len(metrics), squeeze=False)
    for curve in curves:
        axes = grid[settings.index(curve.setting), metrics.index(curve.metric)]
        label = f"{curve.difficulty}: {curve.ap['R40']:.2f}"
        axes.plot(np.linspace(0, 1, len(curve.precision)), curve.precision, label=label)
        axes.set(
            title=f"{curve.name} {curve.metric.upper()}, {curve.setting} ({curve.min_overlap})",
            xlabel="recall",
            ylabel="orientation similarity" if curve.metric == "aos" else "precision",
            xlim=(0, 1),
            ylim=(0, 1.02),
        )
        axes.legend(title="R40", frameon=False)
    return figure
