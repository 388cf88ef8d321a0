"""One race: its contenders are compared, and then take turns at being timed."""

import time
from collections import defaultdict
from contextlib import contextmanager
from statistics import median

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.absent import Absent, raised
from benchmarks.measure import (
    as_call,
    disagreement,
    host_milliseconds,
    kernel_microseconds,
    launches,
    peak_megabytes,
    wall_milliseconds,
)
from dp_kernels.tuning.device_time import time_on_gpu

OURS = "ours"


class Race:
    """On the CPU. A contender other than ours that raises drops out, and the rest go on."""

    warmup = 1
    rounds = 5

    def __init__(self):
        self.calls = {}
        self.remarks = {}  # why a contender is absent, or why its time does not count
        self.faults = {}  # what is to fail the benchmark, once its row has been saved
        self.times = defaultdict(list)

    @classmethod
    def described_rounds(cls):
        return cls.rounds

    def enter(self, name, function, inputs=(), backward=False):
        if isinstance(function, Absent):
            self._drop(name, function)
            return
        with self._attempt(name):
            self.calls[name] = as_call(function, inputs, backward)

    def compare(self, rivals, tolerance, decode):
        """A rival that disagrees is still timed, since the fault may be ours."""

        def results(name):
            """The output and, with a backward, the gradients."""
            given = self.calls[name]()
            return tree_leaves(decode[name](given) if name in decode else given)

        ours = results(OURS)
        for name in [name for name in rivals if name in self.calls]:
            with self._attempt(name):
                if difference := disagreement(ours, results(name), tolerance):
                    self.remarks[name] = f"DISAGREES: {difference}"
                    self.faults[name] = difference

    def call_once(self, names):
        self._each(lambda name: self.calls[name]() is None, names)

    def fill_caches(self):
        """Compiles each contender in as little memory as it can, since others share the GPU."""
        for name in list(self.calls):
            self.call_once([name])
            torch.cuda.empty_cache()

    def kernel_times(self):
        return self._each(lambda name: kernel_microseconds(self.calls[name]), self.calls)

    def run(self, benchmark):
        """Returns the figures of each contender that lasted."""
        rounds = self._warm_up()
        self.times.clear()
        benchmark.pedantic(lambda: self._time(OURS), setup=self._rest_of_round, rounds=rounds)
        return self._each(self._figures, self.calls)

    def _warm_up(self):
        """Returns the number of rounds to time."""
        for _ in range(self.warmup):
            self._each(self._time, self.calls)
        return self.rounds

    def _rest_of_round(self):
        self._each(self._time, [name for name in self.calls if name != OURS])

    def _time(self, name):
        self.times[name].append(wall_milliseconds(self.calls[name]))

    def _figures(self, name):
        return {"ms": median(self.times[name]), "mb": peak_megabytes(self.calls[name])}

    def _each(self, function, names):
        """The function's result for each of these contenders that is still in the race."""
        results = {}
        for name in [name for name in names if name in self.calls]:
            with self._attempt(name):
                results[name] = function(name)
        return results

    @contextmanager
    def _attempt(self, name):
        try:
            yield
        except Exception as error:
            if name == OURS:
                raise
            self._drop(name, raised(error))

    def _drop(self, name, absent):
        self.calls.pop(name, None)
        self.remarks[name] = absent.remark
        if absent.fault:
            self.faults[name] = absent.fault


class HostRace(Race):
    """On the null GPU. The time to wake autograd's thread varies widely, so it has more rounds."""

    warmup = 5
    rounds = 100

    def _time(self, name):
        self.times[name].append(host_milliseconds(self.calls[name]))

    def _figures(self, name):
        return {"ms": median(self.times[name]), "launches": launches(self.calls[name])}


class GpuRace(Race):
    """In each round the contenders take a turn with their launches queued, and one from idle."""

    warmup = 3
    rounds = 30
    fewest_rounds = 5
    seconds = 2  # a race that would take longer has fewer rounds
    spare_ms = 0.3  # of each head start, for recording the events and for a host that stalls

    def __init__(self):
        super().__init__()
        self.queued = defaultdict(list)
        self.host_ms = {}  # in each contender's last turn

    @classmethod
    def described_rounds(cls):
        return f"{cls.fewest_rounds} to {cls.rounds}"

    def _warm_up(self):
        super()._warm_up()
        start = time.perf_counter()
        self._rest_of_round()
        affordable = int(self.seconds / (time.perf_counter() - start))
        self.queued.clear()
        return min(max(affordable, self.fewest_rounds), self.rounds)

    def _rest_of_round(self):
        self._each(self._time_queued, self.calls)
        super()._rest_of_round()

    def _time(self, name):
        timing = time_on_gpu(self.calls[name])
        self.times[name].append(timing.device_ms)
        self.host_ms[name] = timing.host_ms

    def _time_queued(self, name):
        head_start = 1.5 * self.host_ms[name] + self.spare_ms
        self.queued[name].append(time_on_gpu(self.calls[name], head_start))

    def _figures(self, name):
        """Only the turns that really were queued count, if there were any."""
        turns = [turn for turn in self.queued[name] if turn.was_queued]
        return super()._figures(name) | {
            "queued_ms": median(turn.device_ms for turn in turns or self.queued[name]),
            "waits": not turns,
        }


RACES = {"cpu": Race, "host": HostRace, "gpu": GpuRace}
