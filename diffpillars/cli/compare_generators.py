from pathlib import Path

from diffpillars import experiments
from diffpillars.cli.options import Device, Seed, command


def compare_generators(
    *,
    data: Path | None = None,
    split: str = "train",
    steps: int | None = None,
    encoder_steps: int | None = None,
    images: int = 500,
    edits: int = 200,
    prior: Path | None = None,
    out: Path = Path("runs/generators"),
    resume: bool = False,
    overwrite: bool = False,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Trains BlobGAN and GIRAFFE, and writes a table and figures that compare them with the prior.

    Args:
        data: Generated scenes to train on. By default, each step traces new ones.
        split: The split of --data.
        steps: The number of steps that each GAN takes. By default, its preset's.
        encoder_steps: The number of steps that BlobGAN's encoder takes. By default, its preset's.
        images: The number of images of each model, and of traced ones, that KID compares.
        edits: The number of those images in which an object is moved.
        prior: A scene prior's weights file, in place of the bundled one.
        out: The folder for the runs, the table and the figures.
        resume: Continue each run in --out from its checkpoint.
        overwrite: Start again. Each earlier run in --out is kept until its new one has finished.
    """
    print(experiments.compare_generators(**locals()).markdown)


main = command("compare-generators", compare_generators)
