"""A small network that guesses which part of CLEVR's view a picture shows, and from where."""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn

from diffpillars.files import ASSETS, read_tensors, reading
from diffpillars.nn.layers import conv_bn_relu
from diffpillars.runtime.precision import no_autocast

FORMAT_VERSION = 1
WEIGHTS = ASSETS / "clevr-camera.safetensors"
SIZE = 64, 96  # the height and width to which every picture is stretched
WIDTHS = 5, 24, 48, 64, 96
# What it predicts: the camera's distance and elevation beyond the nominal ones, the logarithms of
# the picture's width and height over the whole frame's, and its centre's offset in frame widths.
SPREADS = 0.3, 0.025, 0.2, 0.2, 0.1, 0.07


class CameraNetwork(nn.Module):
    """From images ``[B, 3, *SIZE]``, the mean and the standard deviation of each of `SPREADS`."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, width in pairwise(WIDTHS):
            layers.append(conv_bn_relu(nn.Conv2d(inputs, width, 3, 2, 1, bias=False)))
            layers.append(conv_bn_relu(nn.Conv2d(width, width, 3, 1, 1, bias=False)))
        self.convs = nn.Sequential(*layers)
        cells = SIZE[0] * SIZE[1] // 4 ** (len(WIDTHS) - 1)
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(WIDTHS[-1] * cells, 128), nn.SiLU())
        self.head = nn.Linear(128, 2 * len(SPREADS))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        ramps = torch.meshgrid(*(torch.linspace(-1, 1, side) for side in SIZE), indexing="ij")
        places = torch.stack(ramps).expand(len(images), -1, -1, -1)
        x = torch.cat([8 * (images - 0.45), places], dim=1)
        x = self.hidden(self.convs(x.contiguous(memory_format=torch.channels_last)))
        with no_autocast(x.device):
            mean, log_std = self.head(x.float()).chunk(2, dim=1)
        return mean * torch.tensor(SPREADS), log_std.exp() * torch.tensor(SPREADS)


@cache
@torch.inference_mode(False)
def bundled_network() -> CameraNetwork:
    """On the CPU, and in evaluation mode."""
    with torch.device("meta"):
        network = CameraNetwork().eval().requires_grad_(False)
    with reading(WEIGHTS, "camera network"):
        network.load_state_dict(read_tensors(WEIGHTS, FORMAT_VERSION)[0], assign=True)
    return network.float()
