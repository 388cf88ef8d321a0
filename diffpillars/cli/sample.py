from pathlib import Path
from typing import Annotated, Literal

import tyro

import diffpillars
from diffpillars.cli.options import Device, Overwrite, command


def sample(
    *,
    out: Path = Path("out/samples"),
    seed: int = 0,
    scenes: int = 1,
    keep: Path | None = None,
    objects: Annotated[tuple[int, ...], tyro.conf.arg(metavar="OBJECT ...")] = (),
    count: int | None = None,
    steps: int | None = None,
    sampler: Literal["ddim", "ancestral"] | None = None,
    prior: Path | None = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Draws new scenes from the scene prior, and writes OUT/sample_<seed>.png and .json for each.

    Args:
        out: The folder for the pictures and the scene files.
        seed: The first scene's seed. Each further scene takes the next.
        scenes: How many scenes to draw.
        keep: A scene file whose objects, camera, background and lamps stay. The rest is filled in.
        objects: Keep only these of its objects, numbered from 0.
        count: The number of objects in each scene, with the kept ones. By default it is drawn too.
        steps: The prior's sampling steps, from 1 to 1000. By default, as its config says.
        sampler: The prior's sampler. By default, as its config says.
        prior: A prior's weights file, in place of the bundled one.
    """
    files = diffpillars.sample_files(
        diffpillars.load_model(device=device),
        out=out,
        seed=seed,
        scenes=scenes,
        keep=keep,
        objects=objects,
        prior=prior,
        overwrite=overwrite,
        count=count,
        steps=steps,
        sampler=sampler,
    )
    print(f"Wrote {len(files)} picture(s), each with its scene file, to {out}")


main = command("sample", sample)
