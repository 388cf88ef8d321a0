from pathlib import Path

from diffpillars.cli.claims import claim
from diffpillars.cli.options import Model, Overwrite, command
from diffpillars.files import ASSETS
from diffpillars.geometry import Camera
from diffpillars.images import load_image, save_image
from diffpillars.viz.figure import pipeline_figure

IMAGE, CAMERA = ASSETS / "demo.png", ASSETS / "demo-camera.json"


def demo(options: Model, out: Path = Path("out/demo"), overwrite: Overwrite = False) -> None:
    """Reconstructs, edits and re-renders an official CLEVR image.

    Args:
        out: The folder for the figure, demo.png, and its scene, scene.json.
    """
    figure_path, scene_path = out / "demo.png", out / "scene.json"
    claim(out, [figure_path, scene_path], overwrite)
    model = options.load_renderer()
    figure, scene = pipeline_figure(
        model, load_image(IMAGE), Camera.load(CAMERA), **options.sampling(model)
    )
    save_image(figure, figure_path)
    scene.save(scene_path)
    print(f"Found {len(scene.objects)} objects on {model.device}: {', '.join(scene.labels)}")
    print(f"Wrote {figure_path} and {scene_path}")


main = command("demo", demo)
