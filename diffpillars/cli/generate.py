from pathlib import Path

from diffpillars.cli.claims import claim
from diffpillars.cli.options import (
    Device,
    Overwrite,
    Seed,
    check_split,
    choose_device,
    command,
)
from diffpillars.data.clevr import OFFICIAL_SIZE
from diffpillars.data.export import split_paths, write_split
from diffpillars.data.synthetic import CLEVR_COUNTS, SyntheticClevr


def generate(
    out: Path,
    count: int = 100,
    split: str = "train",
    width: int = OFFICIAL_SIZE[0],
    height: int = OFFICIAL_SIZE[1],
    samples: int = 16,
    edits: bool = False,
    objects: tuple[int, int] = CLEVR_COUNTS,
    continuous: float = 0.0,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Traces random scenes into CLEVR's layout, with cameras, depth and masks.

    Args:
        out: The data set's folder.
        count: How many scenes.
        split: The split's name. Splits of one seed hold different scenes.
        width: In pixels.
        height: In pixels.
        samples: Paths per pixel.
        edits: Also trace each scene edited or from another view, to train the renderer on.
        objects: The fewest and the most objects in a scene, from 0 to 15.
        continuous: The share of scenes whose objects have any size, in place of CLEVR's two.
    """
    check_split(split)
    size, place = (width, height), choose_device(device, ["trace_scenes"])
    scenes = SyntheticClevr(count, split, seed, size, samples, edits, place, objects, continuous)
    claim(out, split_paths(out, split), overwrite)
    write_split(scenes, out)
    print(f"Wrote {count} scenes to {out}")


main = command("generate", generate)
