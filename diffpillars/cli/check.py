import platform
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from json import dumps

import torch

import dp_kernels
from diffpillars.cli.options import Json, command
from diffpillars.cli.printing import table_head, table_line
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
    if not json:
        for name, value in facts.items():
            print(f"- {name}: {value}")
        print(f"\n{table_head(HEADER, WIDTHS)}")
    rows = []
    for each in devices:
        for row in dp_kernels.check_ops(each, ops or None):
            rows.append(row)
            if not json:  # each row as it comes, in case the next crashes the process
                _print_row(row)

    if json:
        print(dumps({"machine": facts, "checks": [_as_json(row) for row in rows]}, indent=2))
    elif details := dict.fromkeys(f"- {row.device}, {row.detail}" for row in rows if row.detail):
        print("", *details, sep="\n")
    if failed := [row for row in rows if row.status == "FAILED"]:
        names = ", ".join(dict.fromkeys(f"{row.op} on {row.device}" for row in failed))
        raise CheckFailed(f"{len(failed)} of {len(rows)} checks failed: {names}")
    if not json:
        passed = [row.status for row in rows].count("ok")
        print(f"\n{passed} checks passed, and {len(rows) - passed} cannot run here.")


def _print_row(row: dp_kernels.OpCheck) -> None:
    error = "" if row.error is None else f"{row.error:.1e}"
    figures = error, f"{row.tolerance:.0e}", f"{row.seconds:.1f}"
    print(table_line([row.op, row.device, row.dtype, row.status, *figures], WIDTHS), flush=True)


def _as_json(row: dp_kernels.OpCheck) -> dict[str, object]:
    """A check's fields. An infinite error becomes None, since JSON has no infinity."""
    fields = row._asdict()
    if row.error == float("inf"):
        fields["error"] = None
    return fields


def _facts(devices: list[torch.device]) -> Iterator[tuple[str, str]]:
    """The names and values of what a bug report needs to say about the machine."""
    for package in ("diffpillars", "torch", "triton"):
        try:
            yield package, version(package)
        except PackageNotFoundError:
            yield package, "not installed"
    yield "torch's CUDA", torch.version.cuda or "none"
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    for device in devices:
        if device.type == "cpu":
            capability = torch.backends.cpu.get_cpu_capability()
            yield "cpu", f"{capability}, {torch.get_num_threads()} threads"
        else:
            gpu = torch.cuda.get_device_properties(device)
            memory = gpu.total_memory // 2**30
            yield str(device), f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory} GiB"
            yield f"{device}'s tuned choices", dumps(dp_kernels.tuned_choices(device))


main = command("check", check)
