"""What users run from start to end, with default options, beside the last release."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from itertools import count

import pytest
import torch

import diffpillars
from benchmarks.released import extract_release, released_package
from benchmarks.workloads import DEVICE, sized
from diffpillars.rendering import DEMO_CAMERA, DEMO_IMAGE


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Makes a context in which `diffpillars` is the released package."""
    if not extract_release(folder := tmp_path_factory.mktemp("release")):
        pytest.skip("needs the last release's commit")
    return partial(released_package, folder)


def today():
    return nullcontext(diffpillars)


@pytest.mark.real_gpu
@pytest.mark.parametrize("size", [(480, 320), (333, 250)], ids=str)
def test_render(size, release, race):
    def contender(version):
        with version() as package:
            model = package.DiffusionPillars.from_pretrained().to(DEVICE)
            scene = model.reconstruct(DEMO_IMAGE, package.Camera.load(DEMO_CAMERA))
        camera = scene.camera.orbit(20).resized(*sized(size, (96, 64)))
        return lambda: model.render(scene, camera)

    title = "render {} × {}".format(*size)
    race(title, contender(today), {"version 0.4.0": contender(release)}, tolerance=1e-2)


@pytest.mark.real_gpu
def test_what_a_missing_camera_costs(race):
    model, image = diffpillars.load_model(device=DEVICE), diffpillars.load_image(DEMO_IMAGE)
    camera = diffpillars.Camera.load(DEMO_CAMERA)

    def reconstruct(*given, **options):
        return lambda: model.reconstruct(image, *given, **options).scores

    besides = {"unchecked": reconstruct(camera, force=True), "with no camera": reconstruct()}
    race("reconstruct 480 × 320, with its camera", reconstruct(camera), {}, besides=besides)


@pytest.mark.real_gpu
def test_detect(release, race, tmp_path):
    images, runs = sized(50, 2), count()
    data = diffpillars.generate_clevr(tmp_path / "data", images, "val", samples=4)

    def contender(version):
        def run():
            out = tmp_path / str(next(runs))
            with version():
                command = import_module("diffpillars.cli.detect")
                command.main(["--data", str(data), "--out", str(out), "--device", DEVICE])
            return torch.tensor(int(out.name))

        return run

    def centers(run):
        out = tmp_path / str(int(run))
        boxes = (diffpillars.Scene.load(path).boxes for path in sorted(out.glob("*.json")))
        return torch.cat([each[each[:, 0].argsort(), :3] for each in boxes])

    race(
        f"detect --data, {images} images of 480 × 320, with loading the weights",
        contender(today),
        {"version 0.4.0": contender(release)},
        tolerance=2e-2,
        decode=dict.fromkeys(["ours", "version 0.4.0"], centers),
    )


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    ("title", "arguments"),
    [
        ("import diffpillars", ["-c", "import diffpillars"]),
        (
            "import of its models and train",
            ["-c", "from diffpillars import DiffusionPillars, train"],
        ),
        ("diffpillars --help", ["-m", "diffpillars", "--help"]),
    ],
)
def test_start_up(title, arguments, race):
    def python(*given):
        done = subprocess.run([sys.executable, *given], check=True, capture_output=True)
        return torch.tensor(done.returncode)

    race(title, lambda: python(*arguments), {"import torch": lambda: python("-c", "import torch")})
