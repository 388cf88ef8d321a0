"""The interface of a shape head, and the head that blends groups of templates."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

GROUP_SIZES = 10, 8, 5, 5  # GSNet's numbers of directions, here from the largest group down


class ShapeHead(nn.Module):
    """Maps features ``[M, inputs]`` and templates ``[T, 3·V]`` to meshes ``[M, 3·V]``."""

    def set_templates(self, templates: Tensor) -> None:
        """Computes whatever the head derives from the templates, before training."""


class Bases(ShapeHead):
    """A soft choice among groups of templates, each with its mean and principal directions.

    One group makes the PCA-basis head, and four make GSNet's divide-and-conquer. `layers` maps the
    features to each group's coefficients, whose numbers are `sizes`, and then a logit for each.
    """

    means: Tensor
    bases: Tensor  # each direction is one standard deviation long

    def __init__(self, layers: nn.Module, outputs: int, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.sizes = sizes
        self.layers = layers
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
