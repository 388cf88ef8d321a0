"""Text files of rows, as KITTI, ApolloCar3D and Pascal3D+ have them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from diffpillars.files import read_text, reading


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that has any. Call it within `reading`.

    Spaces, tabs, semicolons and a name's colon separate fields. Commas do so only in a line that
    has no other separator between its numbers, since they could otherwise be decimal commas.
    """
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        line = line.replace('"', "")  # a spreadsheet may quote every field
        has_others = re.search(r"\d[\s;]+[-+]?\d", line)
        if fields := re.findall(r"[^\s;:]+" if has_others else r"[^\s;:,]+", line):
            yield number, fields


def finite_number(name: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        hint = ": write a decimal point, not a comma" if "," in text else ""
        raise ValueError(f"{name} must be a finite number such as 1.5, found {text[:40]!r}{hint}")
    return value


def read_split(path: Path, flagged: bool = False) -> list[str]:
    """The frame ids in a list such as ImageSets/val.txt.

    If it is `flagged`, as PASCAL VOC's lists are, a number may follow an id. The frame then counts
    only if that is positive.
    """
    lines: dict[str, int] = {}
    with reading(path, "split"):
        for number, (name, *rest) in read_rows(path):
            if flagged and rest and finite_number(f"line {number}: the flag", rest.pop()) <= 0:
                continue
            if rest:
                raise ValueError(f"line {number}: expected one frame id, found {1 + len(rest)}")
            frame = re.sub(r"(?i)\.(txt|png|jpe?g|bin)$", "", name)  # some lists name the files
            if lines.setdefault(frame, number) != number:
                raise ValueError(f"line {number}: frame {frame} is already on line {lines[frame]}")
        if not lines:
            raise ValueError("it lists no frames")
    return list(lines)
