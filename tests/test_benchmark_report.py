import json
import shutil

import pytest
from PIL import Image

import dp_kernels
from benchmarks import report, summary
from benchmarks.summary import Result

KINDS = ["cpu", "gpu", "host"]


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """A copy of the manual's benchmarks, which the report then writes to."""
    for path in report.DOCS.glob("benchmarks*"):
        shutil.copy(path, tmp_path)
    monkeypatch.setattr(report, "DOCS", tmp_path)
    return tmp_path


def run_of(kind, ratios):
    """A run on the published machine, whose rows have these names and ratios."""
    rows = []
    for name, ratio in ratios.items():
        rivals = {"rival": {"ms": ratio, "mb": 0}}
        rows.append({"name": name, "ours": {"ms": 1, "mb": 0}, "rivals": rivals, "besides": {}})
    return report.published(kind) | {"rows": rows}


@pytest.mark.parametrize("kind", KINDS)
def test_the_manuals_timings_are_those_of_its_json(kind):
    page = (report.DOCS / "benchmarks.md").read_text("utf-8")
    assert f"<!-- {kind} -->\n{report.section(report.published(kind))}\n<!-- /{kind} -->" in page


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_the_manual_shows_every_timed_family_on_one_screen(kind):
    results = report.manuals_results(report.published(kind))
    families = summary.by_family(results)
    rows = summary.shown(families)
    assert {summary.family_of(row.name) for row in rows} == set(families)
    assert {"Lift", "Attention"} <= set(families)
    assert len(rows) <= summary.MOST_ROWS
    with Image.open(report.DOCS / f"benchmarks-{kind}.png") as chart:
        assert chart.height <= 700


def test_every_op_is_in_a_family_that_the_cpu_table_shows():
    shown = summary.by_family(report.raced(report.published("cpu")))
    assert "Other" not in shown
    assert {summary.family_of(op) for op in dp_kernels.backends()} <= set(shown)


def test_a_median_is_the_worse_middle_row_and_no_example():
    ratios = {"nms_3d a": 9, "nms_3d b": 3, "nms_bev c": 0.5, "nms_3d d": 5}
    ratios |= {"nms_3d, its example": 100, "trace_scenes, its example": 7}
    families = summary.by_family([Result(name, 1, "rival", x) for name, x in ratios.items()])
    assert [row.ratio for row in summary.shown(families)] == [0.5, 3, 100, 7]


def test_many_families_show_their_medians_and_count_every_loss(monkeypatch):
    monkeypatch.setattr(summary, "MOST_ROWS", 2)
    ratios = {"nms_3d a": 0.9, "nms_3d b": 1.5, "nms_3d c": 8, "attention d": 2}
    ratios["attention d, with our other kernel"] = 0.1
    text = report.section(run_of("cpu", ratios))
    assert "Of the 4 rows that have a rival, **2 are below 2×, and 1 of those below 1×**" in text
    assert text.splitlines()[-2:] == [
        "| attention d | 1.0 | rival | **2.0×** | 2.0× |",
        "| nms_3d b | 1.0 | rival | **1.5×** | 0.90 to 8.0× |",
    ]


def test_a_new_run_replaces_its_families_rounded_figures(docs):
    path = docs / "results.json"
    report.save(run_of("gpu", {"frustum_to_bev new": 4}), path)
    report.main([str(path)])
    page = (docs / "benchmarks.md").read_text("utf-8")
    gpu = page[page.index("<!-- gpu -->") : page.index("<!-- /gpu -->")]
    assert gpu.count("| frustum_to_bev") == 1
    assert "| frustum_to_bev new | 1.0 | rival | **4.0×** |" in gpu
    assert "| window_attention" in gpu
    assert report.section(report.published("cpu")) in page


@pytest.mark.parametrize("kind", KINDS)
def test_the_full_table_has_every_published_row(kind, capsys):
    report.main(["--table", kind])
    printed = capsys.readouterr().out
    for path in report.DOCS.glob(f"benchmarks-{kind}*.json"):
        for row in json.loads(path.read_text("utf-8"))["rows"]:
            assert f"\n| {row['name']} " in printed


def test_a_run_without_rivals_has_a_chart(tmp_path):
    results = report.published("cpu")
    results["rows"] = [row for row in results["rows"] if not row["rivals"]]
    report.write(results, tmp_path)
    assert (tmp_path / "chart.png").stat().st_size > 1000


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
