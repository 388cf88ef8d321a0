import json
import math
from itertools import combinations

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from torch.testing import assert_close

import dp_kernels
from diffpillars import Clevr, InputError
from diffpillars.datasets.clevr import tracing
from diffpillars.datasets.clevr.generate import official_entry
from diffpillars.datasets.clevr.records import (
    NOMINAL_EYE,
    ObjectRecord,
    read_records,
    recover_camera,
)
from diffpillars.datasets.clevr.synthetic import SyntheticClevr
from diffpillars.datasets.clevr.tracing import TraceInput, trace
from diffpillars.structures.geometry import pixel_rays, rotate_z


def test_rotation_is_in_radians_and_for_cubes_only():
    cube = ObjectRecord("cube", "large", "metal", "red", (1, 2, 0.7), 100)
    assert cube.labelled_box().box == pytest.approx((1, 2, 0.7, 1.4, 1.4, 1.4, 100 - 32 * math.pi))
    assert replace(cube, shape="cylinder").labelled_box().box[6] == 0


@pytest.mark.parametrize("image_size", [(480, 320), (240, 160)])
def test_a_hidden_camera_is_recovered(image_size):
    for index in range(8):
        record, _ = SyntheticClevr(8).describe(index)
        camera = recover_camera(record, *image_size)
        assert math.dist(camera.position, record.camera.position) < 0.02
        assert camera.focal == record.camera.resized(*image_size).focal


def test_coordinates_that_fit_no_camera_are_refused():
    record, _ = SyntheticClevr(1).describe(0)
    record.objects[0].pixel_coords = (5, 5, 10)
    with pytest.raises(InputError, match="fit no CLEVR camera"):
        recover_camera(record, 480, 320)


def test_official_cameras_reproduce_the_records(official):
    for record in read_records(official / "scenes_only" / "CLEVR_val_scenes.json"):
        camera = recover_camera(record, 480, 320)
        centers = torch.tensor([item.center for item in record.objects], dtype=torch.float64)
        seen = centers.new_tensor([item.pixel_coords for item in record.objects])
        errors = (camera.project(centers) + centers.new_tensor([0.5, 0.5, 0]) - seen).abs().amax(0)
        assert errors[:2].max() < 0.55 and errors[2] < 3e-4
        assert np.abs(np.subtract(camera.position, NOMINAL_EYE)).max() < 0.51


def test_the_tracer_reproduces_official_images(official, device):
    """Over every tenth image that no constant was fitted to."""
    dataset, scores = Clevr(official / "CLEVR_v1.0", "train"), []
    for index in range(50, 200, 10):
        view = dataset[index]
        image = trace([TraceInput(dataset.records[index].objects, view.camera)], 16, device).image
        scores.append(-10 * (image[0].cpu() - view.image).square().mean().log10())
    assert torch.stack(scores).mean() >= 31


def test_scenes_follow_clevrs_rules():
    counts, left = set(), set()
    for index in range(60):
        record, _ = SyntheticClevr(60, edits=True).describe(index)
        counts.add(len(record.objects))
        left.add(len(record.edit.objects))
        for objects in (record.objects, record.edit.objects):
            assert all(max(map(abs, item.center[:2])) <= 3 for item in objects)
            for a, b in combinations([item.center for item in objects], 2):
                assert math.dist(a[:2], b[:2]) - a[2] - b[2] >= 0.25
    assert counts == set(range(3, 11)) and left == set(range(11))


@pytest.mark.parametrize("count", [0, 15])
def test_empty_and_crowded_scenes_of_any_sizes(count):
    for index in range(5):
        record, _ = SyntheticClevr(5, edits=True, objects=(count, count), continuous=1).describe(
            index
        )
        halves = {item.center[2] for item in record.objects}
        assert len(halves) == count and all(0.3 <= half <= 0.75 for half in halves)
        for a, b in combinations([item.center for item in record.objects], 2):
            assert math.dist(a[:2], b[:2]) - a[2] - b[2] >= 0.25


def test_a_scene_depends_on_seed_split_and_index_alone():
    def image(count=5, **options):
        return SyntheticClevr(count, size=(48, 32), samples=1, **options)[3].image

    assert torch.equal(image(), image(count=9, edits=True))
    assert not torch.equal(image(), image(seed=1))
    assert not torch.equal(image(), image(split="val"))


def test_written_scenes_read_back_as_they_were_traced(generated):
    read = Clevr(generated, "val")[5]
    traced = SyntheticClevr(12, "val", 99, (192, 128), 8, edits=True)[5]
    for got, want in ((read, traced), (read.edit, traced.edit)):
        assert got.scene == want.scene
        assert_close(got.image, want.image, rtol=0, atol=0.51 / 255, check_device=False)


def test_depth_and_masks_put_every_pixel_in_its_box(generated):
    sample = Clevr(generated, "val")[2]
    truth = sample.scene
    depth = torch.from_numpy(np.load(generated / "depth" / "val" / "CLEVR_val_000002.npy"))
    mask = torch.from_numpy(
        np.array(Image.open(generated / "masks" / "val" / "CLEVR_val_000002.png"))
    )
    eye, rays = pixel_rays(truth.camera.projection()[None], truth.camera.size)
    points = (eye + rays * depth[..., None])[0]
    for number, box in enumerate(truth.boxes, start=1):
        local = rotate_z(points[mask == number] - box[:3], -box[6])
        assert len(local) > 10 and (local.abs() <= box[3:6] / 2 + 1e-3).all()


def test_relationships_are_the_official_ones(official):
    path = official / "scenes_only" / "CLEVR_val_scenes.json"
    for record, fields in zip(
        read_records(path), json.loads(path.read_text())["scenes"], strict=True
    ):
        entry = official_entry(record, "val", 0)
        assert entry["relationships"] == fields["relationships"]
        assert entry.keys() == fields.keys()


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('"format_version": 1', '"format_version": 2', "format_version is 2"),
        ('"sphere"', '"cone"', "'cone'"),
        ('"CLEVR_val_000003', '"../CLEVR_val_000003', "bare name"),
        ('"3d_coords"', '"coords"', "3d_coords"),
    ],
)
def test_bad_records_name_their_fault(old, new, says, generated, tmp_path):
    text = (generated / "scenes" / "CLEVR_val_scenes.json").read_text()
    (tmp_path / "scenes.json").write_text(text.replace(old, new))
    with pytest.raises(InputError, match=says):
        read_records(tmp_path / "scenes.json")


def test_a_long_trace_is_split_into_passes_that_add_up(monkeypatch):
    _, inputs = SyntheticClevr(1, size=(24, 16)).describe(0)
    exact, few = (tracing.trace(inputs, samples) for samples in (1024, 4))
    passes = []

    def trace_scenes(*args, samples, plain=dp_kernels.trace_scenes):
        passes.append(samples)
        return plain(*args, samples=samples)

    monkeypatch.setattr(dp_kernels, "trace_scenes", trace_scenes)
    monkeypatch.setattr(tracing, "MAX_PATHS", 24 * 16 * 4)
    split = tracing.trace(inputs, 129)
    assert passes == [4] * 32 + [1]
    assert torch.equal(split.depth, exact.depth) and torch.equal(split.mask, exact.mask)
    assert (split.image - exact.image).norm() < (few.image - exact.image).norm() / 3
