"""A data set and two models as a user would write them, with only the package's public names."""

import random
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional as F

import dp_kernels
from diffpillars import Camera, Instances, Model, Objective, Sample, Stretch

CAMERA = Camera.look_at((0, -5, 6), focal=48, width=48, height=32)


class Crates(torch.utils.data.Dataset):
    """One white crate on black. With `noise`, every read draws from each global generator."""

    def __init__(self, count, seed=0, noise=0.0):
        self.places = torch.rand(count, 2, generator=torch.Generator().manual_seed(seed)) * 3 - 1.5
        self.noise = noise

    def __len__(self):
        return len(self.places)

    def __getitem__(self, index):
        boxes = torch.tensor([[*self.places[index], 0.75, 2, 2, 1.5, 0]])
        colors = torch.ones(1, 1, 3), torch.zeros(1, 3)
        drawn = dp_kernels.rasterize_pillars(
            boxes[None], *colors, CAMERA.projection()[None], (32, 48)
        )
        image = drawn.image[0] * (1 - self.noise * random.random() * torch.rand(3, 32, 48))
        return Sample(image, CAMERA, Instances(boxes, torch.tensor([0])), ("crate",))


@dataclass(frozen=True)
class FinderConfig:
    width: int = 64


class CrateFinder(Model[FinderConfig]):
    schema, classes = FinderConfig, ("crate",)

    def __init__(self, config=FinderConfig()):
        super().__init__(config)
        self.conv, self.norm = nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4)
        self.head = nn.Sequential(
            nn.Linear(384, config.width), nn.ReLU(), nn.Linear(config.width, 2)
        )
        self.register_buffer("rest", torch.tensor([0.75, 2, 2, 1.5, 0]), persistent=False)

    def forward(self, images):
        features = self.norm(self.conv(images)).relu()
        return self.head(features.view(len(images), -1)).float()  # which channels-last would break

    def losses(self, batch, progress):
        return {"place": F.mse_loss(self(batch.images), batch.instances.boxes[:, 0, :2])}

    def predict(self, images, projections):
        boxes = torch.cat([self(images), self.rest.expand(len(images), -1)], dim=1)[:, None]
        return boxes, torch.zeros_like(boxes[..., 0], dtype=torch.int64), boxes[..., 0] ** 0


class TinyGan(Model):
    """It has two optimisers, an R1 penalty, no config and no detector."""

    input_transform = Stretch(width=8, height=8)

    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3 * 8 * 8))
        self.discriminator = nn.Sequential(nn.Linear(3 * 8 * 8, 16), nn.SiLU(), nn.Linear(16, 1))

    def objectives(self, training):
        return {
            "discriminator": Objective(self.discriminator, self.discriminator_losses, training),
            "generator": Objective(
                self.generator, self.generator_losses, replace(training, betas=(0.0, 0.99))
            ),
        }

    def fakes(self, count):
        return self.generator(torch.randn(count, 4, device=self.device)).sigmoid()

    def discriminator_losses(self, batch, progress):
        real = batch.images.flatten(1).requires_grad_()
        logits, fooled = (
            self.discriminator(real),
            self.discriminator(self.fakes(len(real)).detach()),
        )
        (slope,) = torch.autograd.grad(logits.sum(), real, create_graph=True)
        adversarial = (F.softplus(-logits) + F.softplus(fooled)).mean()
        return {"adversarial": adversarial, "r1": slope.square().sum(dim=1).mean()}

    def generator_losses(self, batch, progress):
        return {
            "adversarial": F.softplus(-self.discriminator(self.fakes(len(batch.images)))).mean()
        }
