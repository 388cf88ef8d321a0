"""What the two stages of a RoI detector predict."""

from typing import NamedTuple

from torch import Tensor

from diffpillars.models.detectors.roi.depth import DecoupledOutput, Estimate, ProjectedOutput
from diffpillars.models.detectors.roi.rois import Rois


class DenseOutputs(NamedTuple):
    """The maps of the first stage."""

    features: Tensor  # the neck's
    coarse: Tensor  # the backbone's last map
    heatmap: Tensor  # [B, H, W, classes], as logits
    offset_2d: Tensor  # [B, H, W, 2]
    size_2d: Tensor  # [B, H, W, 2]


class HeadOutputs(NamedTuple):
    """The heads' outputs for each object, as tensors ``[B, N, ...]``."""

    rois: Rois
    offset_2d: Tensor
    size_2d: Tensor
    offset_3d: Tensor
    size_3d: Tensor
    height: Estimate  # of the 3D box, in metres
    bins: Tensor  # a logit for each bin of the heading
    residuals: Tensor  # radians from each bin's middle
    depth: ProjectedOutput | DecoupledOutput
