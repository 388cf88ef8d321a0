"""MonoFlex's nine heads. Two of them also fuse the features along the image's border."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffpillars.models.detectors.monoflex.border import Ring
from diffpillars.nn.gather import gather_rows
from diffpillars.nn.layers import LinearFP32

PEAK_PRIOR = -4.6  # a probability of 0.01
BINS = 4
KEYPOINTS = 10


class HeadOutputs(NamedTuple):
    """What eight of the heads predict at N cells, as tensors ``[B, N, ...]``, in cells."""

    box_2d: Tensor  # 4: to the left, top, right and bottom, before ReLU
    offset: Tensor  # 2: to the projected 3D centre
    keypoints: Tensor  # 20: to the eight corners, the bottom's centre and the top's
    keypoint_log_sigma: Tensor  # 3: of the centre line's depth, and of the two diagonals'
    size: Tensor  # 3: the log of its ratio to the class's usual size
    heading: Tensor  # 16: two logits for each bin, and then a sine and a cosine for each
    depth: Tensor  # 1: minus the log of the direct depth
    depth_log_sigma: Tensor  # 1


def _output(width: int, biases: Sequence[float]) -> LinearFP32:
    layer = LinearFP32(width, len(biases))
    nn.init.normal_(layer.weight, std=1e-3)
    layer.bias = nn.Parameter(torch.tensor(biases, dtype=torch.float32))
    return layer


class EdgeFusion(nn.Module):
    """Reads the border's features as one strip, and adds what it finds to the outputs there."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3, padding=1, padding_mode="replicate", bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.output = _output(width, [0] * outputs)

    def forward(self, hidden: Tensor, out: Tensor, ring: Ring) -> Tensor:
        strip = self.norm(self.conv(gather_rows(hidden, ring.indices).mT)).mT
        added = self.output(strip) * ring.is_first_lap[..., None]
        return out.scatter_add(1, ring.indices[..., None].expand_as(added), added)


class Head(nn.Module):
    """A 3 × 3 convolution and a linear output, with `EdgeFusion` if it `fuses`."""

    def __init__(self, inputs: int, width: int, biases: Sequence[float], fuses: bool) -> None:
        """`biases` are the values near which its outputs start."""
        super().__init__()
        conv = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
        self.hidden = nn.Sequential(conv, nn.BatchNorm2d(width), nn.LeakyReLU())
        self.output = _output(width, biases)
        self.edge = EdgeFusion(width, len(biases)) if fuses else None

    def forward(self, features: Tensor, ring: Ring, indices: Tensor | None = None) -> Tensor:
        """The outputs ``[B, H·W, C]``, or ``[B, N, C]`` at these `indices` of the flattened map."""
        hidden = self.hidden(features).movedim(1, -1).flatten(1, 2)
        if indices is not None and not self.edge:
            return self.output(gather_rows(hidden, indices))
        out = self.output(hidden)
        if self.edge:
            out = self.edge(hidden, out, ring)
        return out if indices is None else gather_rows(out, indices)


class BoxHeads(nn.ModuleDict):
    """A head for each field of `HeadOutputs`."""

    def __init__(self, inputs: int, width: int, depth_bias: float) -> None:
        biases: dict[str, Sequence[float]] = {
            "box_2d": [1] * 4,  # a side at 0 would get no gradient
            "offset": [0] * 2,
            "keypoints": [0] * 2 * KEYPOINTS,
            "keypoint_log_sigma": [0] * 3,
            "size": [0] * 3,
            "heading": [0, 0] * BINS + [0, 1] * BINS,
            "depth": [depth_bias],
            "depth_log_sigma": [0],
        }
        super().__init__()
        for name, values in biases.items():
            self[name] = Head(inputs, width, values, fuses=name == "offset")

    def forward(self, features: Tensor, ring: Ring, cells: Tensor) -> HeadOutputs:
        indices = cells[..., 1] * features.shape[3] + cells[..., 0]
        return HeadOutputs(**{name: head(features, ring, indices) for name, head in self.items()})
