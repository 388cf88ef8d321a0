"""The feature pyramid network (Lin et al., CVPR 2017), on torchvision's."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F


class FPN(nn.Module):
    """A feature pyramid of `levels` maps, each of `width` channels and half the size of the last.

    Args:
        widths: The channels of the input maps, finest first. Each becomes a level.
        batch_norm: Whether BatchNorm follows the convolutions of those levels.
        learned_extras: Whether each further level is a strided convolution of the last, as in
            RetinaNet. If not, it subsamples the last, as in Faster R-CNN.
    """

    def __init__(
        self,
        widths: Sequence[int],
        width: int,
        levels: int,
        *,
        batch_norm: bool = False,
        learned_extras: bool = False,
    ) -> None:
        from torchvision.ops import FeaturePyramidNetwork  # slow to import

        super().__init__()
        self.levels = levels
        norm = nn.BatchNorm2d if batch_norm else None
        self.fpn = FeaturePyramidNetwork(list(widths), width, norm_layer=norm)
        self.extras = nn.ModuleList()
        if learned_extras:
            self.extras.extend(nn.Conv2d(width, width, 3, 2, 1) for _ in range(len(widths), levels))

    def forward(self, stages: Sequence[Tensor]) -> list[Tensor]:
        maps = list(self.fpn({str(i): x for i, x in enumerate(stages)}).values())
        for i, conv in enumerate(self.extras):
            maps.append(conv(maps[-1] if i == 0 else maps[-1].relu()))
        while len(maps) < self.levels:
            maps.append(F.max_pool2d(maps[-1], 1, 2))
        return maps
