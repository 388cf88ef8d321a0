"""`run_demo`: reconstructs, edits and renders one image, and draws a figure of that work."""

from pathlib import Path
from typing import Any

from diffpillars.api.rendering import as_renderer
from diffpillars.files import ASSETS
from diffpillars.images import ImageLike, as_image, save_image
from diffpillars.io.locks import claim
from diffpillars.io.staging import staging
from diffpillars.models.base import Model
from diffpillars.models.catalog import as_detector
from diffpillars.models.protocols import inference_options
from diffpillars.structures import Camera, Sample, Scene

DEMO_IMAGE = ASSETS / "demo.png"
DEMO_CAMERA = ASSETS / "demo-camera.json"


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
