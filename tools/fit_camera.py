"""Trains the bundled `CameraNetwork` on generated scenes: `python -m tools.fit_camera`."""

import math
import random
from pathlib import Path

import torch
import tyro
from torch import Tensor
from torch.nn import functional as F

from diffpillars.datasets.clevr.synthetic import SyntheticClevr
from diffpillars.files import write_tensors
from diffpillars.images import to_bytes
from diffpillars.models.scenes.diffusion_pillars import camera_network
from diffpillars.models.scenes.diffusion_pillars.camera_estimation import DISTANCE, ELEVATION
from diffpillars.runtime.console import log, progress_bar
from diffpillars.runtime.precision import has_fast_bf16

FRAME = 240, 160  # the width and height at which the whole frame is traced
BATCH_SIZE = 64
WHOLE_SHARE = 0.2
LEAST_AREA = 0.35  # of the pictures that are not cropped, and of a crop

Traced = tuple[Tensor, tuple[float, float]]  # a uint8 picture, and the first two of `SPREADS`


def traced(count: int, split: str) -> list[Traced]:
    """Every fifth picture is square, and so reaches above and below the official frame."""
    scenes = []
    for index in progress_bar(range(count), "trace", "scene"):
        size = FRAME if index % 5 else (FRAME[0], FRAME[0])
        sample = SyntheticClevr(count, split, size=size, samples=2, objects=(2, 11))[index]
        distance = math.hypot(*sample.camera.position)
        pose = distance - DISTANCE, math.asin(sample.camera.position[2] / distance) - ELEVATION
        image = to_bytes(sample.image)[None].contiguous(memory_format=torch.channels_last)
        scenes.append((image, pose))
    return scenes


def example(scene: Traced, rng: random.Random) -> tuple[Tensor, Tensor]:
    """A random window of the scene at the network's size, and what it should predict."""
    image, pose = scene
    whole = torch.tensor(image.shape[:1:-1])
    shares = [1.0, 1.0]
    if rng.random() > WHOLE_SHARE:
        shares[0] = 0
        while math.prod(shares) < LEAST_AREA:
            shares = [min(rng.uniform(0.4, 1.15), 1) for _ in shares]
    width, height = (
        round(share * side) for share, side in zip(shares, whole.tolist(), strict=True)
    )
    left = rng.randint(0, int(whole[0]) - width)
    top = rng.randint(0, int(whole[1]) - height)
    window = image[..., top : top + height, left : left + width]
    offset = (torch.tensor([left + width / 2, top + height / 2]) - whole / 2) / FRAME[0]
    return (
        F.interpolate(window, camera_network.SIZE, mode="bicubic", antialias=True)[0],
        torch.tensor([*pose, math.log(width / FRAME[0]), math.log(height / FRAME[1]), *offset]),
    )


def batch(scenes: list[Traced], rng: random.Random) -> tuple[Tensor, Tensor]:
    """With a little blur, noise and jitter, so that none of those tells the network the zoom."""
    images, true = map(torch.stack, zip(*(example(x, rng) for x in scenes), strict=True))
    images, each = images / 255, (len(images), 1, 1, 1)
    images = images.lerp(
        F.avg_pool2d(images, 3, 1, 1, count_include_pad=False), torch.rand(each) / 2
    )
    noise = 0.01 * torch.rand(each) * torch.randn(images.shape)
    return images * (1 + 0.02 * torch.randn(each)) + noise, true


def main(out: Path = camera_network.WEIGHTS, scenes: int = 20_000, steps: int = 12_000) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    train = traced(scenes, "camera")
    val = traced(scenes // 40 + 1, "val")
    network = camera_network.CameraNetwork()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.05)
    for _ in progress_bar(range(steps), "train", "step"):
        images, true = batch(rng.choices(train, k=BATCH_SIZE), rng)
        with torch.autocast("cpu", enabled=has_fast_bf16(images.device)):
            mean, std = network(images)
        optimizer.zero_grad()
        (math.sqrt(2) * (mean - true).abs() / std + std.log()).mean().backward()  # Laplace's
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    tensors = {k: t.half() if t.is_floating_point() else t for k, t in network.state_dict().items()}
    write_tensors(out, tensors, format_version=camera_network.FORMAT_VERSION)
    images, true = batch(val, rng)
    with torch.no_grad():
        mean, std = network.eval()(images)
    errors = (mean - true).square().mean(dim=0).sqrt()
    log(f"Errors on unseen scenes: {errors.tolist()}, where it expects {std.mean(dim=0).tolist()}")


if __name__ == "__main__":
    tyro.cli(main)
