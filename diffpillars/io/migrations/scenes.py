"""Migrates scenes that earlier bundled weights made, whose appearances today's cannot read."""

from dataclasses import replace
from functools import cache

import torch
from torch import nn

from diffpillars.files import ASSETS, read_tensors, reading
from diffpillars.structures import Scene

FORMAT_VERSION = 1
FOLDER = ASSETS / "translations"
WIDTH = 128


def _mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, WIDTH),
        nn.SiLU(),
        nn.Linear(WIDTH, WIDTH),
        nn.SiLU(),
        nn.Linear(WIDTH, outputs),
    )


class Translator(nn.Module):
    """Maps old appearances to new ones, and estimates the lamps from the old background."""

    def __init__(self, old: int, new: int, lamps: int) -> None:
        super().__init__()
        self.old = old
        self.new = new
        self.objects = _mlp(old, new)
        self.background = _mlp(old, new + 3 * lamps)

    @torch.no_grad()
    def forward(self, scene: Scene, weights: str) -> Scene:
        """The scene with appearances for the weights of this fingerprint."""
        old = torch.tensor([item.appearance for item in scene.objects]).view(-1, self.old)
        with torch.autocast("cpu", enabled=False):
            vectors = self.objects(old)
            floor = self.background(torch.tensor(scene.background))
        pairs = zip(scene.objects, vectors.tolist(), strict=True)
        objects = tuple(replace(item, appearance=vector) for item, vector in pairs)
        lamps = scene.lamps or floor[self.new :].view(-1, 3).tolist()
        return Scene(scene.camera, floor[: self.new].tolist(), objects, weights, tuple(lamps))


@cache
def translators() -> dict[tuple[str, str], Translator]:
    """The translators, by the fingerprints of the weights that each translates from and to."""
    found = {}
    for path in FOLDER.glob("*.safetensors"):
        with reading(path, "translation"):
            tensors, metadata = read_tensors(path, FORMAT_VERSION)
        with torch.device("meta"):
            translator = Translator(
                int(metadata["old"]), int(metadata["new"]), int(metadata["lamps"])
            )
        translator.load_state_dict(tensors, assign=True)
        found[metadata["source"], metadata["target"]] = translator
    return found
