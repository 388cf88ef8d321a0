"""A run's folder. An earlier run's files stay in it until this run has taken its last step."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffpillars.files import REPLACED, WriteError, atomic, remove, unused, writing
from diffpillars.runtime.console import log
from diffpillars.training.checkpoint import save_checkpoint
from diffpillars.training.log import Log
from diffpillars.training.recipe_file import is_handwritten, write_recipe
from diffpillars.training.state import TrainState

CHECKPOINT = "checkpoint.safetensors"
WEIGHTS = "weights.safetensors"
BEST = "best.safetensors"
RECIPE = "recipe.yaml"
LINES = "log.jsonl"
LOGS = "tensorboard"
NEW_LOGS = "tensorboard-new"  # those of a run that has not yet replaced the folder's earlier one
NEW_LINES = "log-new.jsonl"
KEPT = "kept"  # marks an earlier run whose weights a later one started from
UNREADABLE = "unreadable-data"  # marks a run that stopped at a file, which may since be repaired


class FirstSaveCallback:
    """Lets the caller of a run act at its first save, when it replaces its folder's files."""

    def before_replace(self) -> None:
        """Runs once the new files are written, while the earlier ones are still in their place."""

    def after_replace(self) -> None:
        """Runs once the new files are in their place."""


@dataclass
class RunFolder:
    """Writes a run's recipe, log, weights and checkpoint."""

    path: Path
    replaces: bool = False  # whether it holds another run, which the first save sets aside
    init: Path | None = None  # the weights that this run starts from, which it never deletes
    on_first_save: FirstSaveCallback | None = None
    recipe: Callable[[dict[str, Any]], str] | None = None  # its recipe file's text, given `options`
    options: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # for the first line of its log

    def open_log(self, state: TrainState) -> Log:
        """Starts the run's log, apart from that of any run that it has yet to replace."""
        remove(self.path / NEW_LOGS)
        remove(self.path / NEW_LINES)
        logs, lines = (NEW_LOGS, NEW_LINES) if self.replaces else (LOGS, LINES)
        self.log = Log(self.path / logs, self.path / lines, state.step + 1)
        self.log.start(state.step, self.facts)
        if not self.replaces:
            self._write_recipe()
        return self.log

    def save(self, state: TrainState) -> None:
        """Writes the weights and the checkpoint. Both are written before either is replaced."""
        state.complete_ema()
        with atomic(self.path / WEIGHTS) as weights, atomic(self.path / CHECKPOINT) as checkpoint:
            with writing(self.path / WEIGHTS):
                state.ema.save(weights)
            save_checkpoint(state, checkpoint)
            if self.on_first_save:
                self.on_first_save.before_replace()
            for earlier in self.earlier_runs():
                if self._starts_from(earlier):
                    _keep(earlier)
            if self.replaces:
                self._set_earlier_run_aside()
        self.replaces = False
        if self.on_first_save:
            self.on_first_save.after_replace()
            self.on_first_save = None
        remove(self.path / UNREADABLE)
        if state.step == state.config.steps:
            for path in self.earlier_runs():
                remove(path)

    def earlier_runs(self) -> list[Path]:
        """The folders of the replaced runs, which are deleted after this run's last step."""
        folders = sorted(self.path.glob(f"{REPLACED}-run-[0-9]*"))
        return [folder for folder in folders if not (folder / KEPT).exists()]

    def _starts_from(self, folder: Path) -> bool:
        weights = [(folder / name).resolve() for name in (WEIGHTS, BEST)]
        return self.init is not None and self.init.resolve() in weights

    def _write_recipe(self) -> None:
        """Like the log, it is a record, whose loss does not end the run."""
        if not self.recipe:
            return
        try:
            write_recipe(self.path / RECIPE, self.recipe(self.options))
        except WriteError as error:
            log(f"Training goes on without its recipe file: {error}")

    def _set_earlier_run_aside(self) -> None:
        aside = unused(self.path / f"{REPLACED}-run")
        aside.mkdir()
        if self.init and self._starts_from(self.path):
            _keep(aside)
            self.options["init"] = (aside / self.init.resolve().name).absolute()
        recipe = [] if is_handwritten(self.path / RECIPE) else [RECIPE]
        for name in (*recipe, LINES, LOGS, BEST, WEIGHTS, CHECKPOINT):
            with suppress(FileNotFoundError):
                (self.path / name).rename(aside / name)
        with suppress(OSError):  # the log may not have been written
            self.log.folder = self.log.folder.rename(self.path / LOGS)
            self.log.lines = self.log.lines.rename(self.path / LINES)
        self._write_recipe()


def _keep(earlier_run: Path) -> None:
    (earlier_run / KEPT).write_text("A later run started from these weights.\n")
    log(f"The weights that this run started from are kept in {earlier_run}.")
