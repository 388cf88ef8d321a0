"""`reconstruct` with the bundled weights, beside itself without its check or its camera."""

import pytest

import diffpillars
from benchmarks.workloads import DEVICE
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE


@pytest.mark.real_gpu
def test_what_a_missing_camera_costs(race):
    model, image = diffpillars.load_model(device=DEVICE), diffpillars.load_image(DEMO_IMAGE)
    camera = diffpillars.Camera.load(DEMO_CAMERA)

    def reconstruct(*given, **options):
        return lambda: model.reconstruct(image, *given, **options).scores

    besides = {"unchecked": reconstruct(camera, force=True), "with no camera": reconstruct()}
    race("reconstruct 480 × 320, with its camera", reconstruct(camera), {}, besides=besides)
