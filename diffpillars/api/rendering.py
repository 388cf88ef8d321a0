"""`render_files`: edits scene files, and draws a picture or an animation of each."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from diffpillars.editing import Edits, between
from diffpillars.errors import InputError, error_context
from diffpillars.images import MAX_PIXELS, save_animation, save_image
from diffpillars.io.locks import claim
from diffpillars.models.base import Model
from diffpillars.models.catalog import as_model
from diffpillars.models.protocols import inference_options
from diffpillars.runtime.console import progress_bar
from diffpillars.structures import Renderer, Scene

MAX_FRAMES = 1000
MAX_ANIMATED_PIXELS = 2**29  # an animation is held in memory until it is saved
NO_EDITS = Edits()


def as_renderer(model: Model[Any] | str | Path | None) -> Any:
    """The model that `as_model` gives, which must be a `Renderer`."""
    model = as_model(model)
    if not isinstance(model, Renderer):
        raise InputError(f"the model is a {type(model).__name__}, which cannot render a scene file")
    return model


def render_files(
    model: Model[Any] | str | Path | None,
    scenes: Sequence[str | Path],
    *,
    out: str | Path,
    edits: Edits = NO_EDITS,
    orbit: Sequence[float] = (),
    elevation: Sequence[float] = (),
    frames: int = 1,
    format: Literal["gif", "webp", "png"] | None = None,
    overwrite: bool = False,
    **sampling: Any,
) -> list[Path]:
    """Edits each scene file, and writes a picture or an animation of it. Returns their paths.

    The arguments are the options of `diffpillars render`. `model` may be a weights file, or None
    for the bundled weights.
    """
    if not scenes:
        raise InputError("give at least one scene file")
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(f"--frames must be between 1 and {MAX_FRAMES}, got {frames}")
    if format and frames == 1:
        raise InputError("--format goes with --frames")
    suffix = format or ("gif" if frames > 1 else "png")
    orbits = orbit or (0.0,)
    elevations = elevation or (0.0,)
    targets = [Path(out, f"{Path(path).stem}.{suffix}") for path in scenes]
    renderer = as_renderer(model)
    options = inference_options(renderer, **sampling)

    @cache
    def load(path: Path) -> Scene:
        scene = Scene.load(path)
        with error_context(path):
            return renderer.adopt(scene)

    def plan(path: Path) -> tuple[Scene, Scene]:
        """The scene at the first frame and at the last."""
        scene = load(path)
        with error_context(path):
            pixels = scene.camera.width * scene.camera.height * len(orbits) * len(elevations)
            if pixels > MAX_PIXELS or pixels * frames > MAX_ANIMATED_PIXELS:
                raise InputError(
                    f"{frames} frame(s) of {pixels:,} pixels are over the limits of "
                    f"{MAX_PIXELS:,} pixels a frame and {MAX_ANIMATED_PIXELS:,} in all"
                )
            start, end = edits.apply(scene, load, sampling.get("seed", 0))
            if frames > 1 and start == end and not any(orbits):
                raise InputError(
                    "nothing moves: --frames needs --orbit, --move, --rotate or --scatter"
                )
        return start, end

    def pictures(start: Scene, end: Scene) -> Iterator[Tensor]:
        """Each frame, with a column for each orbit and a row for each elevation."""
        is_loop = start == end and all(degrees % 360 == 0 for degrees in orbits)
        for share in _frame_shares(frames, is_loop):
            scene = between(start, end, share)
            rows = []
            for rise in elevations:
                cameras = [end.camera.orbit(share * swing, rise) for swing in orbits]
                views = [renderer.render(scene, camera, **options) for camera in cameras]
                rows.append(torch.cat(views, dim=2))
            yield torch.cat(rows, dim=1)
            progress.update()

    sources = *scenes, *(path for path, _ in edits.add), *edits.pool, renderer.weights_path
    with claim(Path(out), targets, overwrite, sources):
        plans = [plan(Path(path)) for path in scenes]
        with progress_bar(None, "render", "frame", total=len(plans) * frames) as progress:
            for (start, end), target in zip(plans, targets, strict=True):
                if frames > 1:
                    save_animation(pictures(start, end), target)
                else:
                    (picture,) = pictures(start, end)
                    save_image(picture, target)
    return targets


def _frame_shares(frames: int, is_loop: bool) -> list[float]:
    """The share of the motion that each frame shows. A single picture shows its end."""
    if frames == 1:
        return [1]
    intervals = frames if is_loop else frames - 1  # a loop's end would repeat its first frame
    return [frame / intervals for frame in range(frames)]
