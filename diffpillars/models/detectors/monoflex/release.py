"""Imports the checkpoint of zhangyp15/MonoFlex."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffpillars.models.base import Model
from diffpillars.models.detectors.monoflex.heads import HeadOutputs
from diffpillars.models.detectors.monoflex.model import MonoFlex
from diffpillars.models.detectors.monoflex.presets import kitti_monoflex
from diffpillars.models.releases import Release, refuse_sampling, translated

PEAKS = 50  # the number that the release reads in an image
ABN_EPSILON = 1e-5  # InPlaceABN scales by |weight| + this
KEYPOINTS = [0, 3, 2, 1, 4, 7, 6, 5, 8, 9]  # each of ours among the release's, which go clockwise
SIDES = [0, 2, 1]  # each of ours among the release's length, height and width
HEADS = {name: i for i, name in enumerate(HeadOutputs._fields)}
NECK = {
    "project.0.shifts": "proj_{}.conv.conv_offset_mask",
    "project.0": "proj_{}.conv",
    "project.1": "proj_{}.actf.0",
    "upsample": "up_{}",
    "fuse.0.shifts": "node_{}.conv.conv_offset_mask",
    "fuse.0": "node_{}.conv",
    "fuse.1": "node_{}.actf.0",
}
EDGE = {"conv": 0, "norm": 1, "output": 3}
NAMES = (  # from our layers to the release's
    (r"backbone\.", "backbone.base."),
    (
        r"neck\.passes\.(\d)\.(\d)\.(.+)",
        lambda m: f"backbone.dla_up.ida_{m[1]}.{NECK[m[3]].format(int(m[2]) + 1)}",
    ),
    (
        r"neck\.last_pass\.(\d)\.(.+)",
        lambda m: f"backbone.ida_up.{NECK[m[2]].format(int(m[1]) + 1)}",
    ),
    (
        r"(?:heads\.)?(\w+)\.edge\.(\w+)",
        lambda m: f"heads.predictor.trunc_{m[1]}_conv.{EDGE[m[2]]}",
    ),
    (r"heatmap\.hidden", "heads.predictor.class_head"),
    (r"heatmap\.output", "heads.predictor.class_head.2"),
    (r"heads\.(\w+)\.hidden", lambda m: f"heads.predictor.reg_features.{HEADS[m[1]]}"),
    (r"heads\.(\w+)\.output", lambda m: f"heads.predictor.reg_heads.{HEADS[m[1]]}"),
)
# The ImageNet classifier, and two shortcuts whose results DLA-34 computes and throws away.
UNUSED = r"backbone\.base\.(fc|level[34]\.project)\."


def import_release(release: Release, sampling: str | None) -> Model[Any]:
    """A MonoFlex with a checkpoint's tensors."""
    refuse_sampling(sampling)
    release.discard(UNUSED)
    with torch.device("meta"):
        model = MonoFlex(replace(kitti_monoflex().model, max_objects=PEAKS))
    return release.fill(model, partial(_converted, release))


def _converted(release: Release, name: str, shape: torch.Size) -> Tensor:
    """Our tensor of this name and shape."""
    own, _, kind = name.rpartition(".")
    layer = translated(own, NAMES)
    if own.endswith("output"):
        return _output(release, own, layer, kind, shape)
    tensor = release.take(f"{layer}.{kind}", *shape)
    if re.fullmatch(r"neck.*(project|fuse)\.0\.weight", name):
        return tensor / 2  # our modulation is twice the release's
    if name.endswith("hidden.1.weight"):
        return tensor.abs() + ABN_EPSILON
    if kind == "running_mean" and (norm := re.fullmatch(r"(neck.*\.)1|(.*edge\.)norm", own)):
        conv = translated(f"{norm[1]}0" if norm[1] else f"{norm[2]}conv", NAMES)
        return tensor - release.take(f"{conv}.bias", *shape)  # our convolution has none
    return tensor


def _output(release: Release, own: str, layer: str, kind: str, shape: torch.Size) -> Tensor:
    """Our weight or bias of a head's last layer, which we call `own` and the release `layer`.

    Our linear layers are 1 × 1 convolutions there, and the heading's is two of them.
    """
    parts = [layer]
    if "reg_heads" in layer:
        parts = [f"{layer}.{i}" for i in range(2 if "heading" in own else 1)]
    kernel: tuple[int, ...] = ()
    if kind == "weight":
        kernel = (1,) if "edge" in own else (1, 1)
    part_shape = shape[0] // len(parts), *shape[1:], *kernel
    tensor = torch.cat([release.take(f"{part}.{kind}", *part_shape) for part in parts]).view(shape)
    if own == "heads.keypoints.output":
        return tensor.unflatten(0, (-1, 2))[KEYPOINTS].flatten(0, 1)
    return tensor[SIDES] if own == "heads.size.output" else tensor


IMPORTERS = {"monoflex": import_release}
