"""What the tables and their commands share."""

import pytest

from diffpillars import experiments
from diffpillars.experiments import overfitting


@pytest.mark.parametrize(
    "line", ["compare-cars streets", "compare-generators --images 6 --edits 2"]
)
def test_the_shared_options_reach_every_run(cli, monkeypatch, line):
    seen = []

    def stop(runs, table):
        seen.extend(runs)
        raise InterruptedError

    monkeypatch.setattr(experiments.tables, "train_all", stop)
    monkeypatch.setattr(experiments.generator_comparison, "image_features", lambda device: None)
    cli(f"{line} --cuda-graph False --seed 3 --device cpu", fails=True)
    assert len(seen) >= 2
    assert {(run.cuda_graph, run.training.seed, run.device) for run in seen} == {(False, 3, "cpu")}


def test_only_the_roi_detectors_are_also_overfitted_with_bca():
    rows = overfitting.rows()
    with_bca = {name for name, row in rows.items() if row.bca}
    assert with_bca == {"gupnet-bca", "deviant-bca", "did-m3d-bca"}
    assert rows["gupnet-bca"].preset == rows["gupnet"].preset == "overfit-gupnet"
    assert {"caddn", "dd3d", "monoflex"} <= rows.keys()
