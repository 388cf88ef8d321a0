"""timm's ImageNet networks, as feature maps from stride 4 on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from diffpillars.errors import InputError, require_range
from diffpillars.nn.deformable import make_deformable
from diffpillars.nn.steerable import ScaleEquivariant
from diffpillars.runtime.constants import constant

if TYPE_CHECKING:  # it imports timm, which is slow
    from diffpillars.nn.any_backbone import Description

STRIDE = 4  # of the first map. Its cell i is centred on pixel 4·i
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
TAGS = {  # the presets' networks, and their weights
    "res2net101": "res2net101_26w_4s.in1k",
    "resnet18": "resnet18.a1_in1k",
    "resnet101": "resnet101.a1_in1k",
    "dla34": "dla34.in1k",
}
# The modules after which a scale-equivariant network takes the maximum over its scales.
RESNET_SCALE_POOLS = "maxpool", "layer1", "layer2", "layer3", "layer4"
DLA_SCALE_POOLS = (
    *("base_layer", "level0", "level1", "level2"),
    *("level3.tree1", "level3.tree2", "level4.tree1", "level4.tree2", "level5"),
)


@dataclass(frozen=True)
class BackboneConfig:
    """Which of timm's networks is the backbone, and how it is changed."""

    name: str
    """Any of timm's networks that gives feature maps, such as resnet50, convnext_tiny or
    vit_small_patch14_dinov2, with any tag of its weights, as in resnet50.tv_in1k."""
    stages: int = 4
    """How many of the stages at strides 4, 8, 16 and 32 to use."""
    dilated: bool = False
    """A ResNet's later stages stay at stride 8, as in DeepLabv3. DLA-34 has no such form."""
    equivariant: bool = False
    """Use DEVIANT's scale-equivariant convolutions."""
    deformable: bool = False
    """A ResNet's last two stages get modulated deformable convolutions."""
    frozen: bool = False
    """A ResNet's stem and first stage do not learn."""

    def __post_init__(self) -> None:
        require_range(self, 2, 4, "stages")
        if [self.dilated, self.equivariant, self.deformable].count(True) > 1:
            raise InputError("a backbone can be only one of dilated, equivariant and deformable")
        if self.name == "dla34" and (self.deformable or self.frozen):
            raise InputError("deformable and frozen are for the ResNets, not for dla34")

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(STRIDE * 2**i for i in range(self.stages))

    @property
    def widths(self) -> tuple[int, ...]:
        """The channels of each stage's map."""
        if self.name not in TAGS:
            return self._description().widths
        first = 256 if self.name.endswith("101") else 64
        return tuple(first * 2**i for i in range(self.stages))

    def build(self) -> nn.Module:
        """The network, with random weights. It maps normalised images to a list of maps."""
        if self.name in TAGS:
            return self._changed(self._timm(pretrained=False))
        from diffpillars.nn.any_backbone import AnyBackbone, on_the_cpu

        description = self._description()
        with on_the_cpu():
            network = self._changed(self._timm(pretrained=False))
        is_usual = (description.mean, description.std) == (IMAGENET_MEAN, IMAGENET_STD)
        if description.is_resnet and is_usual:
            return network
        strides = [min(stride, 8) if self.dilated else stride for stride in self.strides]
        return AnyBackbone(network, description, strides, IMAGENET_MEAN, IMAGENET_STD)

    def _description(self) -> "Description":
        from diffpillars.nn.any_backbone import describe

        description = describe(self.name, self.strides)
        for change in ("dilated", "equivariant", "deformable", "frozen"):
            if getattr(self, change) and not description.is_resnet:
                raise InputError(f"only a ResNet can be {change}, so turn that off for {self.name}")
        return description

    def _changed(self, network: nn.Module) -> nn.Module:
        from timm.utils import freeze  # slow to import

        if self.deformable:
            for stage in (self.stages - 1, self.stages):
                make_deformable(network.get_submodule(f"layer{stage}"))
        if self.frozen:
            freeze(network, ["conv1", "bn1", "layer1"])
        pools = DLA_SCALE_POOLS if self.name == "dla34" else RESNET_SCALE_POOLS
        return ScaleEquivariant(network, pools) if self.equivariant else network

    def load_imagenet(self, network: nn.Module) -> None:
        """Fetches timm's weights from the Hugging Face Hub, or its local cache."""
        from diffpillars.nn.any_backbone import AnyBackbone

        try:
            weights = self._timm(pretrained=True).state_dict()
        except (OSError, RuntimeError) as error:  # the latter if timm has no weights for it
            name = TAGS.get(self.name, self.name)
            raise InputError(
                f"cannot fetch timm/{name} ({error}); --no-imagenet trains without it"
            ) from error
        if isinstance(network, AnyBackbone):
            network = network.network
        if isinstance(network, ScaleEquivariant):
            network = network.plain
        network.load_state_dict(network.state_dict() | weights)  # offsets stay at zero

    def _timm(self, pretrained: bool) -> nn.Module:
        import timm

        if self.name not in TAGS:
            options = dict(self._description().options)
            if self.dilated:
                options["output_stride"] = 8
            return timm.create_model(self.name, pretrained, features_only=True, **options)
        first = 2 if self.name == "dla34" else 1
        return timm.create_model(
            TAGS[self.name],
            pretrained,
            features_only=True,
            out_indices=tuple(range(first, first + self.stages)),
            output_stride=8 if self.dilated and self.name != "dla34" else 32,
        )


def imagenet_normalize(images: Tensor) -> Tensor:
    """Normalises sRGB ``[B, 3, H, W]`` in [0, 1] by ImageNet's mean and standard deviation."""
    mean, std = constant((IMAGENET_MEAN, IMAGENET_STD), images.device)[..., None, None]
    return ((images - mean) / std).to(memory_format=torch.channels_last)
