"""What the experiments share: training several runs, and writing the table of their scores."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.catalog import GENERATORS, as_dataset
from diffpillars.errors import require_among
from diffpillars.files import check_not_sources, read_fields, reading, unused, write_json
from diffpillars.io.locks import claim
from diffpillars.io.staging import staging
from diffpillars.models.base import Model
from diffpillars.models.catalog import load_model
from diffpillars.models.recipe import TrainConfig
from diffpillars.runtime.console import is_main_process, log
from diffpillars.training.folder import OUTDATED, WEIGHTS
from diffpillars.training.options import Run, claim_run
from diffpillars.training.run import execute

FORMAT_VERSION = 1
TEST_STREETS = 300
TEST_SETS_DIFFER = "The test sets differ: the paper's 5,500 scenes are not public."

Row = TypeVar("Row")


class Table(NamedTuple):
    """An experiment's outcome. Under torchrun, only the main process gets one that is not empty."""

    markdown: str = ""
    results: Mapping[str, Any] = {}  # each row's figures, by the row's name


def choose_rows(option: str, names: Sequence[str], known: Mapping[str, Row]) -> dict[str, Row]:
    """The rows of these names, or all of them if no name is given."""
    require_among(option, names or [*known], known)
    return {name: known[name] for name in names or known}


def cars_to_score(run: Run, test_data: Any, split: str) -> DetectionDataset:
    """A split of `test_data`, or else of the run's data, or else 300 generated streets."""
    if (data := run.data if test_data is None else test_data) is None:
        return GENERATORS["streets"](TEST_STREETS, split, run)
    return as_dataset(data, split)


def table_path(out: Path, test_data: str) -> Path:
    """Where the table for the data set of this `name` goes. Its JSON has the same stem."""
    return out / f"{test_data.replace('/', '-')}.md"


@contextmanager
def train_all(runs: Sequence[Run], table: Path) -> Iterator[bool]:
    """Trains the runs in turn, and keeps their folders locked. Yields whether to score them."""
    files = [table, table.with_suffix(".json")]
    first = runs[0]
    check_not_sources([run.out / WEIGHTS for run in runs], [first.init])
    with ExitStack() as claims:
        claims.enter_context(claim(table.parent, files, first.resume or first.overwrite))
        for run in runs:
            claims.enter_context(claim_run(run))
        # An interrupted --overwrite leaves earlier runs whole. They must not mix with the new ones.
        outdated = [run.resume and (run.out / OUTDATED).exists() for run in runs]
        for run, is_outdated in zip(runs, outdated, strict=True):
            others = [each.out for each in runs[1:]] if run is first and run.overwrite else []
            execute(replace(run, resume=False, overwrite=True) if is_outdated else run, others)
        yield is_main_process()


def model_of(run: Run) -> Model[Any]:
    return load_model(run.out / WEIGHTS, run.device)


def budget_note(kind: str, training: TrainConfig, images: int, table: Path) -> str:
    return (
        f"Each {kind} took {training.steps:,} steps of batch {training.batch_size}, and was scored "
        f"on {images:,} images of {table.stem}."
    )


def write_table(path: Path, rows: Sequence[Sequence[object]], note: str, **record: Any) -> Table:
    """Writes a table whose first row is its header, and beside it the `record` as JSON."""
    lines = [
        "| " + " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in row) + " |"
        for row in rows
    ]
    markdown = "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:], "", note])
    if (json := path.with_suffix(".json")).exists():
        with reading(json, "table"):
            missing = read_fields(json).get("results", {}).keys() - record["results"]
        for earlier in filter(Path.exists, (path, json) if missing else ()):
            log(f"The earlier table has other rows, and is now {earlier.rename(unused(earlier))}")
    with staging(path.parent) as staged:
        (staged / path.name).write_text(markdown + "\n", encoding="utf-8")
        write_json(staged / json.name, {"format_version": FORMAT_VERSION, **record}, indent=1)
    return Table(markdown, record["results"])
