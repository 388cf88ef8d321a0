from functools import wraps
from typing import Any

from diffpillars import generate_streets
from diffpillars.cli.options import command


@wraps(generate_streets)
def streets(*args: Any, **options: Any) -> None:
    print(f"Wrote the scenes to {generate_streets(*args, **options)}")


main = command("streets", streets)
