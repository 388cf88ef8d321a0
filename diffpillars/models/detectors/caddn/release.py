"""Imports the checkpoints of CaDDN, from OpenPCDet or from its authors' own repository."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffpillars.models.base import Model
from diffpillars.models.detectors.caddn.anchors import ROTATIONS
from diffpillars.models.detectors.caddn.model import CaDDN
from diffpillars.models.detectors.caddn.presets import kitti_caddn
from diffpillars.models.releases import Release, translated

CANDIDATES = 4096  # the boxes that enter the release's NMS
KEPT = 500  # the boxes that leave it
DEEPLAB = "vfe.ffn.ddn.model"
ASPP = f"{DEEPLAB}.classifier.0"
BRANCHES = [1, 2, 3, 0, 4]  # each of ours among the release's, whose 1 × 1 branch is the first
NAMES = (  # from ours to the release's
    (r"encoder\.backbone", f"{DEEPLAB}.backbone"),
    (r"encoder\.reduce\.0", "vfe.ffn.channel_reduce.conv"),
    (r"encoder\.feature_norm", "vfe.ffn.channel_reduce.bn"),
    (r"encoder\.depth\.branches\.(\d)", lambda m: f"{ASPP}.convs.{BRANCHES[int(m[1])]}"),
    (r"encoder\.depth\.pooled", f"{ASPP}.convs.4"),
    (r"encoder\.depth\.project", f"{ASPP}.project"),
    (r"encoder\.depth\.refine", f"{DEEPLAB}.classifier"),
    (r"encoder\.depth\.head", f"{DEEPLAB}.classifier.4"),
    (r"encoder\.collapse", "map_to_bev_module.block.conv"),
    (r"encoder\.bev_norm", "map_to_bev_module.block.bn"),
    (  # the release's stage is one list: a padding, then three layers for each convolution
        r"backbone\.stages\.(\d)\.(\d+)\.(\d)",
        lambda m: f"backbone_2d.blocks.{m[1]}.{1 + 3 * int(m[2]) + int(m[3])}",
    ),
    (r"backbone\.upsample", "backbone_2d.deblocks"),
)
HEADS = "conv_cls", "conv_box", "conv_dir_cls"
# A step counter, and an auxiliary head that torchvision's DeepLabv3 may bring. Neither is read.
UNUSED = rf"global_step$|{DEEPLAB}\.aux_classifier\."


def import_release(release: Release, sampling: str | None) -> Model[Any]:
    """A CaDDN with a checkpoint's tensors, which samples the frustum as `sampling` says."""
    if sampling not in (None, "2021", "aligned"):
        raise ValueError(f'sampling must be "2021" or "aligned", got {sampling!r}')
    config = kitti_caddn().model
    encoder = replace(config.encoder, sampling=sampling or "2021")
    with torch.device("meta"):
        model = CaDDN(replace(config, encoder=encoder, candidates=CANDIDATES, max_objects=KEPT))
    release.without_in_names(r"^ffe\.", "vfe.ffn.")  # the authors' name for the image branch
    release.discard(UNUSED)
    return release.fill(model, partial(_converted, release, model))


def _converted(release: Release, model: CaDDN, name: str, shape: torch.Size) -> Tensor:
    """Our tensor of this name and shape."""
    kernel = (1, 1) if len(shape) == 2 else ()  # our linear layers are 1 × 1 convolutions there
    if name.startswith("head."):  # ours is one layer, grouped by anchor
        anchors = ROTATIONS * len(model.classes)
        kind = name.removeprefix("head.")
        parts = [
            release.take(f"dense_head.{head}.{kind}", anchors * count, *shape[1:], *kernel)
            for head, count in zip(HEADS, model.outputs, strict=True)
        ]
        return torch.cat([part.unflatten(0, (anchors, -1)) for part in parts], dim=1).view(shape)
    tensor = release.take(translated(name, NAMES), *shape, *kernel).view(shape)
    if name == "encoder.depth.project.0.weight":
        return tensor.unflatten(1, (len(BRANCHES), -1))[:, BRANCHES].flatten(1, 2)
    return tensor


IMPORTERS = {"caddn": import_release}
