"""mmcv's multi-scale deformable attention: its two functions and its layer."""

from typing import Any

from torch import Tensor, nn

import dp_kernels


def multi_scale_deformable_attn_pytorch(
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Calls `deformable_attention`. In mmcv this is the slow form for the CPU."""
    samples = sampling_locations, attention_weights
    return dp_kernels.deformable_attention(value, value_spatial_shapes, *samples)


class MultiScaleDeformableAttnFunction:
    @staticmethod
    def apply(
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int | Tensor = 64,
    ) -> Tensor:
        """Calls `deformable_attention`, for which the levels must follow one another in `value`.

        So their starts are not read, and nor is `im2col_step`, which only sizes mmcv's launches.
        """
        samples = sampling_locations, attention_weights
        return dp_kernels.deformable_attention(value, value_spatial_shapes, *samples)


class MultiScaleDeformableAttention(dp_kernels.DeformableAttention):
    """`DeformableAttention` with mmcv's arguments, and with its dropout and residual.

    It ignores `im2col_step`, `norm_cfg` and `init_cfg`.
    """

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        im2col_step: int = 64,
        dropout: float = 0.1,
        batch_first: bool = False,
        norm_cfg: Any = None,
        init_cfg: Any = None,
        value_proj_ratio: float = 1.0,
    ) -> None:
        super().__init__(embed_dims, num_heads, num_levels, num_points)
        self.embed_dims = embed_dims
        self.num_heads = num_heads
        self.num_levels = num_levels
        self.num_points = num_points
        self.batch_first = batch_first
        self.dropout = nn.Dropout(dropout)
        if value_proj_ratio != 1:
            width = int(embed_dims * value_proj_ratio)
            self.value_proj = nn.Linear(embed_dims, width)
            self.output_proj = nn.Linear(width, embed_dims)
            self.reset_parameters()

    def init_weights(self) -> None:
        self.reset_parameters()

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        level_start_index: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Returns `identity` plus the attention's result. It and `value` default to `query`.

        These three are ``[count, B, channels]`` unless the layer is `batch_first`. The other
        tensors have the batch first in any case. `key` and `level_start_index` are not read.
        """
        if reference_points is None or spatial_shapes is None:
            raise TypeError(
                "MultiScaleDeformableAttention: needs reference_points and spatial_shapes"
            )
        if value is None:
            value = query
        if identity is None:
            identity = kwargs.get("residual", query)  # its name in older releases
        if query_pos is not None:
            query = query + query_pos
        if not self.batch_first:
            query = query.transpose(0, 1)
            value = value.transpose(0, 1)
        result = super().forward(query, reference_points, value, spatial_shapes, key_padding_mask)
        if not self.batch_first:
            result = result.transpose(0, 1)
        return identity + self.dropout(result)
