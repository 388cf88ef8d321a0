import platform
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from json import dumps

import torch

import dp_kernels
from diffpillars.cli.options import Json, command
from diffpillars.errors import CheckFailed, require_among
from diffpillars.runtime.devices import require_device

HEADER = "Op", "Device", "Dtype", "Result", "Error", "Limit", "Seconds"
WIDTHS = 18, 7, 8, 11, 7, 7, 7


def check(device: tuple[str, ...] = (), ops: tuple[str, ...] = (), json: Json = False) -> None:
    """Runs every op against its reference, and prints a table to paste into a bug report.

    The error is the largest in any result or gradient, as a share of that tensor's largest value.

    Args:
        device: cpu, cuda or cuda:N. By default, the CPU and every GPU.
        ops: Only these ops. By default, all.
    """
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    devices = [require_device(name) for name in device or ("cpu", *gpus)]
    require_among("--ops", ops or [*dp_kernels.backends()], dp_kernels.backends())
    facts = dict(_facts(devices))
    rows = []
    if not json:
        print(*(f"- {name}: {value}" for name, value in facts.items()), "", sep="\n")
        print(_line(*HEADER), _line(*("-" * width for width in WIDTHS)), sep="\n")
    for each in devices:
        for row in dp_kernels.check_ops(each, ops or None):
            rows.append(row)
            if not json:  # each row as it comes, in case the next crashes the process
                error = "" if row.error is None else f"{row.error:.1e}"
                figures = error, f"{row.tolerance:.0e}", f"{row.seconds:.1f}"
                print(_line(*row[:4], *figures), flush=True)

    if json:
        print(dumps({"machine": facts, "checks": [_plain(row) for row in rows]}, indent=2))
    elif details := {f"- {row.device}, {row.detail}": None for row in rows if row.detail}:
        print("", *details, sep="\n")
    if failed := [row for row in rows if row.status == "FAILED"]:
        names = ", ".join(dict.fromkeys(f"{row.op} on {row.device}" for row in failed))
        raise CheckFailed(f"{len(failed)} of {len(rows)} checks failed: {names}")
    if not json:
        passed = sum(row.status == "ok" for row in rows)
        print(f"\n{passed} checks passed, and {len(rows) - passed} cannot run here.")


def _line(*cells: str) -> str:
    return "| " + " | ".join(map(str.ljust, cells, WIDTHS)) + " |"


def _plain(row: dp_kernels.OpCheck) -> dict[str, object]:
    """JSON has no infinity, which is the error of a result that is not finite."""
    return row._asdict() | ({"error": None} if row.error == float("inf") else {})


def _facts(devices: list[torch.device]) -> Iterator[tuple[str, str]]:
    for package in ("diffpillars", "torch", "triton"):
        try:
            yield package, version(package)
        except PackageNotFoundError:
            yield package, "not installed"
    yield "torch's CUDA", torch.version.cuda or "none"
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    for device in devices:
        if device.type == "cpu":
            yield (
                "cpu",
                f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
            )
        else:
            gpu = torch.cuda.get_device_properties(device)
            yield (
                str(device),
                f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB",
            )
            yield f"{device}'s tuned choices", dumps(dp_kernels.tuned_choices(device))


main = command("check", check)
