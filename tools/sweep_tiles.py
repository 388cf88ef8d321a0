"""Writes this GPU's tile table, dp_kernels/triton/tables/sm_<architecture>.json.

For each entry it compiles the candidates, drops those that spill registers, need too much shared
memory or give another result, and keeps the fastest. The table is saved after each entry. On the
null GPU nothing can be timed, so only an entry that does not fit changes, to the nearest that does.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor

from dp_kernels.layouts import clear_layout_caches
from dp_kernels.triton import tile_tables
from dp_kernels.triton.launch import Launch
from tools.compiler_report import resources_of
from tools.device_time import queued_milliseconds
from tools.tile_workloads import candidates, workloads

IS_TIMED = "NULL_GPU" not in os.environ
REPLACED = "scatter_bwd", "to_bev_bwd_weight"  # by window_bwd, if its entry is not empty
GAIN = 1.02  # a candidate must be this much faster to replace an entry, or noise would choose


def _architecture() -> int:
    return tile_tables.architecture_of(torch.device("cuda"))


@contextmanager
def _using(entry: str, sizes: list[int]) -> Iterator[None]:
    clear_layout_caches()
    changes: dict[str, list[int]] = {entry: sizes}
    changes |= {"window_bwd 16-bit": []} if entry.startswith(REPLACED) else {}
    with mock.patch.dict(tile_tables.table(_architecture()), changes):
        yield


def fits(entry: str, sizes: list[int]) -> bool:
    """Compiles the entry's kernels with these sizes, which leaves them in Triton's cache."""
    launches: list[Launch] = []

    def launch(self: Launch, *args: Any, plain: Callable[..., None] = Launch.__call__) -> None:
        plain(self, *args)
        launches.append(self)

    try:
        with _using(entry, sizes), mock.patch.object(Launch, "__call__", launch):
            for call in workloads(entry):
                call()
    except (triton.OutOfResources, triton.CompilationError):
        return False
    kernel = entry.split()[0].replace("one_pass", "kv")
    own = {id(x.compiled): x.compiled for x in launches if x.compiled.name.startswith(kernel)}
    return all(resources_of(variant).fits(_architecture()) for variant in own.values())


def _agree(got: Sequence[Tensor], want: Sequence[Tensor]) -> bool:
    share = 1e-4 if want[0].dtype == torch.float32 else 2e-2
    pairs = zip(got, want, strict=True)
    return all((a.float() - b.float()).norm() <= share * b.float().norm() for a, b in pairs)


def fastest(entry: str, present: list[int], fitting: list[list[int]]) -> list[int]:
    calls = workloads(entry)
    torch.autograd.set_multithreading_enabled(False)  # which would take the host longer
    with _using(entry, present if present in fitting else fitting[0]):
        wanted = [call() for call in calls]

    def milliseconds(sizes: list[int]) -> float:
        with _using(entry, sizes):
            if not all(_agree(call(), want) for call, want in zip(calls, wanted, strict=True)):
                print(f"{entry}: {sizes} gives another result, which is a fault", flush=True)
                return math.inf
            times = [median(queued_milliseconds(call, 1.5) for _ in range(5)) for call in calls]
        print(f"  {sizes}: {', '.join(f'{1e3 * x:.0f}' for x in times)} µs", flush=True)
        return geometric_mean(times) / (GAIN if sizes == present else 1)

    return min(fitting, key=milliseconds)


def _distance(present: list[int], sizes: list[int]) -> float:
    return sum(abs(math.log2((a + 1) / (b + 1))) for a, b in zip(present, sizes, strict=False))


def save(path: Path, tiles: dict[str, list[int]], timed: dict[str, str]) -> None:
    """`timed` names the GPU that chose an entry. The others only fit, by the compiler's report."""

    def lines(table: dict[str, Any]) -> str:
        return ",\n".join(f"    {json.dumps(name)}: {json.dumps(table[name])}" for name in table)

    parts = {"timed on": lines(timed), "tiles": lines(tiles)}
    body = ",\n".join(
        f'  "{name}": {{\n{rows}\n  }}' if rows else f'  "{name}": {{}}'
        for name, rows in parts.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{{\n{body}\n}}\n")


def sweep(entries: Sequence[str], folder: Path, seconds: float) -> bool:
    """Returns whether each entry that it reached has sizes that fit."""
    deadline, path = time.monotonic() + seconds, folder / f"sm_{_architecture()}.json"
    tiles, all_fit = tile_tables.table(_architecture()), True
    timed = json.loads(path.read_text())["timed on"] if path.exists() else {}
    compilers = min(len(os.sched_getaffinity(0)), 12)  # each holds a CUDA context and the inputs
    with ProcessPoolExecutor(compilers, get_context("spawn")) as pool:
        for entry in sorted(entries, key=lambda name: (name in timed, "32-bit" in name)):
            if time.monotonic() > deadline:
                print(f"Out of time before {entry}. Another sweep goes on from there.")
                break
            present = tiles[entry]
            others = [sizes for sizes in candidates(entry) if sizes != present]
            tried = [present, *sorted(others, key=partial(_distance, present))]
            if IS_TIMED:
                flags = pool.map(partial(fits, entry), tried)
                fitting = [sizes for sizes, flag in zip(tried, flags, strict=True) if flag]
            else:
                fitting = [*islice(filter(partial(fits, entry), tried), 1)]
            if not fitting:
                print(f"{entry}: no candidate fits", flush=True)
                all_fit = False
                continue
            tiles[entry] = fastest(entry, present, fitting) if IS_TIMED else fitting[0]
            timed |= {entry: torch.cuda.get_device_name()} if IS_TIMED else {}
            print(
                f"{entry}: {tiles[entry]}, in place of {present}"
                if tiles[entry] != present
                else f"{entry}: {present} stays",
                flush=True,
            )
            save(path, tiles, timed)
    return all_fit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.sweep_tiles", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the entries whose names hold one of these")
    parser.add_argument("--out", type=Path, default=tile_tables.FOLDER, help="the table's folder")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no entry later")
    options = parser.parse_args()
    names = tile_tables.table(_architecture())
    chosen = [name for name in names if any(word in name for word in options.words or [""])]
    if not chosen:
        parser.error(f"no entry has such a name; they are: {', '.join(names)}")
    raise SystemExit(not sweep(chosen, options.out, options.seconds))
