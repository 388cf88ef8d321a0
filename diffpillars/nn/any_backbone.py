"""Makes any of timm's networks give maps at strides 4 to 32, as a ResNet does by itself."""

import difflib
import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.errors import InputError
from diffpillars.runtime.constants import constant

# The arguments by which timm's transformers accept images of any size.
ANY_SIZE = {"dynamic_img_size": True, "dynamic_img_pad": True, "strict_img_size": False}
PROBE_SIDE = 128


class Description(NamedTuple):
    """How to get some strides' maps from one of timm's networks."""

    options: dict[str, Any]  # of `timm.create_model`
    stages: tuple[int, ...]  # for each stride, the index of its map among those that it gives
    widths: tuple[int, ...]
    mean: tuple[float, ...]  # by which its own weights expect images to be normalised
    std: tuple[float, ...]
    is_resnet: bool
    fixed_size: tuple[int, ...] | None  # if it takes images of one size only
    unused: frozenset[str]  # the parameters that those maps do not depend on


@contextmanager
def on_the_cpu() -> Iterator[None]:
    """Builds real tensors even under the meta device: some of timm's buffers are in no file."""
    with torch.device("cpu"), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield


@cache
def describe(name: str, strides: tuple[int, ...]) -> Description:
    """Builds the network once, and runs it. That leaves torch's random state as it was."""
    if not timm.is_model(name):
        similar = difflib.get_close_matches(name, timm.list_models())
        hint = f": similar names are {', '.join(similar)}" if similar else ""
        raise InputError(f"timm has no network {name!r}{hint}")
    with torch.random.fork_rng([]), on_the_cpu():
        try:
            return _probe(name, strides)
        except (RuntimeError, AssertionError, TypeError) as error:
            raise InputError(f"cannot get feature maps from timm's {name}: {error}") from error


def _probe(name: str, strides: tuple[int, ...]) -> Description:
    with torch.device("meta"):
        whole: Any = timm.create_model(name)
        reductions = [stage["reduction"] for stage in _features(name, {}).feature_info.info]
    accepted = {
        argument
        for kind in type(whole).__mro__
        if "__init__" in vars(kind)
        for argument in inspect.signature(vars(kind)["__init__"]).parameters
    }
    options: dict[str, Any] = {key: x for key, x in ANY_SIZE.items() if key in accepted}
    fixed_size = None
    if whole.pretrained_cfg.get("fixed_input_size") and not options:
        fixed_size = tuple(whole.pretrained_cfg["input_size"][1:])
    indices = _indices(reductions, strides)
    options["out_indices"] = tuple(sorted(set(indices)))
    stages = tuple(map(options["out_indices"].index, indices))

    network = _features(name, options).eval()
    maps = network(torch.zeros(1, 3, *(fixed_size or (PROBE_SIDE, PROBE_SIDE))))
    parameters = {key: p for key, p in network.named_parameters() if p.requires_grad}
    total = torch.stack([each.sum() for each in maps]).sum()
    gradients = torch.autograd.grad(total, [*parameters.values()], allow_unused=True)
    unused = frozenset(key for key, x in zip(parameters, gradients, strict=True) if x is None)
    widths = tuple(network.feature_info.channels()[stage] for stage in stages)
    mean = tuple(whole.pretrained_cfg["mean"])
    std = tuple(whole.pretrained_cfg["std"])
    is_resnet = isinstance(whole, timm.models.ResNet)
    return Description(options, stages, widths, mean, std, is_resnet, fixed_size, unused)


def _features(name: str, options: dict[str, Any]) -> Any:
    return timm.create_model(name, features_only=True, **options)


def _indices(reductions: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The last stage that is nearest to each stride. A ViT's are all alike: its last are taken."""
    count = len(reductions)
    if len(set(reductions)) == 1:
        return [max(index, 0) for index in range(count - len(strides), count)]
    nearest = []
    for stride in strides:
        gaps = [abs(math.log2(reduction / stride)) for reduction in reductions]
        nearest.append(max(index for index in range(count) if gaps[index] == min(gaps)))
    return nearest


class AnyBackbone(nn.Module):
    """Gives a network the input that it was trained on, and resizes its maps to these strides.

    `mean` and `std` are those by which the given images are normalised.
    """

    def __init__(
        self,
        network: Any,
        description: Description,
        strides: Sequence[int],
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        super().__init__()
        self.network = network
        self.strides = strides
        self.stages = description.stages
        self.fixed_size = description.fixed_size
        self.is_channels_last = getattr(network, "output_fmt", "NCHW") == "NHWC"
        self.gains = tuple(std[i] / description.std[i] for i in range(3))
        self.shifts = tuple((mean[i] - description.mean[i]) / description.std[i] for i in range(3))
        for name in description.unused:  # DistributedDataParallel would wait for their gradients
            network.get_parameter(name).requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        gains, shifts = constant((self.gains, self.shifts), images.device)[..., None, None]
        images = images * gains + shifts
        if self.fixed_size:
            images = F.interpolate(images, self.fixed_size, mode="bilinear")
        outputs = self.network(images)
        maps = []
        for index, stride in zip(self.stages, self.strides, strict=True):
            stage = outputs[index]
            if self.is_channels_last:
                stage = stage.movedim(-1, 1)
            size = (height + stride - 1) // stride, (width + stride - 1) // stride
            if stage.shape[2:] != size:
                stage = F.interpolate(stage, size, mode="bilinear")
            maps.append(stage)
        return maps
