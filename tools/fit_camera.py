"""Trains the bundled `CameraNetwork` on generated scenes: `python -m tools.fit_camera`."""

import math
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import tyro
from torch import Tensor
from torch.nn import functional as F

from diffpillars.datasets.clevr.records import OFFICIAL_SIZE
from diffpillars.datasets.clevr.synthetic import SyntheticClevr
from diffpillars.datasets.clevr.tracing import trace
from diffpillars.files import write_tensors
from diffpillars.images import resize, to_bytes
from diffpillars.models.scenes.diffusion_pillars.pictures import camera_network
from diffpillars.models.scenes.diffusion_pillars.pictures.camera_estimation import (
    AZIMUTH,
    DISTANCE,
    ELEVATION,
)
from diffpillars.models.scenes.diffusion_pillars.pictures.tone import FLOOR_GRAY, toned
from diffpillars.runtime.console import log, progress_bar
from diffpillars.runtime.precision import has_fast_bf16
from diffpillars.structures import Camera

TRACED_SIZE = 192, 128  # of every window, so that the tracer's noise does not tell the zoom
BATCH_SIZE = 64
UNUSUAL_SHARE = 0.2  # of the cameras, which stand further from the nominal one than CLEVR's do
MIRRORED_SHARE = 0.08
MIRROR_SIGNS = 1, 1, -1, 1, 1, -1, 1  # a mirror changes the azimuth and the offset across


def unusual(camera: Camera, rng: random.Random) -> Camera:
    """The camera after an orbit, and at times a step forward or back."""
    degrees = rng.choice([0, 0, rng.gauss(0, 30), rng.gauss(0, 30), rng.uniform(-150, 150)])
    camera = camera.orbit(degrees, rng.triangular(-16, 28, 0))
    factor = rng.choice([1, 1, rng.uniform(0.8, 1.25)])
    return replace(camera, position=np.multiply(factor, camera.position).tolist())


def random_window(camera: Camera, rng: random.Random) -> Camera:
    """The camera of the whole frame, of a large crop, of a small one, or of a wider view."""
    zoom = rng.uniform(1, 1.45)
    shares = rng.choices(
        [
            (1, 1),
            (min(rng.uniform(0.45, 1.15), 1), min(rng.uniform(0.45, 1.15), 1)),
            (rng.uniform(0.18, 0.6), rng.uniform(0.25, 0.7)),
            rng.choice([(zoom, zoom), (1, rng.uniform(1, 1.5))]),
        ],
        weights=[0.25, 0.45, 0.2, 0.1],
    )[0]
    width = round(shares[0] * camera.width)
    height = round(shares[1] * camera.height)
    spare = camera.width - width, camera.height - height
    left, top = (rng.randint(0, pixels) if pixels > 0 else pixels // 2 for pixels in spare)
    return camera.cropped(left, top, width, height)


def targets(camera: Camera) -> list[float]:
    """The pose, the sides and the offset of a window of the official frame."""
    x, y, z = camera.position
    distance = math.hypot(x, y, z)
    azimuth = math.remainder(math.atan2(y, x) - AZIMUTH, math.tau)
    size = np.array([camera.width, camera.height])
    offset = (size / 2 - camera.principal) / OFFICIAL_SIZE[0]
    pose = distance - DISTANCE, math.asin(z / distance) - ELEVATION, azimuth
    return [*pose, *np.log(size / OFFICIAL_SIZE).tolist(), *offset.tolist()]


def traced(count: int, split: str) -> tuple[Tensor, Tensor]:
    """A uint8 picture of each scene at the network's size, and their `targets`."""
    scenes = SyntheticClevr(count, split, objects=(2, 11), continuous=0.25)
    rng = random.Random(split)
    images = torch.empty(count, 3, *camera_network.SIZE, dtype=torch.uint8)
    rows = []
    for index in progress_bar(range(count), "trace", "scene"):
        _, (shot,) = scenes.describe(index)
        camera = unusual(shot.camera, rng) if rng.random() < UNUSUAL_SHARE else shot.camera
        camera = random_window(camera, rng)
        (image,) = trace([shot._replace(camera=camera.resized(*TRACED_SIZE))], samples=2).image
        images[index] = to_bytes(resize(image, camera_network.SIZE))
        rows.append(targets(camera))
    return images, torch.tensor(rows)


def random_curve(rng: random.Random) -> list[float]:
    """A tone curve of some of the usual adjustments. About a third of the curves have none."""

    def sometimes(share: float, reach: float) -> float:
        return rng.triangular(-reach, reach) if rng.random() < share else 0

    gain = sometimes(0.4, 0.7)
    gamma = sometimes(0.2, 0.8)
    lift = sometimes(0.1, 0.4)  # adds a constant
    contrast = sometimes(0.15, 0.7)
    tint = sometimes(0.12, 0.2)
    floor = gain + lift + (math.exp(gamma) - 1) * math.log(FLOOR_GRAY)
    return [floor, tint, tint * rng.uniform(-1.5, 0.5), contrast + gamma - lift, gamma]


def batch(images: Tensor, true: Tensor, rng: random.Random) -> tuple[Tensor, Tensor]:
    """In random tones, and with small changes by which other renderers and files may differ."""
    count = len(images)
    each = count, 1, 1, 1
    is_mirrored = torch.rand(count) < MIRRORED_SHARE
    images = images.flip(-1).where(is_mirrored.view(each), images) / 255
    true = (true * torch.tensor(MIRROR_SIGNS)).where(is_mirrored[:, None], true)

    blurred = F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    images = images.lerp(blurred, torch.rand(each) ** 2 * 0.7)
    images = images.lerp(images.mean(dim=1, keepdim=True), 0.05 * torch.randn(each))
    shading = F.interpolate(torch.randn(count, 1, 3, 4), camera_network.SIZE, mode="bicubic")
    noise = 0.01 * torch.rand(each) * torch.randn(count, 1, *camera_network.SIZE)
    images = images * (1 + 0.005 * shading) + noise

    curves = torch.tensor([random_curve(rng) for _ in range(count)])
    return toned(images, curves), torch.cat([true, curves], dim=1)


def loss(mean: Tensor, std: Tensor, true: Tensor) -> Tensor:
    """Laplace's negative log-likelihood, weighted so that easy targets do not outweigh the rest."""
    weights = (std.detach() / torch.tensor(camera_network.SPREADS)).sqrt()
    return (weights * (math.sqrt(2) * (mean - true).abs() / std + std.log())).mean()


def main(out: Path = camera_network.WEIGHTS, scenes: int = 100_000, steps: int = 16_000) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    pictures, views = traced(scenes, "camera")
    network = camera_network.CameraNetwork()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.05)
    for _ in progress_bar(range(steps), "train", "step"):
        chosen = torch.randint(scenes, (BATCH_SIZE,))
        images, true = batch(pictures[chosen], views[chosen], rng)
        with torch.autocast("cpu", enabled=has_fast_bf16(images.device)):
            mean, std = network(images)
        optimizer.zero_grad()
        loss(mean, std, true).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    tensors = {k: t.half() if t.is_floating_point() else t for k, t in network.state_dict().items()}
    write_tensors(out, tensors, format_version=camera_network.FORMAT_VERSION)
    images, true = batch(*traced(scenes // 100 + 1, "val"), rng)
    with torch.no_grad():
        mean, std = network.eval()(images)
    errors = (mean - true).square().mean(dim=0).sqrt()
    log(f"Errors on unseen scenes: {errors.tolist()}, where it expects {std.mean(dim=0).tolist()}")


if __name__ == "__main__":
    tyro.cli(main)
