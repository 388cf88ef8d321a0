import os
import time

from tools import gpu_run
from tools.gpu_run import Report, python


def test_a_failed_step_is_reported_and_stops_no_other(tmp_path):
    report = Report(tmp_path / "out", 60)
    assert not report.step("tests", [python("-c", "exit('no')"), ["no-such-tool"]], os.environ)
    assert Report(tmp_path / "out", 60).step("check", [python("-c", "print('yes')")], os.environ)
    _, _, failed, passed = (tmp_path / "out/report.md").read_text().splitlines()
    assert "(tests.log) | **failed** with status 1; **failed**: no-such-tool was not" in failed
    assert "(check.log) | passed" in passed and report.has_failed
    assert (tmp_path / "out/check.log").read_text().endswith("\nyes\n")


def test_a_step_that_will_not_end_is_ended_and_keeps_what_it_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_run, "GRACE", 0.5)
    stubborn = ["sh", "-c", "trap '' INT; echo so far; sleep 600"]
    start = time.monotonic()
    assert not Report(tmp_path, 2).step("sweep", [stubborn], os.environ)
    assert time.monotonic() - start < 300
    assert "time limit" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "sweep.log").read_text().endswith("\nso far\n")
