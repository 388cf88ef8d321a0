"""A run's folder. An earlier run's files stay in it until this run has taken its last step."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from diffpillars.files import REPLACED, atomic, remove, unused, writing
from diffpillars.models.weights import save_weights
from diffpillars.training.log import Log
from diffpillars.training.state import TrainState

CHECKPOINT, WEIGHTS, LOGS = "checkpoint.safetensors", "weights.safetensors", "tensorboard"
NEW_LOGS = "tensorboard-new"  # those of a run that has not yet replaced the folder's earlier one
OUTDATED = "outdated"  # marks a run of a study that has since been started again
UNREADABLE = "unreadable-data"  # marks a run that stopped at a file, which may since be mended


@dataclass
class RunFolder:
    path: Path
    replaces: bool = False  # whether it holds another run, which the first save sets aside
    outdates: Sequence[Path] = ()  # the folders of the study's other runs, which that save marks

    def open_log(self, state: TrainState) -> Log:
        remove(self.path / NEW_LOGS)
        logs = self.path / (NEW_LOGS if self.replaces else LOGS)
        self.log = Log(logs, state.step + 1, state.team.say)
        return self.log

    def save(self, state: TrainState) -> None:
        """Both files are written before either is replaced."""
        with atomic(self.path / WEIGHTS) as weights, atomic(self.path / CHECKPOINT) as checkpoint:
            with writing(self.path / WEIGHTS):
                save_average(state, weights)
            state.save(checkpoint)
            for other in self.outdates:
                if (other / CHECKPOINT).exists():
                    (other / OUTDATED).write_text(
                        "`--resume` of its study trains this run again.\n"
                    )
            if self.replaces:
                self._set_earlier_run_aside()
        self.replaces, self.outdates = False, ()
        for path in (self.path / OUTDATED, self.path / UNREADABLE):
            remove(path)
        if state.step == state.config.steps:
            for path in self.earlier_runs():
                remove(path)

    def earlier_runs(self) -> list[Path]:
        return sorted(self.path.glob(f"{REPLACED}-run-[0-9]*"))

    def _set_earlier_run_aside(self) -> None:
        (aside := unused(self.path / f"{REPLACED}-run")).mkdir()
        for name in (LOGS, WEIGHTS, CHECKPOINT):
            with suppress(FileNotFoundError):
                (self.path / name).rename(aside / name)
        with suppress(OSError):  # the log may not have been written
            self.log.folder = self.log.folder.rename(self.path / LOGS)


def save_average(state: TrainState, path: Path) -> None:
    save_weights(state.average, state.average.config, path)
