"""Deformable DETR's `MSDeformAttn` and `MSDeformAttnFunction`."""

from torch import Tensor

from dp_kernels import DeformableAttention
from dp_kernels.compat._mmcv_attention import MultiScaleDeformableAttnFunction

__all__ = ["MSDeformAttn", "MSDeformAttnFunction"]

MSDeformAttnFunction = MultiScaleDeformableAttnFunction


class MSDeformAttn(DeformableAttention):
    """`DeformableAttention` with Deformable DETR's arguments."""

    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4
    ) -> None:
        super().__init__(d_model, n_heads, n_levels, n_points)

    def _reset_parameters(self) -> None:  # which Deformable DETR's transformer calls
        self.reset_parameters()

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor,
        input_level_start_index: Tensor,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """The levels must follow one another in `input_flatten`, so their starts are not read."""
        return super().forward(
            query, reference_points, input_flatten, input_spatial_shapes, input_padding_mask
        )
