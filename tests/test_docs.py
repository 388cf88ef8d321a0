import json
from pathlib import Path

import pytest

from benchmarks import report

DOCS = Path(__file__).parents[1] / "docs"


def test_the_manuals_timings_are_those_of_its_json():
    paths = list(DOCS.glob("benchmarks-*.json"))
    assert paths
    for path in paths:
        assert report.table(json.loads(path.read_text())) in (DOCS / "benchmarks.md").read_text(
            "utf-8"
        )


@pytest.mark.parametrize(("operations", "share"), [(0, "25%"), (4e9, "50%")])
def test_a_row_of_the_report(operations, share, tmp_path):
    rivals = {"slow": {"ms": 80, "mb": 3}, "fast": {"ms": 6, "mb": 1200}, "lost": None}
    row = {"name": "op", "ours": {"ms": 8, "mb": 0.5}, "rivals": rivals, "besides": {}}
    row |= {"bytes": 2e8, "products": {"torch.float32": operations}}
    machine = {
        "kind": "cpu",
        "device": "a CPU",
        "versions": {"torch": "2"},
        "bytes_per_second": 1e11,
    }
    machine["operations_per_second"] = {"torch.float32": 1e12}
    report.write({"machine": machine, "rounds": 5, "rows": [row]}, tmp_path)
    want = f"| op | 8.0 | 0.50 | {share} | fast | 6.0 | 1,200 | **0.75×** |"
    want += " slow 10×, 3.0 MB; lost absent |"
    assert (tmp_path / "table.md").read_text("utf-8").splitlines()[-1] == want
    assert (tmp_path / "chart.png").stat().st_size > 1000
