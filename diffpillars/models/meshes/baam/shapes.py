"""From an object's features to its mesh: attention-guided modelling, and the three ablations."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from diffpillars.models.meshes.baam.config import BaamConfig
from diffpillars.models.meshes.rcnn.shapes import GROUP_SIZES, Bases, ShapeHead
from diffpillars.nn.bca import WIDTH
from diffpillars.nn.layers import he_sequential

PCA_SIZE = 10


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers of these widths, with GELU between them and He's initialisation."""
    return he_sequential([nn.Linear(*pair) for pair in pairwise(widths)], nn.GELU)


def feature_mlp(inputs: int) -> nn.Sequential:
    """The two layers with which each head starts, from object features ``[M, inputs]``."""
    first, gelu, last = mlp(inputs, WIDTH, WIDTH)
    return nn.Sequential(first, nn.GroupNorm(16, WIDTH), gelu, last)


def _zero_mlp(*widths: int) -> nn.Sequential:
    """An `mlp` whose result starts near zero."""
    layers = mlp(*widths)
    nn.init.normal_(layers.get_parameter(f"{len(layers) - 1}.weight"), std=1e-3)
    return layers


class AttentionGuided(ShapeHead):
    """The mean shape, plus a convex blend of the templates' offsets, plus a free correction."""

    def __init__(self, inputs: int, templates: int, outputs: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(*feature_mlp(inputs), nn.Linear(WIDTH, WIDTH))
        self.templates = nn.Parameter(nn.init.xavier_normal_(torch.empty(templates, WIDTH)))
        self.q = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))
        self.k = nn.Linear(WIDTH, WIDTH)
        self.v = nn.Linear(WIDTH, WIDTH)
        self.correction = _zero_mlp(WIDTH, WIDTH, outputs)

    def forward(self, x: Tensor, templates: Tensor) -> Tensor:
        x = self.embed(x)
        shares = (self.q(x) @ self.k(self.templates).T * WIDTH**-0.5).softmax(dim=-1)
        return shares @ templates + self.correction(x + shares @ self.v(self.templates))


class Regression(ShapeHead):
    """An MLP that gives the vertices directly, and starts at the templates' mean."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = _zero_mlp(inputs, WIDTH, WIDTH, outputs)

    @torch.no_grad()
    def set_templates(self, templates: Tensor) -> None:
        self.layers.get_parameter("4.bias").copy_(templates.mean(dim=0))

    def forward(self, x: Tensor, templates: Tensor) -> Tensor:
        return self.layers(x)


def shape_head(inputs: int, config: BaamConfig) -> ShapeHead:
    """The shape head that the config names, for features of `inputs` channels."""
    templates, vertices, _ = config.templates
    outputs = 3 * vertices
    if config.shape_head == "attention":
        return AttentionGuided(inputs, templates, outputs)
    if config.shape_head == "regression":
        return Regression(inputs, outputs)
    sizes = (PCA_SIZE,) if config.shape_head == "pca" else GROUP_SIZES
    return Bases(_zero_mlp(inputs, WIDTH, WIDTH, sum(sizes) + len(sizes)), outputs, sizes)
