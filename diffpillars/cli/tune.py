import math
from json import dumps

import dp_kernels
from diffpillars.cli.options import Json, command
from diffpillars.cli.printing import table_head, table_line
from diffpillars.errors import CheckFailed, InputError, require_among
from diffpillars.runtime.console import log
from diffpillars.runtime.devices import choose_device

HEADER = "Entry", "Chosen", "Default µs", "Chosen µs"
WIDTHS = 42, 24, 10, 10


def tune(
    device: str = "cuda", ops: tuple[str, ...] = (), seconds: float = 180, json: Json = False
) -> None:
    """Checks and times each op's candidate kernels on a GPU, and keeps the fastest for later runs.

    Nothing else should use the GPU meanwhile.

    Args:
        device: cuda or cuda:N.
        ops: Only these ops. By default, all that have candidates.
        seconds: The time to take. Another run starts with what this one did not reach.
    """
    require_among("--ops", ops or [*dp_kernels.backends()], dp_kernels.backends())
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds must be positive and finite, got {seconds}")
    gpu = choose_device(device)
    if gpu.type != "cuda":
        raise InputError("only a GPU's kernels are tuned, so --device must be cuda or cuda:N")
    log(f"Compiling and timing the candidates, for up to {seconds:g} seconds.")
    if not json:
        print(table_head(HEADER, WIDTHS), flush=True)
    try:
        outcomes = dp_kernels.tune(gpu, ops or None, seconds, None if json else _print_row)
    except RuntimeError as error:
        raise CheckFailed(str(error).removeprefix("tune: ")) from error
    if json:
        print(dumps([_as_json(outcome) for outcome in outcomes], indent=2))
    _conclude(outcomes)


def _as_json(outcome: dp_kernels.Tuned) -> dict[str, object]:
    return outcome._asdict() | {"trials": [trial._asdict() for trial in outcome.trials]}


def _print_row(outcome: dp_kernels.Tuned) -> None:
    if not outcome.trials:
        return
    default = outcome.trials[0]
    chosen = next((trial for trial in outcome.trials if trial.choice == outcome.chosen), default)
    cells = [outcome.entry, str(outcome.chosen or "none passed")]
    for trial in (default, chosen):
        cells.append(f"{trial.microseconds:.0f}" if trial.microseconds else "")
    print(table_line(cells, WIDTHS), flush=True)


def _has_failed(outcome: dp_kernels.Tuned) -> bool:
    """Whether a candidate gave wrong results, or none of those that were tried could be chosen."""
    if any(trial.is_wrong for trial in outcome.trials):
        return True
    return bool(outcome.trials) and not outcome.chosen


def _conclude(outcomes: list[dp_kernels.Tuned]) -> None:
    """Logs a summary, and raises `CheckFailed` if any entry has failed."""
    for outcome in outcomes:
        for trial in outcome.trials:
            if trial.detail:
                log(f"{outcome.entry}, {trial.choice} was left out: {trial.detail}")
    tuned = [outcome for outcome in outcomes if outcome.chosen]
    changed = [outcome for outcome in tuned if outcome.chosen != outcome.trials[0].choice]
    log(
        f"{len(tuned)} of {len(outcomes)} entries are tuned, and {len(changed)} left their default."
    )
    if not all(outcome.trials for outcome in outcomes):
        log("The time ran out. Run this again to tune the others.")
    failed = [outcome.entry for outcome in outcomes if _has_failed(outcome)]
    if failed:
        raise CheckFailed(f"some candidates failed their check, for: {', '.join(failed)}")


main = command("tune", tune)
