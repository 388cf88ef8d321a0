import tarfile
import time

import pytest

from benchmarks.stock import NETWORKS
from tools import gpu_run, gpu_setup, jobs
from tools.gpu_report import Report
from tools.gpu_run import Plan, Stage, time_limit
from tools.jobs import Job, python


def shell(name, script):
    return Job(name, ["sh", "-c", script])


def test_a_failed_job_is_reported_and_stops_no_other(tmp_path):
    report = Report(tmp_path / "out", tmp_path / "all.tar.gz")
    failing = Job("tests", python("-c", "print('FAILED a - b'); exit(1)"))
    given = [failing, Job("tool", ["no-such-tool"]), shell("check", "echo yes")]
    assert report.run(given, 60) == ["tests", "tool"]
    summary = report.summary()
    assert "| tests | **failed** with status 1 |" in summary and "\n- FAILED a - b" in summary
    assert "no-such-tool was not found" in summary and "| check | passed |" in summary
    with tarfile.open(tmp_path / "all.tar.gz") as archive:
        assert archive.extractfile("out/check.log").read().endswith(b"\nyes\n")
        assert archive.extractfile("out/report.md").read().decode() == summary + "\n"


def test_a_pytest_that_is_killed_has_told_why_its_tests_failed(tmp_path):
    source = "import os\ndef test_a(): pass\ndef test_b(): 1 / 0\ndef test_c(): os._exit(9)"
    (tmp_path / "test_own.py").write_text(source)
    command = gpu_run.pytest("-p", "tests.gpu_faults", str(tmp_path / "test_own.py"))
    report = Report(tmp_path)
    report.run([Job("tests", command)], 600)
    assert "| 1 passed, 1 failed |" in report.summary()
    assert "test_b - ZeroDivisionError: division by zero" in report.summary()


def test_jobs_run_side_by_side(tmp_path):
    def meeting(own, other):
        script = f"cd {tmp_path}; touch {own}; until [ -e {other} ]; do sleep 0.1; done"
        return shell(own, script)

    assert not Report(tmp_path).run([meeting("a", "b"), meeting("b", "a")], 60)


def test_a_job_that_will_not_end_is_ended_and_keeps_what_it_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "GRACE", 0.5)
    report = Report(tmp_path)
    start = time.monotonic()
    assert report.run([shell("tune", "trap '' INT; echo so far; sleep 600")], 2) == ["tune"]
    assert time.monotonic() - start < 300
    assert "time limit" in report.summary()
    assert (tmp_path / "tune.log").read_text().endswith("\nso far\n")


def test_the_summary_stays_short_and_names_every_job_that_failed(tmp_path):
    report = Report(tmp_path)
    (tmp_path / "times").mkdir()
    (tmp_path / "times/rows.txt").write_text(f"op: {'×' * 100}\n" * 500, encoding="utf-8")
    failing = [shell(x, f"seq -f 'FAILED {x}_%0300g' 500; exit 1") for x in ("times", "tests")]
    report.run(failing, 60)
    summary = report.summary()
    assert len(summary.encode()) < 12_000
    assert "- FAILED times_" in summary and "- FAILED tests_" in summary and "- op: ×" in summary


@pytest.mark.parametrize(("left", "limit"), [(500, 400), (100, 50)])
def test_a_stage_leaves_time_for_the_later_ones(left, limit):
    assert time_limit(left, [Stage([], 100), Stage([], 70), Stage([], 30)]) == limit


def test_what_is_timed_runs_alone_and_after_its_warm_up(tmp_path):
    def names(*steps):
        return [[job.name for job in x.jobs] for x in Plan(steps, tmp_path, False).stages()]

    assert names("lift", "check") == [["check", "warm-ops"], ["times"]]
    assert names("compiled")[0] == ["warm-step", *(f"warm-{x}" for x in NETWORKS)]
    assert [x for x in names(*gpu_run.STEPS) if len(x) == 1] == [
        ["times"],
        ["tune"],
        ["benchmarks"],
        ["profile"],
    ]


def test_libraries_that_were_carried_along_are_not_built_again(tmp_path, monkeypatch):
    matching = tmp_path / "dp_kernels/_matching.so"
    monkeypatch.setattr(gpu_setup, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_setup, "MATCHING", matching)

    def build(rebuild=False):
        jobs = gpu_setup.set_up_jobs(rebuild, is_rehearsal=True)
        return " ".join(word for job in jobs if job.name == "build" for word in job.command)

    assert "setup.py" in build()
    matching.parent.mkdir()
    for name in ("_cpu", "_cuda"):
        (matching.parent / f"{name}.abi3.so").touch()
    assert "matching.cpp" in build()
    matching.touch()
    assert not build() and "setup.py" in build(rebuild=True)
