"""What the experiments share: training several runs, and writing the table of their scores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from diffpillars.api.evaluation import Metrics, evaluate
from diffpillars.datasets.base import DetectionDataset, EvaluationOptions
from diffpillars.datasets.catalog import GENERATORS, as_dataset
from diffpillars.errors import error_context, prefixed_options, require_among
from diffpillars.files import check_not_sources, read_fields, reading, remove, unused, write_json
from diffpillars.images import save_image
from diffpillars.io.locks import claim
from diffpillars.io.staging import staging
from diffpillars.models.base import Model
from diffpillars.models.catalog import as_detector, load_model
from diffpillars.models.dataset_inference import check_scoring
from diffpillars.models.recipe import TrainConfig
from diffpillars.runtime.console import is_main_process, log
from diffpillars.runtime.seeding import preserving_random_state
from diffpillars.training.folder import CHECKPOINT, WEIGHTS, FirstSaveCallback
from diffpillars.training.options import Run, claim_run
from diffpillars.training.run import execute
from diffpillars.training.start import configured_model

FORMAT_VERSION = 1
OUTDATED = "outdated"  # marks a run of an experiment that has since been started again
TEST_STREETS = 300
TEST_SETS_DIFFER = "The test sets differ: the paper's 5,500 scenes are not public."

Row = TypeVar("Row")
Draw = Callable[[Mapping[str, Model[Any]], DetectionDataset], Tensor]


class Table(NamedTuple):
    """An experiment's outcome. Under torchrun, only the main process gets one that is not empty."""

    markdown: str = ""
    results: Mapping[str, Any] = {}  # each row's figures, by the row's name


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    """A table with a row for each trained model: what to train, how to score it, what to write."""

    out: Path
    """The folder of the table."""
    runs: Mapping[str, Run]
    """Each row's run, by the row's name. Rows whose runs have one folder share its training."""
    test: DetectionDataset
    score: Callable[[str, Model[Any], DetectionDataset], Any]
    """Gives a row's figures, from its name, its trained model and the `test` data."""
    header: Sequence[str]
    cells: Callable[[str, Any], Sequence[object]]
    """Gives a row's cells, from its name and its figures."""
    note: str
    """The text under the table."""
    record: Mapping[str, Any]
    """What the table's JSON holds besides the figures."""
    pool: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict
    """Gives each row's figures from all the runs', for a table whose rows sum up several runs."""
    pictures: Mapping[str, Draw] = field(default_factory=dict)
    """Functions that draw the trained models on the `test` data, by their files' last words."""


def run_table(spec: TableSpec) -> Table:
    """Trains a table's runs, scores them, and writes the table as Markdown and as JSON."""
    path = spec.out / f"{_table_name(spec.test)}.md"
    runs_by_folder = {run.out: run for run in spec.runs.values()}
    pictures = {spec.out / f"{path.stem}-{name}.jpg": draw for name, draw in spec.pictures.items()}
    first = first_run(spec.runs)
    _check_test_data(spec)
    with (
        claim(spec.out, [path, *pictures], first.resume or first.overwrite),
        train_all([*runs_by_folder.values()], path) as is_main,
    ):
        if not is_main:
            return Table()
        results = {
            name: spec.score(name, model_of(run), spec.test) for name, run in spec.runs.items()
        }
        rows = [spec.cells(name, figures) for name, figures in spec.pool(results).items()]
        table = write_table(path, [spec.header, *rows], spec.note, **spec.record, results=results)
        for picture_path, draw in pictures.items():
            models = {name: model_of(run) for name, run in spec.runs.items()}
            save_image(draw(models, spec.test), picture_path)
            log(f"Wrote {picture_path}")
        return table


def choose_rows(option: str, names: Sequence[str], known: Mapping[str, Row]) -> dict[str, Row]:
    """The rows of these names, or all of them if no name is given."""
    require_among(option, names or [*known], known)
    return {name: known[name] for name in names or known}


def first_run(runs: Mapping[str, Run]) -> Run:
    """The first row's run, which stands for the budget and the options that all rows share."""
    return next(iter(runs.values()))


