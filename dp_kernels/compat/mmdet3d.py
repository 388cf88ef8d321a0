"""mmdetection3d's `circle_nms`, without numba."""

import math

import numpy as np
import torch

from dp_kernels import batched_nms_circle

__all__ = ["circle_nms"]


def circle_nms(dets: np.ndarray, thresh: float, post_max_size: int = 83) -> list[int]:
    """Returns the indices of up to `post_max_size` kept rows of `dets`, each (x, y, score).

    A row is dropped if its **squared** distance from a kept one is at most `thresh`.
    """
    rows = np.asarray(dets)
    if rows.ndim != 2 or rows.shape[1] < 3:
        raise ValueError(f"circle_nms: dets must have shape [N, 3], got {list(rows.shape)}")
    if not thresh >= 0:
        raise ValueError(f"circle_nms: thresh must not be negative, got {thresh}")
    dtype = np.result_type(rows.dtype, np.float32)
    centers = torch.from_numpy(rows[None, :, :2].astype(dtype))
    scores = torch.from_numpy(rows[None, :, 2].astype(dtype))
    kept, count = batched_nms_circle(
        centers, scores, math.sqrt(thresh), min(post_max_size, len(rows))
    )
    return kept.tolist()[0][: count.item()]
