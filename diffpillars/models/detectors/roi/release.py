"""Imports the checkpoints of SuperMHP/GUPNet, abhi1kumar/DEVIANT and SPengLiang/DID-M3D."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.models.base import Model
from diffpillars.models.detectors.roi.coding import HEADING_BINS
from diffpillars.models.detectors.roi.config import RoiConfig
from diffpillars.models.detectors.roi.model import RoiDetector
from diffpillars.models.detectors.roi.presets import PRESETS
from diffpillars.models.releases import Release, refuse_sampling, translated
from diffpillars.nn.steerable import SCALES, steered

PEAKS = 50  # the number that the releases read in an image
CLASSES = [1, 0, 2]  # each of ours among the releases' Pedestrian, Car, Cyclist
BINS = [(-k - 3) % HEADING_BINS for k in range(HEADING_BINS)]  # our heading is −alpha − 90°
NECK = {"project": "proj", "upsample": "up", "fuse": "node"}
LAYERS = {None: "", "0.": "conv.", "1.": "bn."}
NAMES = (  # from ours to the releases'
    (r"backbone\.plain\.", "backbone."),
    (
        r"neck\.passes\.(\d)\.(\d)\.(\w+)\.(\d\.)?",
        lambda m: f"feat_up.ida_{m[1]}.{NECK[m[3]]}_{int(m[2]) + 1}.{LAYERS[m[4]]}",
    ),
    (r"(heatmap|offset_2d|size_2d)\.3", r"\1.2"),
    (r"(offset_3d|size_3d|heading)\.0", r"\1"),
    (r"(offset_3d|size_3d|heading)\.1", r"\1.4"),
    (r"depth\.pool", "depth"),
    (r"depth\.bias", "depth.4"),
    (
        r"depth\.(vis|att)[a-z]+(_log_variance)?\.(\d)",
        lambda m: f"{m[1]}_depth{'_uncer' if m[2] else ''}.{min(int(m[3]), 2)}",
    ),
)
# The ImageNet classifier, and two shortcuts whose results DLA-34 computes and throws away.
UNUSED = r"backbone\.(fc|level[34]\.project)\."


def import_release(preset: str, release: Release, sampling: str | None) -> Model[Any]:
    """The model of this preset with a checkpoint's tensors."""
    refuse_sampling(sampling)
    release.without_in_names(r"extra\d\.").discard(UNUSED)
    sizes = release.take("mean_size", 3, 3)[CLASSES].flip(1)  # the releases' are h, w, l
    config = replace(PRESETS[preset]().model, max_objects=PEAKS, task_periods=0)
    if not torch.equal(sizes.float(), torch.tensor(config.sizes)):
        config = replace(config, sizes=tuple(map(tuple, sizes.tolist())))
    with torch.device("meta"):
        model = RoiDetector(config)
    return release.fill(model, partial(_converted, release, config))


def _converted(release: Release, config: RoiConfig, name: str, shape: torch.Size) -> Tensor:
    """Our tensor of this name and shape."""
    name = translated(name, NAMES)
    layer, _, kind = name.rpartition(".")
    is_spatial = len(shape) == 4 and shape[2] > 1
    if config.backbone.equivariant and name.startswith("backbone") and is_spatial:
        return _taps(release, layer, shape)

    lacks_row = layer == "size_3d.4" and config.depth_head == "decoupled"  # GUPNet's variance
    rows = shape[0] - 1 if lacks_row else shape[0]
    columns = shape[1:]
    if len(columns) == 1:  # our linear layers are 1 × 1 convolutions there
        tensor = release.take(name, rows, *columns, 1, 1).flatten(1)
    else:
        tensor = release.take(name, rows, *columns)

    if layer == "heatmap.2":
        return tensor[CLASSES]
    if layer == "size_3d.4":
        log_variance = torch.zeros_like(tensor[:1]) if lacks_row else tensor[3:]
        return torch.cat([tensor[:3].flip(0), log_variance])
    if layer == "heading.4":
        return torch.cat([tensor[BINS], -tensor[HEADING_BINS:][BINS]])
    if columns[:1] == (config.backbone.widths[0] + 2 + len(CLASSES),):  # it reads a RoI's class
        return torch.cat([tensor[:, :-3], tensor[:, -3:][:, CLASSES]], dim=1)
    if kind == "running_mean" and (head := re.fullmatch(r"(\w+)\.1", layer)):
        return tensor - release.take(f"{head[1]}.0.bias", *shape)  # our convolution has none
    return tensor


def _taps(release: Release, layer: str, shape: torch.Size) -> Tensor:
    """A `SteerableConv`'s weight, from DEVIANT's coefficients and its basis at every scale."""
    outputs, inputs, size, _ = shape
    spans = () if re.search(r"base_layer|level[01]", layer) else (1,)
    weight = release.take(f"{layer}.weight", outputs, inputs, *spans, size**2).double()
    basis = release.take(f"{layer}.basis", size**2, len(SCALES), size + 2, size + 2).double()
    middle = F.pad(basis[:, 0], [-1] * 4)
    error = steered(middle[:, None])[:, :, 0].transpose(0, 1) - basis
    if (error.abs().amax(dim=(1, 2, 3)) > 1e-3 * basis.abs().amax(dim=(1, 2, 3))).any():
        raise ValueError(f"its tensor {layer}.basis is not DEVIANT's for the scales {SCALES}")
    return (weight.reshape(outputs, inputs, -1) @ middle.flatten(1)).view(shape)


IMPORTERS = {
    name: partial(import_release, f"kitti-{name}") for name in ("gupnet", "deviant", "did-m3d")
}
