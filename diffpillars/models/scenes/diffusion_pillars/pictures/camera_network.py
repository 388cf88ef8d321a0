"""A small network that guesses from where a picture shows CLEVR, which part, and in what tones."""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from diffpillars.files import ASSETS, read_tensors, reading
from diffpillars.images import Size, resize
from diffpillars.models.scenes.diffusion_pillars.pictures.tone import FLOOR_GRAY
from diffpillars.nn.layers import conv_bn_relu
from diffpillars.runtime.precision import no_autocast

FORMAT_VERSION = 2
WEIGHTS = ASSETS / "clevr-camera.safetensors"
SIZE = Size(64, 96)  # to which every picture is stretched
WIDTHS = 5, 24, 48, 64, 96
HIDDEN = 160

# What it predicts, and the usual spread of each.
POSE = slice(0, 3)  # the camera's distance, elevation and azimuth beyond the nominal ones
SIDES = slice(3, 5)  # the logarithms of the picture's width and height over the whole frame's
OFFSET = slice(5, 7)  # of the picture's centre, in frame widths
TONE = slice(7, 12)  # the parameters of its tone curve
SPREADS = 0.5, 0.05, 0.3, 0.3, 0.3, 0.1, 0.07, 0.1, 0.03, 0.03, 0.15, 0.15
LEAST_STD = 0.03  # in spreads
MAX_SPREADS = 8  # which bounds its guesses about pictures of other things


class Hunch(NamedTuple):
    """The network's outputs for one picture."""

    mean: np.ndarray
    std: np.ndarray


class CameraNetwork(nn.Module):
    """From images ``[B, 3, *SIZE]``, the mean and the standard deviation of each of `SPREADS`."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, width in pairwise(WIDTHS):
            layers.append(conv_bn_relu(nn.Conv2d(inputs, width, 3, 2, 1, bias=False)))
            layers.append(conv_bn_relu(nn.Conv2d(width, width, 3, 1, 1, bias=False)))
        cells = SIZE[0] * SIZE[1] // 4 ** (len(WIDTHS) - 1)
        self.convs = nn.Sequential(*layers, nn.Flatten(), nn.Linear(WIDTHS[-1] * cells, HIDDEN))
        self.exposure = nn.Linear(3, HIDDEN)
        self.head = nn.Sequential(
            nn.LayerNorm(HIDDEN),
            nn.SiLU(),
            nn.Linear(HIDDEN, HIDDEN),
            nn.SiLU(),
            nn.Linear(HIDDEN, 2 * len(SPREADS)),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # The convolutions see every picture at one exposure, which would swamp the floor's shading.
        floor = images[..., ::4, ::4].flatten(2).median(dim=2).values.clamp(min=0.05)
        shading = 4 * (images / floor[..., None, None] - 1)
        ramps = torch.meshgrid(*(torch.linspace(-1, 1, side) for side in SIZE), indexing="ij")
        places = torch.stack(ramps).expand(len(images), -1, -1, -1)
        x = torch.cat([shading, places], dim=1)
        x = self.convs(x.contiguous(memory_format=torch.channels_last))
        with no_autocast(x.device):
            x = x.float() + self.exposure(10 * (floor / FLOOR_GRAY).log())
            mean, log_std = self.head(x).chunk(2, dim=1)
        spreads = torch.tensor(SPREADS)
        return mean * spreads, (LEAST_STD + log_std.exp()) * spreads


@torch.no_grad()
def hunch_about(image: Tensor) -> Hunch:
    """What the bundled network makes of an image ``[3, H, W]`` on any device."""
    with torch.autocast("cpu", enabled=False):
        outputs = bundled_network()(resize(image, SIZE).cpu()[None])
    mean, std = (x[0].double().numpy() for x in outputs)
    most = MAX_SPREADS * np.array(SPREADS)
    return Hunch(mean.clip(-most, most), std.clip(max=most))


@cache
@torch.inference_mode(False)
def bundled_network() -> CameraNetwork:
    """On the CPU, and in evaluation mode."""
    with torch.device("meta"):
        network = CameraNetwork().eval().requires_grad_(False)
    with reading(WEIGHTS, "camera network"):
        network.load_state_dict(read_tensors(WEIGHTS, FORMAT_VERSION)[0], assign=True)
    return network.float()
