"""The results of KITTI's benchmark: precision-recall curves, as figures, a table or plots."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from diffpillars.io.locks import claim
from diffpillars.io.staging import staging


@dataclass(frozen=True)
class Curve:
    """A curve of precision, or for "aos" of orientation similarity, at recall 0, 1/40, ... 1."""

    setting: str
    name: str
    metric: str
    difficulty: str
    min_overlap: float
    objects: int
    precision: np.ndarray
    hits: int  # among all detections, whatever their scores
    false_positives: int

    @property
    def ap(self) -> dict[str, float]:
        """The average precision in percent, over 40 recall positions and over the older 11."""
        slots = {"R40": self.precision[1:], "R11": self.precision[::4]}
        return {name: 100 * float(values.mean()) for name, values in slots.items()}


@dataclass(frozen=True)
class KittiScores:
    """The curves of every class, metric and difficulty that was scored."""

    frames: int
    curves: list[Curve]
    labels_as_results: bool = False
    notes: tuple[str, ...] = ()
    """What was left out of the figures and why, such as the classes that were not scored."""
    sources: tuple[Path, ...] = ()
    """The files that were read, which no plot may replace."""

    def figures(self) -> dict[str, Any]:
        """AP in percent, as ``figures["strict"]["Car"]["3d"]["R40"]["moderate"]``."""
        nested: dict[str, Any] = {"strict": {}, "loose": {}}
        for curve in self.curves:
            metric = nested[curve.setting].setdefault(curve.name, {}).setdefault(curve.metric, {})
            for positions, ap in curve.ap.items():
                metric.setdefault(positions, {})[curve.difficulty] = ap
        return nested

    def table(self) -> str:
        """The figures as text for a terminal, without the notes."""
        levels = "".join(f"{name:>9}" for name in dict.fromkeys(c.difficulty for c in self.curves))
        lines = [f"frames: {self.frames}"]
        if not self.curves:
            lines[0] += ", with no detections to score"
        for (setting, name), group in groupby(self.curves, lambda c: (c.setting, c.name)):
            curves = list(group)
            title = f"{name}, {setting}"
            lines += ["", f"{title:19} R40{levels}   R11{levels}"]
            for metric in dict.fromkeys(curve.metric for curve in curves):
                row = [curve for curve in curves if curve.metric == metric]
                r40 = "".join(f"{curve.ap['R40']:9.2f}" for curve in row)
                r11 = "".join(f"{curve.ap['R11']:9.2f}" for curve in row)
                rule = f"{metric:4}IoU > {row[0].min_overlap}"
                lines.append(f"{rule:23}{r40}{'':6}{r11}")
            lines.append(f"{'objects':23}" + "".join(f"{curve.objects:9}" for curve in row))
        return "\n".join(lines)

    def save_plots(self, folder: str | Path, overwrite: bool = False) -> None:
        """Draws each class's precision-recall curves as ``folder/<class>.png``."""
        from diffpillars.viz.curves import precision_recall_figure  # matplotlib is slow to import

        paths = {
            c.name: Path(folder, f"{c.name.lower().replace('/', '_')}.png") for c in self.curves
        }
        with (
            claim(Path(folder), [*paths.values()], overwrite, self.sources),
            staging(Path(folder)) as staged,
        ):
            for name, path in paths.items():
                figure = precision_recall_figure([c for c in self.curves if c.name == name])
                figure.savefig(staged / path.name)
