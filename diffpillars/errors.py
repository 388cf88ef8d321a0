"""The exceptions that commands print without a traceback, and checks that raise them."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager


class InputError(ValueError):
    """A file, option or argument is not usable. Commands print it without a traceback."""


class UnexplainedImage(InputError):
    """The scene that a model found does not look like the picture, so it is not to be trusted."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason} To take the result anyway, pass --force, or force=True in Python."


class CheckFailed(RuntimeError):
    """A kernel raised, or disagrees with its reference."""


class TrainingStopped(KeyboardInterrupt):
    """Ctrl-C or a `signal` such as SIGTERM stopped a run, after its last step was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


@contextmanager
def error_context(subject: object) -> Iterator[None]:
    """Puts the `subject`, such as a file's path, before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error


def require_type(name: str, value: object, kind: type) -> None:
    """Requires the argument of this `name` to be an instance of `kind`."""
    if not isinstance(value, kind):
        raise InputError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def require_among(name: str, values: Sequence[str], known: Collection[str]) -> None:
    """Requires one or more values, all of which are `known`."""
    if not values or not set(values) <= set(known):
        raise InputError(
            f"{name} takes some of {', '.join(known)}, got {', '.join(values) or 'none'}"
        )


def require_range(config: object, low: float, high: float, *names: str) -> None:
    """Requires these fields of `config` to be finite and within [low, high]."""
    for name in names:
        value = getattr(config, name)
        if not (low <= value <= high and math.isfinite(value)):
            wanted = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
            raise InputError(f"{name} must be {wanted}, got {value}")
