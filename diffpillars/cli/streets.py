from pathlib import Path

from diffpillars.cli.claims import claim
from diffpillars.cli.options import Overwrite, Seed, check_split, command
from diffpillars.data.apollo import street_paths, write_streets
from diffpillars.data.meshes import TEMPLATES_FOLDER, read_templates
from diffpillars.data.streets import SIZE, Streets
from diffpillars.errors import InputError


def streets(
    out: Path,
    count: int = 100,
    split: str = "train",
    width: int = SIZE[0],
    height: int = SIZE[1],
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Draws procedural cars on random streets, into ApolloCar3D's layout with GSNet's labels.

    Args:
        out: The data set's folder.
        count: How many scenes.
        split: The split's name. Splits of one seed hold different scenes.
        width: In pixels.
        height: In pixels.
    """
    check_split(split)
    scenes, folder = Streets(count, split, seed, (width, height)), out / TEMPLATES_FOLDER
    claim(out, street_paths(out, split), overwrite)
    if folder.exists() and not read_templates(folder).matches(scenes.templates):
        raise InputError(f"{folder} holds other cars than the streets': choose another --out")
    write_streets(scenes, out)
    print(f"Wrote {count} scenes to {out}")


main = command("streets", streets)
