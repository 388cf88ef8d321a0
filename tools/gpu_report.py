"""The folder of a run of `make gpu`: its logs, its summary and its archive."""

import re
import tarfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tools.jobs import PASSED, Job, Outcome, log_of, run_together

SUMMARY_BYTES = 11_000  # some remote shells return only the last 12,000
FAILURE_BYTES = 4_000  # of those
LINE_CHARACTERS = 280
FAILED_TEST = re.compile(r"^((?:FAILED|ERROR) .*?)( - .*)?$", re.MULTILINE)
OTHER_FAILURE = re.compile(
    r"^(?:.*\bFAILED\b|\w*Error: |Fatal Python error|.*error: ).*", re.MULTILINE
)
SANITIZER_FINDING = re.compile(r"========= (?:Error|Warning|Invalid|Uninit|Barrier).*")
# On a line of pytest's progress, with xdist or without.
TEST_RESULT = re.compile(r"(?:%\] |::.* )(PASSED|FAILED|ERROR|SKIPPED)\b")


def _shortened(lines: Sequence[str], room: int) -> list[str]:
    """The first lines that fit in so many bytes, and a count of the others."""
    kept: list[str] = []
    for line in lines:
        line = line[:LINE_CHARACTERS]
        room -= len(line.encode()) + 1
        if room < 30:
            return [*kept, f"... and {len(lines) - len(kept)} more"]
        kept.append(line)
    return kept


class Report:
    def __init__(self, folder: Path, archive: Path | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.archive = archive
        self.outcomes: list[Outcome] = []

    def run(self, jobs: Sequence[Job], seconds: float) -> list[str]:
        """Runs the jobs side by side, and saves all so far. Returns those that did not pass."""
        print(f"For at most {seconds:.0f} s: {', '.join(job.name for job in jobs)}", flush=True)
        outcomes = run_together(jobs, self.folder, seconds)
        self.outcomes += outcomes
        print(*map(self._row, outcomes), sep="\n", flush=True)
        (self.folder / "report.md").write_text(self.summary() + "\n", encoding="utf-8")
        if self.archive:
            self._write_archive(self.archive)
        return [outcome.name for outcome in outcomes if outcome.result != PASSED]

    def summary(self) -> str:
        """How each job ended, what failed, and as many of the benchmarks' rows as fit."""
        lines = ["| Job | Result | Seconds | Tests |", "|---|---|---|---|"]
        lines += map(self._row, self.outcomes)
        failed = [outcome.name for outcome in self.outcomes if outcome.result != PASSED]
        failures = {name: found for name in failed if (found := self._failures(name))}
        for name, found in failures.items():
            lines += ["", f"In {name}.log:", *_shortened(found, FAILURE_BYTES // len(failures))]

        paths = [self.folder / outcome.name / "rows.txt" for outcome in self.outcomes]
        rows = [x for path in paths if path.exists() for x in path.read_text("utf-8").splitlines()]
        if rows:
            lines += ["", "Our queued times, and the others' as multiples († could not be queued):"]
            room = SUMMARY_BYTES - len("\n".join(lines).encode())
            lines += _shortened([f"- {row}" for row in rows], room)
        return "\n".join(lines)

    def _log(self, name: str) -> str:
        return log_of(name, self.folder).read_text("utf-8", errors="replace")

    def _row(self, outcome: Outcome) -> str:
        counts = Counter(TEST_RESULT.findall(self._log(outcome.name)))  # a killed run has no totals
        tests = ", ".join(f"{count} {result.lower()}" for result, count in counts.items())
        return f"| {outcome.name} | {outcome.result} | {outcome.seconds:.0f} | {tests} |"

    def _failures(self, name: str) -> list[str]:
        log = self._log(name)
        tests = dict(FAILED_TEST.findall(log))  # each is listed again at the end
        found = [test + reason for test, reason in tests.items()] or OTHER_FAILURE.findall(log)
        return [f"- {line}" for line in dict.fromkeys(SANITIZER_FINDING.findall(log) + found)]

    def _write_archive(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(path, "w:gz") as archive:
            archive.add(self.folder, self.folder.name)
