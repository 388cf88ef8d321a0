"""Bi-contextual attention (Lee et al., CVPR 2023): objects attend to each other and the scene."""

import torch
from einops import rearrange
from torch import Tensor, nn

import dp_kernels
from diffpillars.errors import InputError
from diffpillars.nn.layers import conv_gn_gelu, valid_mask

TOKENS = 8
WIDTH = 256
HEADS = 8
LAYER_SCALE = 1e-6  # the residual branches' initial gain


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.scale = width**-0.5  # BAAM's is the whole width's, not a head's
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)

    def project(self, queries: Tensor, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k, v = rearrange(self.kv(context), "b n (kv h d) -> kv b h n d", kv=2, h=self.heads)
        return rearrange(self.q(queries), "b n (h d) -> b h n d", h=self.heads), k, v

    def forward(self, queries: Tensor, context: Tensor, counts: Tensor | None = None) -> Tensor:
        qkv = self.project(queries, context)
        mixed = dp_kernels.attention(*qkv, scale=self.scale, key_lengths=counts)
        return self.out(rearrange(mixed, "b h n d -> b n (h d)"))


class BCA(nn.Module):
    """A block of bi-contextual attention, at first nearly a linear map from `inputs` to `width`.

    Objects are ``[B, N, inputs]``, of which image b has the first ``counts[b]``. The other rows may
    hold anything: they give zeros, and take no gradient.
    """

    def __init__(self, inputs: int = WIDTH, width: int = WIDTH, heads: int = HEADS) -> None:
        super().__init__()
        if width % heads:
            raise InputError(f"BCA's {heads} heads must divide its width, got {width}")
        self.embed = nn.Linear(inputs, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.relation = _Attention(width, heads)
        self.scene = _Attention(width, heads)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        self.gains = nn.ParameterList(torch.full((width,), LAYER_SCALE) for _ in range(3))

    def forward(self, objects: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
        """The objects' new features ``[B, N, width]``, given `GlobalTokens` ``[B, g, width]``."""
        z, exists = self._embedded(objects, counts)
        peers = self.norms[0](z)
        y = z + self.gains[0] * self.relation(peers, peers, counts)
        y = y + self.gains[1] * self.scene(self.norms[1](z), self.norms[2](tokens))
        return (y + self.gains[2] * self.mlp(self.norms[3](y))).where(exists, 0)

    def relations(self, objects: Tensor, counts: Tensor) -> Tensor:
        """The share ``[B, N, N]`` of object i's attention that goes to j, averaged over heads."""
        z, exists = self._embedded(objects, counts)
        peers = self.norms[0](z)
        q, k, _ = self.relation.project(peers, peers)
        scores = (q @ k.mT * self.relation.scale).where(exists.mT[:, None], -torch.inf)
        return scores.softmax(dim=-1).mean(dim=1).where(exists, 0)

    def _embedded(self, objects: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        if objects.dim() != 3 or counts.shape != objects.shape[:1]:
            raise InputError(
                f"BCA takes objects [B, N, inputs] and counts [B], got shapes "
                f"{list(objects.shape)} and {list(counts.shape)}"
            )
        exists = valid_mask(counts, objects.shape[1])[..., None]
        return self.embed(objects.where(exists, 0)), exists


class GlobalTokens(nn.Module):
    """Pools a feature map into tokens ``[B, tokens, width]``: groups of channels, not regions."""

    def __init__(self, channels: int, width: int = WIDTH, tokens: int = TOKENS) -> None:
        super().__init__()
        self.convs = nn.Sequential(*conv_gn_gelu(channels, width), *conv_gn_gelu(width, width))
        self.spread = nn.Linear(width, tokens * width)  # as a 1 × 1 convolution before the mean

    def forward(self, features: Tensor) -> Tensor:
        pooled = self.convs(features).mean(dim=(2, 3))
        return self.spread(pooled).unflatten(1, (-1, pooled.shape[1]))
