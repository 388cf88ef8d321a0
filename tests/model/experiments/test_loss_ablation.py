"""The ablation of DiffusionPillars' losses."""

import json
import signal
from pathlib import Path

import pytest

from diffpillars import DiffusionPillars, load_model
from diffpillars.experiments.loss_ablation import VARIANTS
from diffpillars.experiments.tables import OUTDATED
from diffpillars.training.folder import WEIGHTS
from diffpillars.training.loop import train_loop
from tests.model.helpers import SHRUNK

pytestmark = pytest.mark.usefixtures("no_log_pictures")


def test_the_ablation_trains_and_scores_five_variants(cli, generated, monkeypatch):
    line = f"ablate {SHRUNK} --split val --training.steps 1 --out table"
    shown = cli(f"{line} --data", generated)
    assert "1 steps of batch 2" in shown and "test sets differ" in shown
    assert next(Path("table").glob("*-val.md")).read_text("utf-8") in shown
    assert (
        json.loads(next(Path("table").glob("*-val.json")).read_text())["results"].keys()
        == VARIANTS.keys()
    )
    assert len(list(Path("table").glob("*-val-figure-[12].jpg"))) == 2
    used = set()
    for name in VARIANTS:
        config = DiffusionPillars.from_pretrained(f"table/{name}/{WEIGHTS}").config
        assert config.pillar_boxes == "predicted"
        used.add(tuple(getattr(config.losses, term) > 0 for term in ("layout", "focal", "image")))
    assert used == {(0, 1, 1), (1, 0, 1), (0, 0, 1), (1, 1, 0), (1, 1, 1)}
    assert "already exists" in cli(f"{line} --data", generated, fails=True)
    assert "trained detector" in cli(f"{line} --init bundled --data", generated, fails=True)

    # A signal in a variant's last step stops the others. Their earlier runs stay, but do not mix.
    def train(*arguments):
        train_loop(*arguments)
        signal.raise_signal(signal.SIGTERM)

    def weights():
        return [load_model(Path("table", name, WEIGHTS)).fingerprint for name in names]

    names = [*VARIANTS][:2]
    line, before = f"{line} --training.seed 1 --variants {' '.join(names)}", weights()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr("diffpillars.training.run.train_loop", train)
        cli(f"{line} --overwrite --data", generated)
    stopped = weights()
    assert stopped[0] != before[0] and stopped[1] == before[1]
    cli(f"{line} --resume --data", generated)
    assert weights()[0] == stopped[0] and weights()[1] != before[1]
    earlier = json.loads(next(Path("table").glob("*-val-1.json")).read_text())
    assert earlier["results"].keys() == VARIANTS.keys()  # which the shorter table did not replace
    assert not list(Path("table").glob(f"*/{OUTDATED}"))
