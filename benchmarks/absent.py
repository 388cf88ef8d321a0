"""What takes the place of a rival that cannot race."""

import traceback
from dataclasses import dataclass
from functools import cache, wraps


@dataclass(frozen=True)
class Absent:
    """It is false, so that `library and library.function` gives either a rival or this."""

    remark: str  # for the row, after the rival's name
    fault: str = ""  # a traceback, which fails the benchmark

    def __bool__(self):
        return False


UNABLE = Absent("cannot take these inputs")


def not_installed(remedy):
    return Absent(f"is not installed: {remedy}")


def raised(error):
    return Absent(f"FAILED with {type(error).__name__}", "".join(traceback.format_exception(error)))


def rival_loader(load):
    """Loads a library once. If that raises, its races still time their other contenders."""

    @cache
    @wraps(load)
    def loaded():
        try:
            return load()
        except Exception as error:
            return raised(error)

    return loaded
