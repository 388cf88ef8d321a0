"""From an object's features to its mesh: attention-guided modelling, and the three ablations."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.models.baam.config import BaamConfig
from diffpillars.nn.bca import WIDTH

PCA_SIZE, GROUP_SIZES = 10, (10, 8, 5, 5)  # GSNet's, here from the largest group to the smallest


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers of these widths, with GELU between them and He's initialisation."""
    layers = [nn.Linear(a, b) for a, b in pairwise(widths)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.GELU())][:-1])


def feature_mlp(inputs: int) -> nn.Sequential:
    """The two layers with which each head starts, from object features ``[M, inputs]``."""
    first, gelu, last = mlp(inputs, WIDTH, WIDTH)
    return nn.Sequential(first, nn.GroupNorm(16, WIDTH), gelu, last)


def _zero_mlp(*widths: int) -> nn.Sequential:
    """An `mlp` whose result starts near zero."""
    layers = mlp(*widths)
    nn.init.normal_(layers.get_parameter(f"{len(layers) - 1}.weight"), std=1e-3)
    return layers


class ShapeHead(nn.Module):
    """Maps features ``[M, inputs]`` and templates ``[T, 3·V]`` to meshes ``[M, 3·V]``."""

    def set_templates(self, templates: Tensor) -> None:
        """Computes whatever the head derives from the templates, before training."""


class AttentionGuided(ShapeHead):
    """The mean shape, plus a convex blend of the templates' offsets, plus a free correction."""

    def __init__(self, inputs: int, templates: int, outputs: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(*feature_mlp(inputs), nn.Linear(WIDTH, WIDTH))
        self.templates = nn.Parameter(nn.init.xavier_normal_(torch.empty(templates, WIDTH)))
        self.q = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))
        self.k, self.v = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.correction = _zero_mlp(WIDTH, WIDTH, outputs)

    def forward(self, x: Tensor, templates: Tensor) -> Tensor:
        x = self.embed(x)
        shares = (self.q(x) @ self.k(self.templates).T * WIDTH**-0.5).softmax(dim=-1)
        return shares @ templates + self.correction(x + shares @ self.v(self.templates))


class Regression(ShapeHead):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = _zero_mlp(inputs, WIDTH, WIDTH, outputs)

    @torch.no_grad()
    def set_templates(self, templates: Tensor) -> None:
        self.layers.get_parameter("4.bias").copy_(templates.mean(dim=0))

    def forward(self, x: Tensor, templates: Tensor) -> Tensor:
        return self.layers(x)


class Bases(ShapeHead):
    """A soft choice among groups of templates, each with its mean and principal directions.

    One group makes the PCA-basis head, and four make GSNet's divide-and-conquer.
    """

    means: Tensor
    bases: Tensor  # each direction is one standard deviation long

    def __init__(self, inputs: int, outputs: int, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.sizes, self.layers = sizes, _zero_mlp(inputs, WIDTH, WIDTH, sum(sizes) + len(sizes))
        self.register_buffer("means", torch.zeros(len(sizes), outputs))
        self.register_buffer("bases", torch.zeros(sum(sizes), outputs))

    def set_templates(self, templates: Tensor) -> None:
        from scipy.cluster.vq import kmeans, vq  # slow to import

        centers, _ = kmeans(templates.numpy(), len(self.sizes), seed=0)
        member = torch.from_numpy(vq(templates.numpy(), centers)[0])
        groups = sorted((templates[member == i] for i in member.unique()), key=len, reverse=True)
        for i, basis in enumerate(self.bases.split(self.sizes)):
            group = groups[i % len(groups)]  # k-means finds fewer among copies of a few templates
            self.means[i] = group.mean(dim=0)
            _, spread, directions = torch.linalg.svd(group - self.means[i], full_matrices=False)
            scaled = spread[:, None] * directions / len(group) ** 0.5
            basis.copy_(F.pad(scaled, (0, 0, 0, len(basis)))[: len(basis)])

    def forward(self, x: Tensor, templates: Tensor) -> Tensor:
        *betas, logits = self.layers(x).split([*self.sizes, len(self.sizes)], dim=1)
        shares = logits.softmax(dim=1)
        weighted = torch.cat([beta * shares[:, i, None] for i, beta in enumerate(betas)], dim=1)
        return shares @ self.means + weighted @ self.bases


def shape_head(inputs: int, config: BaamConfig) -> ShapeHead:
    templates, outputs = config.templates[0], 3 * config.templates[1]
    if config.shape_head == "attention":
        return AttentionGuided(inputs, templates, outputs)
    if config.shape_head == "regression":
        return Regression(inputs, outputs)
    return Bases(inputs, outputs, (PCA_SIZE,) if config.shape_head == "pca" else GROUP_SIZES)
