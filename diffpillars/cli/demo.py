from pathlib import Path

import tyro

import diffpillars
from diffpillars.cli.options import Force, ModelOptions, Overwrite, command


def demo(
    image: tyro.conf.Positional[Path | None] = None,
    *,
    options: ModelOptions,
    out: Path = Path("out/demo"),
    camera: Path | None = None,
    force: Force = False,
    overwrite: Overwrite = False,
) -> None:
    """Reconstructs, edits and re-renders a picture.

    Args:
        image: Your own picture of a CLEVR-like scene. By default, an official CLEVR image.
        out: The folder for the figure, demo.png, and its scene, scene.json.
        camera: The picture's camera. Without one, it is estimated.
    """
    model = options.load()
    scene = diffpillars.run_demo(
        model, out, overwrite, image=image, camera=camera, force=force, **options.sampling
    )
    if scene.camera.estimated:
        print("The picture has no camera of its own, so one was estimated.")
    print(f"Found {len(scene.objects)} objects on {model.device}: {', '.join(scene.labels)}")
    print(f"Wrote {out / 'demo.png'} and {out / 'scene.json'}")


main = command("demo", demo)
