from pathlib import Path
from typing import Annotated, Literal

import tyro
from tyro.conf import UseAppendAction as Repeated

import diffpillars
from diffpillars.cli.options import ModelOptions, Overwrite, command

Angles = Annotated[Repeated[tuple[float, ...]], tyro.conf.arg(metavar="DEGREES")]
Moves = Repeated[tuple[tuple[int | Literal["all"], float, float], ...]]
Rotations = Repeated[tuple[tuple[int, float], ...]]
Additions = Repeated[tuple[tuple[Path, int], ...]]


def render(
    scenes: tyro.conf.Positional[tuple[Path, ...]],
    *,
    out: Path,
    options: ModelOptions,
    move: Annotated[Moves, tyro.conf.arg(metavar="OBJECT DX DY")] = (),
    rotate: Annotated[Rotations, tyro.conf.arg(metavar="OBJECT DEGREES")] = (),
    scatter: float = 0.0,
    remove: Annotated[Repeated[tuple[int, ...]], tyro.conf.arg(metavar="OBJECT")] = (),
    add: Annotated[Additions, tyro.conf.arg(metavar="SCENE OBJECT")] = (),
    count: int | None = None,
    pool: Annotated[Repeated[tuple[Path, ...]], tyro.conf.arg(metavar="SCENE")] = (),
    orbit: Angles = (),
    elevation: Angles = (),
    frames: int = 1,
    format: Literal["gif", "webp", "png"] | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Writes a picture, OUT/<scene stem>.png, or an animation, from each scene file alone.

    Objects are numbered from 0, as the scene file lists them. Edits apply in the order below.

    Args:
        scenes: Scene files, as `diffpillars detect` writes them.
        out: The folder for the pictures.
        move: Shift an object, or "all", along the ground.
        rotate: Turn an object counter-clockwise.
        scatter: Shift every object at random, by up to this distance.
        remove: Leave an object out.
        add: Add an object of another scene file: where it stood there, or else in a free place.
        count: End with this many objects: drop the last ones, or add random ones in free places.
        pool: A scene file whose objects --count may add. By default it copies the scene's own.
        orbit: Swing the camera about the origin, counter-clockwise. Each use adds a column.
        elevation: Raise the camera. Each use adds a row.
        frames: Above 1, animate the orbit and the objects' moves in this many frames.
        format: An animation's file format. By default, gif.
    """
    edits = diffpillars.editing.Edits(
        move=move, rotate=rotate, scatter=scatter, remove=remove, add=add, count=count, pool=pool
    )
    files = diffpillars.render_files(
        options.load(),
        scenes,
        out=out,
        edits=edits,
        orbit=orbit,
        elevation=elevation,
        frames=frames,
        format=format,
        overwrite=overwrite,
        **options.sampling,
    )
    print(f"Wrote {len(files)} {'animation' if frames > 1 else 'picture'}(s) to {out}")


main = command("render", render)
