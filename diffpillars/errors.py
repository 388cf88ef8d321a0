"""The exceptions that commands print without a traceback, and checks that raise them.

A message spells options as the commands do, and `for_caller` fits it to whoever reads it. So write
it as "cause: advice, or other advice", or give the advice a sentence of its own.
"""

import math
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral

OPTION = re.compile(r"(?<![^\s(`])--([a-z](?:[\w.-]*\w)?)")
SWITCHES = {
    *("resume", "overwrite", "force", "bca", "compile", "full", "fresh", "video"),
    *("all_objects", "val_all_objects", "model.all_objects"),
}


@dataclass
class _Caller:
    """Who reads the messages. Every thread shares this."""

    is_command: bool = False
    options: set[str] | None = None  # the command's, by their Python names, once they are known


_CALLER = _Caller()


@contextmanager
def running_command() -> Iterator[None]:
    """Within it, messages are for the user of a command, and not for a Python program."""
    _CALLER.is_command = True
    try:
        yield
    finally:
        _CALLER.is_command = False
        _CALLER.options = None


def declare_options(names: Collection[str]) -> None:
    """Tells the options of the running command, such as "out" and "training.batch_size"."""
    _CALLER.options = set(names)


def for_caller(message: str) -> str:
    """The message with Python's names for options, or without advice that the command lacks."""
    if "--" not in message:
        return message
    if not _CALLER.is_command:
        return re.sub(OPTION.pattern + r"(?: (True|False|None)\b)?", _python_argument, message)
    return "\n".join(map(_without_foreign_advice, message.split("\n")))


def with_value(option: str, value: str | Sequence[str]) -> str:
    """An option with its value or its values, as the caller would type them."""
    if _CALLER.is_command:
        return f"{option} {shlex.join([value] if isinstance(value, str) else value)}"
    return f"`{_python_name(option)}={value if isinstance(value, str) else list(value)!r}`"


def _python_name(option: str) -> str:
    """The name of an argument, or of a field for `Recipe.override`, without any "no-"."""
    return re.sub(r"(^|\.)no-", r"\1", option.removeprefix("--")).replace("-", "_")


def _python_argument(match: re.Match[str]) -> str:
    option, value = match.groups()
    name = _python_name(option)
    if name != option.replace("-", "_"):
        value = "False"
    elif name in SWITCHES:
        value = "True"
    name = "model" if name == "weights" else name.removeprefix("training.")
    return f"`{name}={value}`" if value else f"`{name}`"


def _is_foreign(text: str) -> bool:
    """Whether the text names an option that the running command lacks."""
    known = _CALLER.options
    return known is not None and any(_python_name(x) not in known for x in OPTION.findall(text))


def _without_foreign_advice(line: str) -> str:
    kept = []
    for index, sentence in enumerate(re.split(r"(?<=\.) (?=[A-Z`-])", line)):
        clauses = re.split(r"(?<=[:;] )", sentence)
        start = 1 if index == 0 else 0  # the cause itself must stay
        first = next((i for i in range(start, len(clauses)) if _is_foreign(clauses[i])), None)
        if first is None:
            kept.append(sentence)
            continue
        choices = "".join(clauses[first:]).removesuffix(".").split(", or ")
        advice = ", or ".join(choice for choice in choices if not _is_foreign(choice))
        if text := ("".join(clauses[:first]) + advice).rstrip(":; "):
            text = text if first else text[0].upper() + text[1:]
            kept.append(f"{text}." if sentence.endswith(".") else text)
    return " ".join(kept)


class InputError(ValueError):
    """A file, option or argument is not usable. Commands print it without a traceback."""

    @property
    def message(self) -> str:
        """The text as it was written, before `for_caller`."""
        return super().__str__()

    def __str__(self) -> str:
        return for_caller(self.message)


class UnexplainedImage(InputError):
    """The scene that a model found does not look like the picture, so it is not to be trusted."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    @property
    def message(self) -> str:
        return f"{self.reason} To take the result anyway, pass --force."


class CheckFailed(RuntimeError):
    """A kernel raised, or disagrees with its reference."""


class TrainingStopped(KeyboardInterrupt):
    """Ctrl-C or a `signal` such as SIGTERM stopped a run, after its last step was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(for_caller(message))
        self.signal = signal


@contextmanager
def error_context(subject: object) -> Iterator[None]:
    """Puts the `subject`, such as a file's path, before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error.message}") from error


@contextmanager
def prefixed_options(prefix: str, *names: str) -> Iterator[None]:
    """Has any `InputError` speak of, for example, --test-data where it would say --data."""
    try:
        yield
    except InputError as error:
        message = OPTION.sub(
            lambda x: f"--{prefix}-{x[1]}" if x[1] in names else x[0], error.message
        )
        raise InputError(message) from error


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


def require_count(name: str, value: object) -> None:
    """Requires the argument of this `name` to be a whole number, and at least 1."""
    if not (isinstance(value, Integral) and int(value) >= 1):
        raise InputError(f"{name} must be a whole number from 1 up, got {value!r}")


def require_range(config: object, low: float, high: float, *names: str) -> None:
    """Requires these fields of `config` to be finite and within [low, high]."""
    for name in names:
        value = getattr(config, name)
        if not (low <= value <= high and math.isfinite(value)):
            wanted = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
            raise InputError(f"{name} must be {wanted}, got {value}")
