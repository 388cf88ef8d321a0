import sys

from tools.gpu_report import report

WRITE = "import os; open(os.environ['BENCHMARKS_OUT'] + '/table.md', 'w').write('| timings |')"


def test_a_failed_step_is_reported_and_stops_no_other(tmp_path):
    steps = {
        "tests": [sys.executable, "-c", "exit('no')"],
        "benchmarks": [sys.executable, "-c", WRITE],
    }
    assert not report(steps, tmp_path / "out", "A GPU")
    text = (tmp_path / "out/report.md").read_text()
    assert "(tests.log) | **failed** with status 1" in text and "(benchmarks.log) | passed" in text
    assert text.endswith("| timings |") and (tmp_path / "out/tests.log").read_text() == "no\n"
