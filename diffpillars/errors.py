"""The exceptions that commands print without a traceback, and checks that raise them."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager


class InputError(ValueError):
    """A file, option or argument is not usable. Commands print it without a traceback."""


class CheckFailed(RuntimeError):
    """A kernel raised, or disagrees with its reference."""


@contextmanager
def concerning(subject: object) -> Iterator[None]:
    """Names the file, among many, that an `InputError` is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error


def require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def require_among(name: str, values: Sequence[str], known: Collection[str]) -> None:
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
