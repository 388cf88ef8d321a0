from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import torch
import tyro
from torch import Tensor
from tqdm import tqdm

from diffpillars.cli.claims import claim
from diffpillars.cli.edits import Edits
from diffpillars.cli.options import Model, Overwrite, command
from diffpillars.editing import between
from diffpillars.errors import InputError, concerning
from diffpillars.geometry import Scene
from diffpillars.images import MAX_PIXELS, save_animation, save_image

MAX_FRAMES, MAX_ANIMATED_PIXELS = 1000, 2**29  # an animation is held in memory until it is saved
Angles = Annotated[tyro.conf.UseAppendAction[tuple[float, ...]], tyro.conf.arg(metavar="DEGREES")]


def render(
    scenes: tyro.conf.Positional[tuple[Path, ...]],
    *,
    out: Path,
    options: Model,
    edits: Annotated[Edits, tyro.conf.arg(name="")],
    orbit: Angles = (),
    elevation: Angles = (),
    frames: int = 1,
    format: Literal["gif", "webp", "png"] | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Writes a picture, OUT/<scene stem>.png, or an animation, from each scene file alone.

    Args:
        scenes: Scene files, as `diffpillars detect` writes them.
        out: The folder for the pictures.
        orbit: Swing the camera about the origin, counter-clockwise. Each use adds a column.
        elevation: Raise the camera. Each use adds a row.
        frames: Above 1, animate the orbit and the objects' moves in this many frames.
        format: Of an animation. By default, gif.
    """
    if not scenes:
        raise InputError("give at least one scene file")
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(f"--frames must be between 1 and {MAX_FRAMES}, got {frames}")
    if format and frames == 1:
        raise InputError("--format goes with --frames")
    suffix = format or ("gif" if frames > 1 else "png")
    orbits, elevations = orbit or (0.0,), elevation or (0.0,)
    targets = [out / f"{path.stem}.{suffix}" for path in scenes]
    claim(out, targets, overwrite)
    model = options.load_renderer()

    @cache
    def load(path: Path) -> Scene:
        scene = Scene.load(path)
        with concerning(path):
            return model.adopt(scene)

    def plan(path: Path) -> tuple[Scene, Scene]:
        scene = load(path)
        with concerning(path):
            pixels = scene.camera.width * scene.camera.height * len(orbits) * len(elevations)
            if pixels > MAX_PIXELS or pixels * frames > MAX_ANIMATED_PIXELS:
                raise InputError(
                    f"{frames} frame(s) of {pixels:,} pixels are over the limits of "
                    f"{MAX_PIXELS:,} pixels a frame and {MAX_ANIMATED_PIXELS:,} in all"
                )
            start, end = edits.apply(scene, load, options.seed)
            if frames > 1 and start == end and not any(orbits):
                raise InputError(
                    "nothing moves: --frames needs --orbit, --move, --rotate or --scatter"
                )
        return start, end

    def pictures(start: Scene, end: Scene) -> Iterator[Tensor]:
        is_loop = start == end and not any(degrees % 360 for degrees in orbits)
        for frame in range(frames):  # a loop's last frame would repeat its first
            share = frame / (frames - (not is_loop)) if frames > 1 else 1
            scene = between(start, end, share)
            cameras = [[end.camera.orbit(share * x, y) for x in orbits] for y in elevations]
            rows = [
                [model.render(scene, c, **options.sampling(model)) for c in row] for row in cameras
            ]
            yield torch.cat([torch.cat(row, dim=2) for row in rows], dim=1)
            progress.update()

    plans = [plan(path) for path in scenes]
    with tqdm(total=len(plans) * frames, desc="render", unit="frame", disable=None) as progress:
        for (start, end), target in zip(plans, targets, strict=True):
            if frames > 1:
                save_animation(pictures(start, end), target)
            else:
                (picture,) = pictures(start, end)
                save_image(picture, target)
    print(f"Wrote {len(targets)} {'animation' if frames > 1 else 'picture'}(s) to {out}")


main = command("render", render)
