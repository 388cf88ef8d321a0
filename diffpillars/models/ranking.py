"""Picks the best scores in a way that TensorRT can run once the model is exported."""

import math

import torch
from torch import Tensor

TOP_K_LIMIT = 3840  # the most values that one TopK returns in TensorRT


def best_indices(scores: Tensor, count: int) -> Tensor:
    """The indices of the best `count` of the finite scores ``[B, N]``, or of all, best first."""
    count = min(count, scores.shape[1])
    if count <= TOP_K_LIMIT or not torch.onnx.is_in_onnx_export():
        return scores.topk(count).indices
    parts = []
    for taken in range(0, count, TOP_K_LIMIT):
        parts.append(scores.topk(min(TOP_K_LIMIT, count - taken)).indices)
        scores = scores.scatter(1, parts[-1], -math.inf)
    return torch.cat(parts, dim=1)
