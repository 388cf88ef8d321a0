"""What Triton's compiler makes of our kernels, where their speed relies on one of its habits."""

import subprocess

import pytest
import torch

import dp_kernels
from dp_kernels.triton.launch import Launch
from dp_kernels.tuning.tables import overridden
from tests.kernels.helpers import BINS, GRID

pytestmark = pytest.mark.gpu


@pytest.fixture
def variants(monkeypatch):
    """The compiled variant that each kernel last launched, by the kernel's name."""
    variants = {}

    def launch(self, *args, plain=Launch.__call__):
        plain(self, *args)
        variants[self.compiled.name] = self.compiled

    monkeypatch.setattr(Launch, "__call__", launch)
    return variants


def sass_of(compiled, folder):
    from triton import knobs

    binary = folder / "kernel.cubin"
    binary.write_bytes(compiled.asm["cubin"])
    return subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", binary], text=True)


def test_computed_once_has_a_thread_read_the_depth_of_one_voxel(variants, tmp_path):
    """A tile has 32 voxels for 64 threads, and a thread holds some channels of four of them.

    A voxel reads two bins of four pixels. Without `computed_once`, a thread reads those of all four
    voxels. They are the kernel's only loads of 16 bits, since features are read 128 bits at a time.
    """
    features = torch.zeros(1, 64, 16, 16, dtype=torch.bfloat16, device="cuda")
    depth = features.new_zeros(1, BINS.count, 16, 16)
    projection = torch.eye(3, 4, device="cuda")[None]
    with overridden({"to_voxel_fwd 16-bit": [8, 4, 64, 2, 1, 255]}):
        dp_kernels.frustum_to_voxel(features, depth, projection, GRID, BINS)
    assert sass_of(variants["to_voxel_fwd"], tmp_path).count("LDG.E.U16") == 2 * 4


def test_products_and_sums_are_fused_whatever_tritons_default_is(variants, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    dp_kernels.group_norm(torch.ones(1, 24, 7, device="cuda"), 3, None, None)
    assert {variant.metadata.enable_fp_fusion for variant in variants.values()} == {True}
