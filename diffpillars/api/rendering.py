"""The pictures that the commands `render`, `sample` and `demo` draw with a `Renderer`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from diffpillars.editing import Edits, between
from diffpillars.errors import InputError, error_context
from diffpillars.files import ASSETS
from diffpillars.images import MAX_PIXELS, ImageLike, as_image, save_animation, save_image
from diffpillars.io.locks import claim
from diffpillars.io.staging import staging
from diffpillars.models.base import Model
from diffpillars.models.catalog import as_detector, as_model
from diffpillars.models.protocols import HasScenePrior, inference_options
from diffpillars.runtime.console import progress_bar
from diffpillars.structures import Camera, Renderer, Sample, Scene

MAX_SAMPLES = 10**6
SAMPLE_NAME = re.compile(r"sample_(\d{6,})\.(?:png|json)", re.IGNORECASE)
MAX_FRAMES = 1000
MAX_ANIMATED_PIXELS = 2**29  # an animation is held in memory until it is saved
DEMO_IMAGE = ASSETS / "demo.png"
DEMO_CAMERA = ASSETS / "demo-camera.json"
NO_EDITS = Edits()


def as_renderer(model: Model[Any] | str | Path | None) -> Any:
    """Like `as_model`, but the model must be a `Renderer`."""
    model = as_model(model)
    if not isinstance(model, Renderer):
        raise InputError(f"the model is a {type(model).__name__}, which cannot render a scene file")
    return model


def prior_of(renderer: Any, prior: Model[Any] | str | Path | None = None) -> Any:
    """The scene prior whose scenes the renderer can draw: this one, or else the bundled one."""
    if not isinstance(renderer, HasScenePrior):
        raise InputError(f"the model is a {type(renderer).__name__}, which has no scene prior")
    return renderer.scene_prior(prior)


def sample_files(
    model: Model[Any] | str | Path | None = None,
    *,
    out: str | Path,
    seed: int = 0,
    scenes: int = 1,
    keep: str | Path | None = None,
    objects: Sequence[int] = (),
    prior: Model[Any] | str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """Draws new scenes, and writes a picture and a scene file of each. Returns the pictures' paths.

    The arguments are the options of `diffpillars sample`.
    """
    if seed < 0:
        raise InputError(f"--seed must not be negative, got {seed}")
    if not 1 <= scenes <= MAX_SAMPLES:
        raise InputError(f"--scenes must be between 1 and {MAX_SAMPLES:,}, got {scenes}")
    if objects and keep is None:
        raise InputError("--objects goes with --keep")
    renderer = as_renderer(model)
    kept = None
    prior = prior_of(renderer, prior)
    if keep is not None:
        kept = Scene.load(keep)
        with error_context(keep):
            kept = renderer.adopt(kept)
            for index in objects:
                kept.object(index)
        if chosen := sorted({index % len(kept.objects) for index in objects}):
            kept = replace(kept, objects=tuple(map(kept.object, chosen)))
    out = Path(out)
    seeds = range(seed, seed + scenes)
    sources = keep, renderer.weights_path, prior.weights_path
    pictures = []
    # The folder is listed once it is locked, which is quicker than asking for a million names.
    with claim(out, [], overwrite), claim(out, _earlier_samples(out, seeds), overwrite, sources):
        for each in progress_bar(seeds, "sample", "scene"):
            scene, image = renderer.sample(each, kept, prior=prior, **options)
            stem = f"sample_{each:06}"
            with staging(out) as staged:
                save_image(image, staged / f"{stem}.png")
                scene.save(staged / f"{stem}.json")
            pictures.append(out / f"{stem}.png")
    return pictures


def _earlier_samples(folder: Path, seeds: range) -> list[Path]:
    """The pictures and scene files of these seeds that the folder holds."""
    matches = (SAMPLE_NAME.fullmatch(path.name) for path in sorted(folder.glob("*")))
    return [folder / match[0] for match in matches if match and int(match[1]) in seeds]


def run_demo(
    model: Model[Any] | str | Path | None = None,
    out: str | Path = "out/demo",
    overwrite: bool = False,
    *,
    image: ImageLike | None = None,
    camera: Camera | str | Path | None = None,
    force: bool = False,
    **sampling: Any,
) -> Scene:
    """Writes demo.png, a figure of the model's work on an image, and its scene, scene.json.

    By default the image is one of CLEVR's, with its camera. `force` is that of `reconstruct`.
    """
    if image is None:
        image = DEMO_IMAGE
        camera = camera or DEMO_CAMERA
    figure = Path(out, "demo.png")
    scene_file = Path(out, "scene.json")
    renderer = as_renderer(model)
    as_detector(renderer)  # which refuses a model that only renders
    sources = image, camera, renderer.weights_path
    with claim(Path(out), [figure, scene_file], overwrite, sources):
        options = inference_options(renderer, **sampling)
        image = as_image(image)
        camera = Camera.load(camera) if isinstance(camera, str | Path) else camera
        scene = renderer.reconstruct(image, camera, force=force, **options)
        sample = Sample.from_scene(image, Scene(scene.camera, (), ()))
        picture = renderer.visualize(sample, **options)
        with staging(Path(out)) as staged:
            save_image(picture, staged / figure.name)
            scene.save(staged / scene_file.name)
    return scene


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
        is_loop = start == end and not any(degrees % 360 for degrees in orbits)
        for frame in range(frames):  # a loop's last frame would repeat its first
            share = frame / (frames - (not is_loop)) if frames > 1 else 1
            scene = between(start, end, share)
            cameras = [[end.camera.orbit(share * x, y) for x in orbits] for y in elevations]
            rows = [[renderer.render(scene, each, **options) for each in row] for row in cameras]
            yield torch.cat([torch.cat(row, dim=2) for row in rows], dim=1)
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
