"""Chooses the kernels, the tile sizes and the grids for one layout of attention's arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from dp_kernels._core.layouts import dense_strides
from dp_kernels.triton import attention_kernels as kernels
from dp_kernels.triton import attention_masks as masks
from dp_kernels.triton import attention_options as options
from dp_kernels.triton.attention_indexing import Tiling
from dp_kernels.triton.launch import Launch, allocator
from dp_kernels.tuning.tables import tile_sizes

MIN_PROGRAMS = 256  # A launch with fewer programs uses blocks of 64 rows, to fill the GPU.


class Config(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    three_tf32: int  # 1 if float32 products run on tensor cores


class Problem:
    """Chooses the launches for queries of `shape` ``[B, heads, N, d]``.

    With a `window`, the N rows are the pixels of a feature map whose height and width are `image`.
    """

    def __init__(
        self,
        like: Tensor,
        shape: Sequence[int],
        keys: int,
        is_ragged: bool = False,
        mask: Tensor | None = None,
        drops: bool = False,
        image: Sequence[int] = (),
        window: int = 0,
    ) -> None:
        batch, heads, rows, self.width = shape
        self.like = like
        self.scores = batch, heads, rows, keys
        self.mask = mask
        self.mask_kind = options.mask_kind(mask)
        self.alignment = options.mask_alignment(mask, keys)
        self.drops = drops
        self.has_options = mask is not None or drops
        self.padded = max(next_power_of_2(self.width), 16)
        self.new_delta = allocator(like, (batch, heads, rows), dtype=torch.float32)
        self.new_lse = self.new_delta
        if self.mask_kind >= masks.TERMS.value:
            self.new_lse = allocator(like, (batch, heads, rows, 2), dtype=torch.float32)
        # A window that covers the whole map is treated as a plain sequence.
        self.window = window if window < max(image, default=0) else 0
        if self.window:
            self.sizes = heads, window**2, window**2, *image
            self.sequences = batch * heads * cdiv(image[0], window) * cdiv(image[1], window)
            self.regular = image[0] % window == 0 and image[1] % window == 0
        else:
            self.sizes = heads, rows, keys, rows, 1
            self.sequences = batch * heads
            self.regular = not is_ragged

    def _config(self, entry: str) -> Config:
        """Returns the table's tiles, made small enough to leave room for a mask and dropout."""
        # `tune` tries neither of those, so its tiles may leave them too little shared memory.
        tiles = tile_sizes(entry, self.like, max(self.padded, 32), tuned=not self.has_options)
        config = Config(*tiles)
        if not self.has_options:
            return config
        step = min(config.block_n, options.LONGEST_STEP)
        has_terms = self.mask_kind == masks.TERMS.value
        is_small = self.like.element_size() == 2 and self.padded <= 32
        # The kernel for the keys holds two sums, and so has the fewest registers to spare.
        is_for_keys = entry in ("attention_bwd_kv", "attention_bwd_one_pass")
        # Every stage holds a block of terms in shared memory, and autocast leaves them in float32.
        fits_terms = is_small and self.mask is not None and self.mask.element_size() == 2
        if (is_for_keys and (has_terms or self.drops)) or (has_terms and not fits_terms):
            step //= 2
        if has_terms and self.alignment < 4:  # Each narrow load of terms needs its own address.
            step //= 2
            if is_for_keys and not is_small:
                config = config._replace(stages=1)
        return config._replace(block_m=min(config.block_m, 128), block_n=max(step, 16))

    def _launch(
        self, kernel: Any, config: Config, outer: int, inner: int, programs: int | None = None
    ) -> Launch:
        """Plans a launch in which, by default, a program takes a block of the `outer` tokens."""
        block_m, block_n, warps, stages, three_tf32 = config
        even = self.regular and outer > 0 and outer % block_m == 0 and inner % block_n == 0
        sizes = self.width, self.padded, self.window, block_m, block_n, even, three_tf32
        tiling = Tiling(*map(tl.constexpr, (*sizes, self.mask_kind, self.alignment)))
        if programs is None:
            programs = self.sequences * max(cdiv(outer, block_m), 1)
        settings = {"num_warps": warps, "num_stages": stages}
        if self.has_options:  # Without a stated limit, the assembler spills to fit more warps.
            settings["maxnreg"] = 255
        return Launch(kernel, (programs,), self.like, self.sizes, tiling, **settings)

    def _tuned_launch(self, kernel: Any, outer: int, inner: int) -> Launch:
        config = self._config(kernel.__name__)
        if config.block_m > 64 and (
            outer <= 64 or self.sequences * outer < MIN_PROGRAMS * config.block_m
        ):
            config = config._replace(block_m=64, warps=4)
        return self._launch(kernel, config, outer, inner)

    def forward(self) -> Launch:
        return self._tuned_launch(kernels.attention_fwd, *self.sizes[1:3])

    def backward(self, mask_needs_grad: bool = False) -> Callable[..., Tensor | None]:
        """Returns a function that writes `grads`, and that returns any gradient of the mask.

        It takes the kernels' `grads`, `saved`, `inputs` and `scale`, the mask as a tensor, and the
        kernels' `dropout`.
        """
        queries, keys = self.sizes[1:3]
        by_key = options.mask_preparer(self.mask, keys, keys_are_outer=True)
        config = self._config("attention_bwd_one_pass")
        if keys <= config.block_m and not mask_needs_grad:
            if keys <= 64 < config.block_m:
                config = config._replace(block_m=64, warps=4)
            for_all = self._launch(kernels.attention_bwd_kv, config, keys, queries)

            def one_pass(grads: Any, saved: Any, inputs: Any, scale: float, *rest: Any) -> None:
                mask, dropout = rest
                for_all(grads, None, saved, inputs, scale, by_key(mask), dropout)

            return one_pass

        new_delta = self.new_delta
        by_query = options.mask_preparer(self.mask, keys)
        for_queries = self._pass_over_queries(mask_needs_grad)
        for_keys = self._tuned_launch(kernels.attention_bwd_kv, keys, queries)

        def two_passes(grads: Any, saved: Any, inputs: Any, scale: float, *rest: Any) -> Any:
            mask, dropout = rest
            shared = new_delta(), saved, inputs, scale
            grad_mask = for_queries(grads[0], *shared, by_query(mask), dropout)
            for_keys(grads, *shared, by_key(mask), dropout)
            return grad_mask

        return two_passes

    def _pass_over_queries(self, mask_needs_grad: bool) -> Callable[..., Tensor | None]:
        """Returns a function that writes the gradient of q, and returns any of the mask.

        It takes the arguments of `attention_bwd_q`, without `grad_mask`.
        """
        launch = self._tuned_launch(kernels.attention_bwd_q, *self.sizes[1:3])
        if self.mask is None or not mask_needs_grad:
            return lambda grad_q, *rest: launch(grad_q, None, *rest)

        shape = self.mask.shape
        new_gradient = allocator(self.mask, shape)
        if shape != self.scores and 0 not in self.scores:
            sum_gradient = self._broadcast_gradient(self.mask)

            def with_broadcast_mask(grad_q: Any, *rest: Any) -> Tensor:
                launch(grad_q, None, *rest)
                return sum_gradient(*rest)

            return with_broadcast_mask

        strides = options.term_strides(shape, dense_strides(shape), self.alignment)
        writes_every_term = self.regular and 0 not in self.scores

        def with_whole_mask(grad_q: Any, *rest: Any) -> Tensor:
            gradient = new_gradient() if writes_every_term else new_gradient().zero_()
            launch(grad_q, (gradient, *strides), *rest)
            return gradient

        return with_whole_mask

    def _broadcast_gradient(self, mask: Tensor) -> Callable[..., Tensor]:
        """Returns a function of the arguments of `attention_bwd_mask`, from `delta` on."""
        *_, queries, keys = self.scores
        shape = mask.shape
        dtype = mask.dtype
        # Each step loads four new tiles, which several stages would hold too many of.
        config = self._config("attention_bwd_q")
        config = config._replace(block_m=min(config.block_m, 64), warps=8, stages=1)
        query_tiles = cdiv(queries, config.block_m)
        planes = shape[0] * shape[1]
        blocks = planes * query_tiles * cdiv(keys, config.block_n)
        sharers = self.sequences // planes
        parts = min(cdiv(MIN_PROGRAMS, blocks), sharers)
        sharing = planes, shape[1], sharers, parts
        launch = self._launch(kernels.attention_bwd_mask, config, queries, keys, blocks * parts)
        rows = query_tiles if shape[2] == 1 else queries
        new_sums = allocator(mask, (parts, *shape[:2], rows, keys), dtype=torch.float32)
        as_mask = parts * planes, 1, rows, keys
        strides = options.term_strides(as_mask, dense_strides(as_mask), self.alignment)

        def gradient(*rest: Any) -> Tensor:
            sums = new_sums()
            launch((sums, *strides), sharing, *rest)
            return sums.sum_to_size((1, *shape))[0].to(dtype)

        return gradient
