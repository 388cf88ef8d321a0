import math
from json import dumps

import dp_kernels
from diffpillars.cli.options import Json, command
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
        print(_line(*HEADER), _line(*("-" * width for width in WIDTHS)), sep="\n", flush=True)
    try:
        outcomes = dp_kernels.tune(gpu, ops or None, seconds, None if json else _print_row)
    except RuntimeError as error:
        raise CheckFailed(str(error).removeprefix("tune: ")) from error
    if json:
        rows = [x._asdict() | {"trials": [each._asdict() for each in x.trials]} for x in outcomes]
        print(dumps(rows, indent=2))
    _conclude(outcomes)


def _line(*cells: str) -> str:
    return "| " + " | ".join(map(str.ljust, cells, WIDTHS)) + " |"


def _print_row(outcome: dp_kernels.Tuned) -> None:
    if not outcome.trials:
        return
    chosen = next((x for x in outcome.trials if x.choice == outcome.chosen), outcome.trials[0])
    times = [f"{x.microseconds:.0f}" if x.microseconds else "" for x in (outcome.trials[0], chosen)]
    print(_line(outcome.entry, str(outcome.chosen or "none passed"), *times), flush=True)


def _conclude(outcomes: list[dp_kernels.Tuned]) -> None:
    for outcome in outcomes:
        for trial in outcome.trials:
            if trial.detail:
                log(f"{outcome.entry}, {trial.choice} was left out: {trial.detail}")
    tuned = [x for x in outcomes if x.chosen]
    changed = [x for x in tuned if x.chosen != x.trials[0].choice]
    log(
        f"{len(tuned)} of {len(outcomes)} entries are tuned, and {len(changed)} left their default."
    )
    if not all(x.trials for x in outcomes):
        log("The time ran out. Run this again to tune the others.")
    failed = [
        x.entry
        for x in outcomes
        if any(t.is_wrong for t in x.trials) or (x.trials and not x.chosen)
    ]
    if failed:
        raise CheckFailed(f"some candidates failed their check, for: {', '.join(failed)}")


main = command("tune", tune)
