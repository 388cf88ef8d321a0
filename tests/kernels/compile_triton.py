"""Compiles every Triton kernel for one GPU architecture, with no GPU, and prints its needs.

The real launchers run, on CPU tensors, so each kernel is specialised as it would be in use.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget


class AbsentGpu:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(self, *args, grid, warmup, run=triton.JITFunction.run, **options):
    kernel = run(self, *args, grid=grid, warmup=True, **options)
    print(json.dumps([kernel.name, len(kernel.asm["cubin"]), kernel.metadata.shared]))


def main():
    triton.runtime.driver.set_active(AbsentGpu())
    triton.JITFunction.run = compile_only
    from dp_kernels.triton import attend, lift, norm

    # The last row has sizes of 1, which Triton turns into constants.
    for dtype, n, width, spacing in [
        (torch.bfloat16, 64, 32, 0),
        (torch.float32, 19, 128, 2),
        (torch.float16, 1, 1, 1),
    ]:
        image, voxels = (
            torch.empty(2, n, n, n, dtype=dtype),
            torch.empty(2, n, n, n, n, dtype=dtype),
        )
        frustum, grid = (
            (image, image, torch.empty(2, 3, 4)),
            ([1.0] * 7 + [9.0], [n, n, n], spacing),
        )
        lift.frustum_to_voxel(*frustum, *grid)
        lift.bev_collapse(voxels, image[0])
        lift.bev_collapse_backward(image, voxels, image[0])
        lift.frustum_to_bev(*frustum, image[0], *grid)
        for deterministic in (False, True):
            torch._C._set_deterministic_algorithms(deterministic)
            lift.frustum_to_voxel_backward(voxels, *frustum, *grid)
            lift.frustum_to_bev_backward(image, *frustum, image[0], *grid)

        q, lengths = (
            torch.empty(2, n, n, width, dtype=dtype),
            torch.ones(2).long() if n == 19 else None,
        )
        outputs = attend.attention(q, q, q, lengths, 0.5)
        attend.attention_backward(q, q, q, q, lengths, *outputs, 0.5)

        x, given = image.flatten(1, 2), (image[0, 0, 0], None, image[:, 0, 0], None, n == 19, n > 1)
        x = x.mT.contiguous() if n == 19 else x
        norm.group_norm_backward(*norm.group_norm(x, *given, 1, 1e-5), x, *given)

    # Long sequences take the largest tiles, and windows the backward in one pass.
    for width, window in (32, 16), (64, 7), (128, 99):
        qkv = torch.empty(8, 64, 64, 3, 2, width, dtype=torch.bfloat16)
        out, log_sum = attend.window_attention(qkv, window)
        attend.window_attention_backward(out, qkv, out, log_sum, window)


if __name__ == "__main__":
    main()
