from functools import wraps
from typing import Any

from diffpillars import generate_clevr
from diffpillars.cli.options import command


@wraps(generate_clevr)
def generate(*args: Any, **options: Any) -> None:
    print(f"Wrote the scenes to {generate_clevr(*args, **options)}")


main = command("generate", generate)
