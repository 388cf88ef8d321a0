"""The comparison of the scene prior with the GANs, and its two scores."""

import json
from pathlib import Path

import pytest
import timm
import torch

from diffpillars import InputError, SyntheticClevr, load_image
from diffpillars.datasets.clevr.tracing import trace
from diffpillars.experiments import scene_sources
from diffpillars.metrics.generation import edit_locality, kernel_distance


def test_kid_is_the_cubic_kernels_distance():
    ones = torch.ones(8, 4)
    assert kernel_distance(ones, 2 * ones) == pytest.approx((2**3 + 5**3 - 2 * 3**3, 0))
    real, same = torch.randn(2, 400, 16)
    assert abs(kernel_distance(real, same)[0]) < 0.05 < 0.5 < kernel_distance(real, same + 0.5)[0]
    assert kernel_distance(real, same) == kernel_distance(real, same)
    with pytest.raises(InputError, match="at least 4 images"):
        kernel_distance(real, same[:3])


def test_edit_locality_is_the_share_of_the_change_within_the_outlines():
    before, outlines = torch.zeros(2, 3, 2, 2), torch.zeros(2, 2, 2, dtype=torch.bool)
    after = before.clone()
    after[0, :, 0, 0], after[1, :, 1, 1], outlines[:, 0, 0] = 0.75, -0.25, True
    assert edit_locality(before, after, outlines) == (0.75, 0.25, 0.125)
    assert edit_locality(before, before, outlines).locality is None


def test_the_outlines_hold_the_traced_object_and_its_shadow_lies_outside():
    scenes = SyntheticClevr(3, size=(48, 32), objects=(1, 1))
    moves = scene_sources.random_moves(3, 0)
    drawn = scene_sources.from_tracer(scenes, moves, torch.device("cpu"))
    masks = trace([scenes.describe(i)[1][0] for i in range(3)], 0).mask >= 0
    assert masks.any() and drawn.outlines[masks].all()
    scores = edit_locality(*drawn)
    assert 5 * scores.outline_area < scores.locality < 1


def test_an_objects_centre_lies_in_the_middle_of_its_mask():
    scenes = SyntheticClevr(3, size=(96, 64), objects=(1, 1))
    masks = trace([scenes.describe(i)[1][0] for i in range(3)], 0).mask >= 0
    for mask, centers in zip(masks, scene_sources.object_centers(scenes), strict=True):
        middle = mask.nonzero().float().mean(dim=0).flip(0)
        assert (centers[0] * torch.tensor([96, 64]) - middle).norm() < 1


def test_the_command_writes_its_table_and_figures(cli, monkeypatch):
    """The features' network has random weights here, so that nothing is downloaded."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **x: create(name, **x))
    line = (
        "compare-generators --steps 1 --encoder-steps 1 --images 6 --edits 2 --device cpu --out c"
    )
    table = cli(line)
    assert "BlobGAN took 1 steps of batch 8" in table and "timm/resnet18.a1_in1k" in table
    record = json.loads(Path("c/generators.json").read_text())
    results, inversion = record["results"], record["inversion"]["traced"]
    assert 0 < inversion["psnr"] < inversion["psnr_of_mean_image"]  # the GAN is untrained
    assert f"It puts a blob on {inversion['found']:.1%}" in table
    assert [*results] == ["Tracer", "Scene prior", "BlobGAN", "GIRAFFE"]
    assert all(row["outline_area"] < row["locality"] <= 1 for row in results.values())
    for name in ("samples", "figure7", "figure9"):
        assert load_image(f"c/{name}.png").std() > 0.1
    assert "already exists" in cli(line, fails=True)
    assert "--images must be at least 6" in cli("compare-generators --images 2", fails=True)
