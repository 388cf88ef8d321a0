"""Scores the bundled weights' renders at the images' size: `python -m tools.full_size_psnr DIR`.

`diffpillars evaluate` compares pictures at 192 × 128, which hides the finest errors.
"""

from pathlib import Path
from statistics import fmean

import tyro
from torchmetrics.functional.image import peak_signal_noise_ratio

from diffpillars import Clevr, DiffusionPillars
from diffpillars.images import to_bytes


def main(data: tyro.conf.Positional[Path], split: str = "val", limit: int | None = None) -> None:
    """Prints the mean PSNR of each image's render, which is rounded to 8 bits as a PNG is."""
    model = DiffusionPillars.from_pretrained()
    dataset = Clevr(data, split)
    scores = []
    for index in range(len(dataset))[:limit]:
        sample = dataset[index]
        scene = model.reconstruct(sample.image, sample.camera, force=True)
        render = to_bytes(model.render(scene)) / 255
        scores.append(peak_signal_noise_ratio(render, sample.image, data_range=1.0).item())
    print(f"PSNR of {len(scores)} images at their own size: {fmean(scores):.1f} dB")


if __name__ == "__main__":
    tyro.cli(main)
