"""A run's folder. An earlier run's files stay in it until this run has saved its own."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from diffpillars.files import atomic, remove
from diffpillars.models.weights import save_weights
from diffpillars.training.log import Log
from diffpillars.training.state import TrainState

CHECKPOINT, WEIGHTS, LOGS = "checkpoint.safetensors", "weights.safetensors", "tensorboard"
NEW_LOGS = "tensorboard-new"  # those of a run that has not yet replaced the folder's earlier one
OUTDATED = "outdated"  # marks a run of a study that has since been started again


@dataclass
class RunFolder:
    path: Path
    replaces: bool = False  # whether it holds another run, which the first save replaces
    outdates: Sequence[Path] = ()  # the folders of the study's other runs, which that save marks

    def open_log(self, state: TrainState) -> Log:
        remove(self.path / NEW_LOGS)
        logs = self.path / (NEW_LOGS if self.replaces else LOGS)
        self.log = Log(logs, state.step + 1, state.team.say)
        return self.log

    def save(self, state: TrainState) -> None:
        """Both files are written before either is replaced."""
        with atomic(self.path / WEIGHTS) as staged:
            save_average(state, staged)
            for other in self.outdates:
                if (other / CHECKPOINT).exists():
                    (other / OUTDATED).write_text(
                        "`--resume` of its study trains this run again.\n"
                    )
            state.save(self.path / CHECKPOINT)
        remove(self.path / OUTDATED)
        if self.replaces:
            with suppress(OSError):
                remove(self.path / LOGS)
                self.log.folder = self.log.folder.rename(self.path / LOGS)
        self.replaces, self.outdates = False, ()


def save_average(state: TrainState, path: Path) -> None:
    save_weights(state.average, state.average.config, path)
