from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from diffpillars import Camera, Scene, SceneObject
from diffpillars.metrics.detection import average_precision
from diffpillars.metrics.images import quality
from diffpillars.metrics.scenes import SceneEvaluator
from diffpillars.structures import Sample
from dp_kernels import box_iou_3d
from tests.model.helpers import evaluated

CAMERA = Camera.look_at((10, 0, 0), focal=200, width=384, height=256)
SMALL = CAMERA.resized(192, 128)
MODEL = SimpleNamespace(classes=("cube", "sphere"), fingerprint=None)


def scene(*objects):
    """Unit boxes from (label, score, x)."""
    items = [SceneObject(label, score, (x, 0, 0, 1, 1, 1, 0)) for label, score, x in objects]
    return Scene(CAMERA, (), items)


TRUTH = scene(*[("cube", 1, x) for x in (0, 2, 4, 6)])


@pytest.mark.parametrize(
    ("found", "want"),
    [
        ([("cube", 0.5, x) for x in (0, 2, 4, 6)], 100),
        ([], 0),
        ([("cube", 0.9, 0.17), ("cube", 0.8, 2.18)], 25),  # IoUs of 0.709 and 0.695
        ([("cube", 0.9, 0), ("cube", 0.8, 0), ("cube", 0.7, 2)], 25 + 25 * 2 / 3),  # a duplicate
        ([("cube", 0.9, 9), ("cube", 0.8, 0), ("cube", 0.7, 2)], 50 * 2 / 3),
        ([("cube", 0.5, 0), ("cube", 0.5, 9)], 12.5),  # a tie gets no benefit of the doubt
        ([("sphere", 0.9, 0)], 0),
    ],
)
def test_average_precision_by_hand(found, want):
    assert average_precision([scene(*found)], [TRUTH], "cube", box_iou_3d, 0.7) == pytest.approx(
        want
    )


def test_classes_count_equally_and_bev_ignores_height():
    truth = TRUTH.add(scene(("sphere", 1, 8)).objects[0])
    figures = evaluated(SceneEvaluator(MODEL), (truth, truth.move(4, dz=0.5)))
    assert (figures["ap_bev"], figures["ap_3d"], figures["psnr"]) == (100, 50, None)


def test_psnr_by_hand():
    view = Sample.from_scene(
        torch.zeros(3, 256, 384), scene(("cube", 1, -0.5))
    )  # 10 x 10 of 192 x 128 pixels
    image = torch.zeros(3, 256, 384)
    image[:, 118:138:2, 182:202] = 0.2  # filters to 0.1
    whole, objects, _, _ = quality(image, view)
    assert objects == pytest.approx(20, abs=1e-4)
    assert whole == pytest.approx(20 + 10 * torch.tensor(192 * 128 / 100).log10().item(), abs=1e-4)


def test_ssim_is_scikit_images():
    oracle = pytest.importorskip("skimage.metrics").structural_similarity
    a = torch.rand(3, 16, 24).repeat_interleave(8, 1).repeat_interleave(8, 2)
    a, b = ((255 * x.clamp(0, 1)).round() / 255 for x in (a, a + 0.1 * torch.randn_like(a)))
    options = {"gaussian_weights": True, "use_sample_covariance": False, "full": True}
    want, cells = oracle(
        a.double().numpy(), b.double().numpy(), data_range=1, channel_axis=0, **options
    )
    got = quality(a, Sample.from_scene(b, replace(scene(("cube", 1, -0.5)), camera=SMALL)))
    assert got.ssim == pytest.approx(want, abs=1e-6)
    assert got.ssim_objects == pytest.approx(cells[:, 59:69, 91:101].mean(), abs=1e-6)
    assert quality(a, Sample.from_scene(b, Scene(SMALL, (), ())))[1::2] == (None, None)


def test_the_strict_threshold():
    found = TRUTH.move(0, dx=0.06).move(1, dx=0.05)  # IoUs of 0.887 and 0.905
    figures = evaluated(SceneEvaluator(MODEL), (TRUTH, found))
    assert figures["ap_3d"] == 100 and figures["classes"]["cube"]["ap_3d_90"] == 75 * 3 / 4


@pytest.mark.parametrize(("count", "found", "want"), [(400, 399, (97.5, 100)), (5, 5, (100, 10))])
def test_positions_by_recall_and_by_kittis_ranks(count, found, want):
    truth = scene(*[("cube", 1, 2 * i) for i in range(count)])
    some = scene(*[("cube", 1 - i / 1000, 2 * i) for i in range(found)])
    got = [
        average_precision([some], [truth], "cube", box_iou_3d, 0.7, rank) for rank in (False, True)
    ]
    assert got == pytest.approx(want)
