"""Several runs under one folder, and the table of their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from diffpillars.cli.claims import claim
from diffpillars.cli.execution import execute, saved_files, teamed
from diffpillars.cli.options import Device
from diffpillars.cli.runs import Run
from diffpillars.errors import require_among
from diffpillars.files import atomic, read_fields, reading, unused, write_json
from diffpillars.training.folder import OUTDATED

FORMAT_VERSION = 1
TEST_SETS_DIFFER = "The test sets differ: the paper's 5,500 scenes are not public."

Variant = TypeVar("Variant")


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    no_imagenet: bool = False
    """Start the backbones from random weights, and download nothing."""
    resume: bool = False
    """Continue each run in --out from its checkpoint."""
    overwrite: bool = False
    """Start again. Each earlier run in --out is kept until its new one has finished."""
    device: Device = "auto"


@dataclass(frozen=True)
class Ablation(Run):
    test_data: Path | None = None
    """The data set to score on. By default, --data."""
    test_split: str = "val"
    variants: tuple[str, ...] = ()
    """Some of them, by their folders' names. By default, all."""

    def chosen(self, known: Mapping[str, Variant]) -> dict[str, Variant]:
        require_among("--variants", self.variants or [*known], known)
        return {name: known[name] for name in self.variants or known}


def table_paths(out: Path, data: Path, split: str) -> tuple[Path, Path]:
    stem = f"{data.resolve().name}-{split}"
    return out / f"{stem}.md", out / f"{stem}.json"


def train_all(runs: Sequence[Run], outputs: Sequence[Path]) -> bool:
    """Returns whether this process leads, and so should score them."""
    claim(outputs[0].parent, outputs, runs[0].resume or runs[0].overwrite)
    for run in runs:
        saved_files(run)
    # An interrupted --overwrite leaves earlier runs whole. They must not mix with the new ones.
    first, *rest = (
        replace(run, resume=False, overwrite=True)
        if run.resume and (run.out / OUTDATED).exists()
        else run
        for run in runs
    )
    others = [run.out for run in rest] if runs[0].overwrite else []
    with teamed(first) as (team, device):
        execute(first, team, device, others)
        for run in rest:
            execute(run, team, device)
    return team.leads


def publish(
    outputs: Sequence[Path], rows: Sequence[Sequence[object]], note: str, **record: Any
) -> None:
    """Prints and writes a table, whose first row is its header, and writes the `record` as JSON."""
    lines = [
        "| " + " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in row) + " |"
        for row in rows
    ]
    table = "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:], "", note])
    if outputs[1].exists():
        with reading(outputs[1], "table"):
            missing = read_fields(outputs[1]).get("results", {}).keys() - record["results"]
        for path in filter(Path.exists, outputs if missing else ()):
            print(f"The earlier table has other rows, and is now {path.rename(unused(path))}")
    with atomic(outputs[0]) as partial:
        partial.write_text(table + "\n", encoding="utf-8")
    write_json(outputs[1], {"format_version": FORMAT_VERSION, **record}, indent=1)
    print(f"\n{table}")
