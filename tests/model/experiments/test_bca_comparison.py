"""Table S-2: DEVIANT without and with BCA."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest

from diffpillars import InputError, load_model
from diffpillars.experiments import compare_bca, tables


@pytest.fixture
def scored_by(monkeypatch):
    """Skips the training, and takes each run's figures from a function of the run."""

    def patch(figures_of):
        monkeypatch.setattr(tables, "train_all", lambda runs, table: nullcontext(True))
        monkeypatch.setattr(tables, "model_of", lambda run: run)
        monkeypatch.setattr(tables, "score_boxes", lambda name, run, test: figures_of(run))

    return patch


def test_rows_are_means_and_deviations_and_differences_pair_the_seeds(
    scored_by, generated, tmp_path
):
    aps = {(False, 4): 10, (False, 5): 20, (False, 6): 60}
    aps |= {(True, 4): 11, (True, 5): 22, (True, 6): 63}

    def figures_of(run):
        ap = aps[run.bca, run.training.seed]
        return {"ap_bev": 100, "ap_3d": ap, "ap_3d_90": 100 - ap, "position_error": ap / 100}

    scored_by(figures_of)
    table = compare_bca("clevr", generated, split="val", seed=4, out=tmp_path)
    assert table.markdown.splitlines()[2:5] == [
        "| DEVIANT | 100.00 ± 0.00 | 30.00 ± 26.46 | 70.00 ± 26.46 | 30.00 ± 26.46 |",
        "| DEVIANT + BCA | 100.00 ± 0.00 | 32.00 ± 27.40 | 68.00 ± 27.40 | 32.00 ± 27.40 |",
        "| Difference | +0.00 ± 0.00 | +2.00 ± 1.00 | -2.00 ± 1.00 | +2.00 ± 1.00 |",
    ]
    saved = next(tmp_path.glob("*.md"))
    assert "given the ground plane" in saved.read_text("utf-8")
    record = json.loads(saved.with_suffix(".json").read_text())
    assert record["seeds"] == [4, 5, 6] and record["results"]["bca-5"]["ap_3d"] == 22


def test_kittis_columns_are_the_supplements(scored_by, painted, tmp_path):
    in_3d = {"hard": 3, "moderate": 2, "easy": 1}
    from_above = {"hard": 6, "moderate": 5, "easy": 4}
    scored_by(lambda run: {"strict": {"Car": {"bev": {"R40": from_above}, "3d": {"R40": in_3d}}}})
    table = compare_bca("overfit", painted, test_split="train", seeds=1, out=tmp_path)
    lines = table.markdown.splitlines()
    assert lines[0].startswith("| Model | AP 3D, Easy | AP 3D, Moderate | AP 3D, Hard | AP BEV")
    assert lines[2] == "| DEVIANT | 1.00 | 2.00 | 3.00 | 4.00 | 5.00 | 6.00 |"
    assert lines[5] == "| Table S-2's DEVIANT | 21.88 | 14.46 | 11.89 | 29.65 | 20.44 | 17.43 |"


def test_the_command_trains_both_models(painted, cli, no_log_pictures):
    line = "compare-bca overfit --no-imagenet --seeds 1 --steps 1 --batch-size 1 --test-split train"
    table = cli(f"{line} --out runs --data", painted)
    assert "| DEVIANT + BCA | 0.00 |" in table and "one seed" in table
    assert table.endswith(next(Path("runs").glob("*.md")).read_text("utf-8"))
    assert not load_model("runs/plain-0/weights.safetensors").config.bca
    assert load_model("runs/bca-0/weights.safetensors").config.bca


def test_mistakes_are_found_before_any_training(generated, tmp_path):
    with pytest.raises(InputError, match="not in KITTI's layout"):
        compare_bca("kitti", generated, out=tmp_path)
    with pytest.raises(InputError, match="`seeds` must be a whole number from 1 up, got 0"):
        compare_bca("clevr", generated, seeds=0, out=tmp_path)
    assert not any(tmp_path.iterdir())
