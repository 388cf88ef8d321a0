"""Fits the migration of scene files from earlier weights to the bundled ones."""

from pathlib import Path

import torch
import tyro
from torch import Tensor, nn
from tqdm import trange

import dp_kernels
from diffpillars import DiffusionPillars
from diffpillars.datasets.catalog import open_dataset
from diffpillars.files import write_tensors
from diffpillars.io.migrations.scenes import (
    FOLDER,
    FORMAT_VERSION,
    Translator,
)

STEPS = 4000
BATCH = 256
RATE = 3e-3


def fit(network: nn.Sequential, pairs: list[tuple[list[float], list[float]]]) -> None:
    """Least squares on standardised values, whose scaling is then folded into the outer layers."""
    x, y = (torch.tensor(column) for column in zip(*pairs, strict=True))
    x_std, x_mean = torch.std_mean(x, dim=0)
    y_std, y_mean = torch.std_mean(y, dim=0)
    x = (x - x_mean) / x_std
    y = (y - y_mean) / y_std
    optimizer = torch.optim.AdamW(network.parameters(), RATE, weight_decay=0.1)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
        rows = torch.randint(len(x), (BATCH,))
        noisy = x[rows] + 0.1 * torch.randn(BATCH, x.shape[1])  # other images differ a little
        nn.functional.mse_loss(network(noisy), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()

    parameters: list[Tensor] = [p.data for p in network.parameters()]
    first, first_bias, *_, last, last_bias = parameters
    first_bias -= first.div_(x_std) @ x_mean
    last *= y_std[:, None]
    last_bias.mul_(y_std).add_(y_mean)


def main(earlier: Path, data: Path, split: str = "train", count: int = 1000) -> None:
    """Reads generated images with both weights, and learns each new vector from the old one."""
    torch.manual_seed(0)
    models = DiffusionPillars.from_pretrained(earlier), DiffusionPillars.from_pretrained()
    dataset = open_dataset(data, split)
    objects = []
    backgrounds = []
    for index in trange(min(count, len(dataset)), disable=None):
        view = dataset.read(index)
        old, new = (model.reconstruct(view.image, view.camera) for model in models)
        lamps = new.lamp_positions.flatten().tolist()
        backgrounds.append(([*old.background], [*new.background, *lamps]))
        for i, j in (dp_kernels.box_iou_3d(old.boxes, new.boxes) > 0.7).nonzero().tolist():
            objects.append(([*old.objects[i].appearance], [*new.objects[j].appearance]))

    sizes = {"old": len(old.background), "new": len(new.background), "lamps": len(new.lamps)}
    translator = Translator(**sizes)
    fit(translator.objects, objects)
    fit(translator.background, backgrounds)
    path = FOLDER / f"{old.weights}.safetensors"
    names = {"source": old.weights, "target": new.weights}
    write_tensors(path, translator.state_dict(), format_version=FORMAT_VERSION, **sizes, **names)
    print(f"Wrote {path}, from {len(objects)} objects")


if __name__ == "__main__":
    tyro.cli(main)
