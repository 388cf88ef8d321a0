"""A signal stops a command wherever it lands."""

import signal
import time

import pytest

from diffpillars.runtime.signals import orderly_termination


def test_a_signal_that_lands_in_a_finaliser_still_stops_and_spares_the_cleanup(monkeypatch):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    dropped = []  # an error reporter may keep what Python drops, as pytest does
    monkeypatch.setattr("sys.unraisablehook", lambda report: dropped.append(report.exc_value))
    monkeypatch.setattr("diffpillars.runtime.signals.REPEAT_SECONDS", 0.01)
    with pytest.raises(SystemExit, match="143"), orderly_termination():
        try:
            Garbage()
            time.sleep(30)
        finally:
            signal.raise_signal(signal.SIGTERM)
            try:
                raise OSError("a step of the cleanup failed")
            except OSError:
                time.sleep(0.05)
            is_clean = True
    assert len(dropped) == 1 and is_clean and signal.getitimer(signal.ITIMER_REAL) == (0, 0)