def score_boxes(name: str, model: Model[Any], test: DetectionDataset) -> Metrics:
    """A `TableSpec.score` that evaluates the model's detections, and none of its renders."""
    return evaluate(model, test, render=False)


def cars_to_score(run: Run, test_data: Any, split: str) -> DetectionDataset:
    """A split of `test_data`, or else of the run's data, or else 300 generated streets."""
    data = run.data if test_data is None else test_data
    if data is None:
        return GENERATORS["streets"](TEST_STREETS, split, run)
    return open_test_data(data, split)


def open_test_data(data: Any, split: str) -> DetectionDataset:
    with prefixed_options("test", "data", "split"):
        return as_dataset(data, split)


def _check_test_data(spec: TableSpec) -> None:
    """Raises now, and not after the training, if the first model cannot be scored on the data."""
    run = first_run(spec.runs)
    with preserving_random_state():
        model = as_detector(configured_model(run)[0])
    with error_context(f"cannot score on {spec.test.name}"):
        check_scoring(model, spec.test, EvaluationOptions(range(len(spec.test))))


class _OutdatedMarks(FirstSaveCallback):
    """Keeps an experiment's earlier runs from mixing with those that --overwrite has started.

    An interrupted --overwrite leaves the runs that it did not reach whole. Each is marked before
    the first new run replaces anything, and loses its mark once it is replaced itself.
    """

    def __init__(self, run: Run, outdates: Sequence[Run]) -> None:
        self.run = run
        self.outdates = outdates

    def before_replace(self) -> None:
        for other in self.outdates:
            if (other.out / CHECKPOINT).exists():
                mark = other.out / OUTDATED
                mark.write_text("`--resume` of its experiment trains this run again.\n")

    def after_replace(self) -> None:
        remove(self.run.out / OUTDATED)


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
        # The marks are read before the processes meet, when none of them can yet have removed one.
        planned = [_restarted_if_outdated(run) for run in runs]
        for index, run in enumerate(planned):
            outdates = runs[1:] if index == 0 and first.overwrite else []
            execute(run, _OutdatedMarks(run, outdates))
        yield is_main_process()


def _restarted_if_outdated(run: Run) -> Run:
    if run.resume and (run.out / OUTDATED).exists():
        return replace(run, resume=False, overwrite=True)
    return run


def model_of(run: Run) -> Model[Any]:
    """The model that a finished run saved, on the run's device."""
    return load_model(run.out / WEIGHTS, run.device)


def budget_note(kind: str, training: TrainConfig, test: DetectionDataset) -> str:
    """The sentence that says how each row, a "model" or a "variant", was trained and scored."""
    return (
        f"Each {kind} took {training.steps:,} steps of batch {training.batch_size}, and was scored "
        f"on {len(test):,} images of {_table_name(test)}."
    )


def _table_name(test: DetectionDataset) -> str:
    return test.name.replace("/", "-")


def write_table(path: Path, rows: Sequence[Sequence[object]], note: str, **record: Any) -> Table:
    """Writes a table whose first row is its header, and beside it the `record` as JSON."""
    header, *body = map(_markdown_row, rows)
    rule = "|---" * len(rows[0]) + "|"
    markdown = "\n".join([header, rule, *body, "", note])
    json_path = path.with_suffix(".json")
    if _has_other_rows(json_path, record["results"]):
        for earlier in (path, json_path):
            if earlier.exists():
                kept = earlier.rename(unused(earlier))
                log(f"The earlier table has other rows, and is now {kept}")
    with staging(path.parent) as staged:
        (staged / path.name).write_text(markdown + "\n", encoding="utf-8")
        write_json(staged / json_path.name, {"format_version": FORMAT_VERSION, **record}, indent=1)
    return Table(markdown, record["results"])


def _markdown_row(cells: Sequence[object]) -> str:
    texts = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells]
    return f"| {' | '.join(texts)} |"


def _has_other_rows(json_path: Path, results: Mapping[str, Any]) -> bool:
    """Whether an earlier table's JSON has a row that these results lack."""
    if not json_path.exists():
        return False
    with reading(json_path, "table"):
        return bool(read_fields(json_path).get("results", {}).keys() - results.keys())
