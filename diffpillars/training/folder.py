"""A run's folder. An earlier run's files stay in it until this run has taken its last step."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from diffpillars.console import log
from diffpillars.files import REPLACED, atomic, remove, unused, writing
from diffpillars.training.checkpoint import save_checkpoint
from diffpillars.training.log import Log
from diffpillars.training.state import TrainState

CHECKPOINT, WEIGHTS, LOGS = "checkpoint.safetensors", "weights.safetensors", "tensorboard"
NEW_LOGS = "tensorboard-new"  # those of a run that has not yet replaced the folder's earlier one
OUTDATED = "outdated"  # marks a run of an experiment that has since been started again
KEPT = "kept"  # marks an earlier run whose weights a later one started from
UNREADABLE = "unreadable-data"  # marks a run that stopped at a file, which may since be repaired


@dataclass
class RunFolder:
    path: Path
    replaces: bool = False  # whether it holds another run, which the first save sets aside
    stale_runs: Sequence[
        Path
    ] = ()  # the folders of an experiment's other runs, which that save marks
    init: Path | None = None  # the weights that this run starts from, which it never deletes

    def open_log(self, first_step: int) -> Log:
        remove(self.path / NEW_LOGS)
        logs = self.path / (NEW_LOGS if self.replaces else LOGS)
        self.log = Log(logs, first_step)
        return self.log

    def save(self, state: TrainState) -> None:
        """Writes the weights and the checkpoint. Both are written before either is replaced."""
        state.copy_unaveraged()
        state.ema.trained_in_bf16 = state.config.uses_bf16(state.device)
        with atomic(self.path / WEIGHTS) as weights, atomic(self.path / CHECKPOINT) as checkpoint:
            with writing(self.path / WEIGHTS):
                state.ema.save(weights)
            save_checkpoint(state, checkpoint)
            for other in self.stale_runs:
                if (other / CHECKPOINT).exists():
                    (other / OUTDATED).write_text(
                        "`--resume` of its experiment trains this run again.\n"
                    )
            for earlier in self.earlier_runs():
                if self._starts_from(earlier):
                    _keep(earlier)
            if self.replaces:
                self._set_earlier_run_aside()
        self.replaces, self.stale_runs = False, ()
        for path in (self.path / OUTDATED, self.path / UNREADABLE):
            remove(path)
        if state.step == state.config.steps:
            for path in self.earlier_runs():
                remove(path)

    def earlier_runs(self) -> list[Path]:
        """Those that are deleted after this run's last step."""
        folders = sorted(self.path.glob(f"{REPLACED}-run-[0-9]*"))
        return [folder for folder in folders if not (folder / KEPT).exists()]

    def _starts_from(self, folder: Path) -> bool:
        return self.init is not None and self.init.resolve() == (folder / WEIGHTS).resolve()

    def _set_earlier_run_aside(self) -> None:
        (aside := unused(self.path / f"{REPLACED}-run")).mkdir()
        if self._starts_from(self.path):
            _keep(aside)
        for name in (LOGS, WEIGHTS, CHECKPOINT):
            with suppress(FileNotFoundError):
                (self.path / name).rename(aside / name)
        with suppress(OSError):  # the log may not have been written
            self.log.folder = self.log.folder.rename(self.path / LOGS)


def _keep(earlier_run: Path) -> None:
    (earlier_run / KEPT).write_text("A later run started from these weights.\n")
    log(f"The weights that this run started from are kept in {earlier_run}.")
