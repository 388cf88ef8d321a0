from pathlib import Path

import tyro
from tqdm import tqdm

from diffpillars.cli.options import Model, Overwrite, claim, command
from diffpillars.errors import InputError, concerning
from diffpillars.files import save_image
from diffpillars.geometry import Scene


def render(
    scenes: tyro.conf.Positional[tuple[Path, ...]],
    *,
    out: Path,
    options: Model,
    orbit: float = 0.0,
    elevation: float = 0.0,
    overwrite: Overwrite = False,
) -> None:
    """Writes a picture, OUT/<scene stem>.png, from each scene file alone.

    Args:
        scenes: Scene files, as `diffpillars detect` writes them.
        out: The folder for the pictures.
        orbit: Swing the camera this many degrees about the origin, counter-clockwise.
        elevation: Raise the camera by this many degrees.
    """
    if not scenes:
        raise InputError("give at least one scene file")
    targets = [out / f"{path.stem}.png" for path in scenes]
    claim(targets, overwrite)
    model, loaded = options.load(), [Scene.load(path) for path in scenes]
    for path, scene in zip(scenes, loaded, strict=True):
        with concerning(path):
            model.check(scene)

    progress = tqdm(loaded, desc="render", unit="image", disable=None)
    for scene, target in zip(progress, targets, strict=True):
        camera = scene.camera.orbit(orbit, elevation)
        save_image(model.render(scene, camera, **options.sampling), target)
    print(f"Wrote {len(targets)} picture(s) to {out}")


main = command("render", render)
