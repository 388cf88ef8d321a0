"""The four imported detectors on one image of KITTI's size, from its pixels to a scene.

Their weights are the tests' stand-ins for the published checkpoints, which have the same layers.
"""

from contextlib import nullcontext
from unittest import mock

import pytest

import dp_kernels
from benchmarks.workloads import DEVICE, sized
from diffpillars import Camera, import_checkpoint, load_image
from diffpillars.api.demo import DEMO_IMAGE
from diffpillars.images import resize
from dp_kernels import reference
from tests.model.stand_ins import RELEASES, write_stand_in


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", RELEASES)
def test_imported_detector(name, race, tmp_path):
    model = import_checkpoint(name, write_stand_in(name, tmp_path / "release.pth")).to(DEVICE)
    height, width = sized((375, 1242), (64, 96))
    camera = Camera.look_at((0, 0, 0), (9, 0, 0), focal=721.5, width=width, height=height)
    image = resize(load_image(DEMO_IMAGE), camera.size)

    def detect(lift=nullcontext):
        with lift():
            return model.reconstruct(image, camera).scores[:5]

    def stock():
        return mock.patch.object(dp_kernels, "frustum_to_bev", reference.frustum_to_bev)

    rivals = {"stock grid_sample": lambda: detect(stock)} if name == "caddn" else {}
    race(f"imported {name}, {width} × {height}", detect, rivals, tolerance=1e-2)
