"""Times attention against the fused back ends of scaled_dot_product_attention (SDPA).

On the CPU, our bfloat16 meets SDPA in bfloat16 and in float32, since either may be its faster one.
"""

import re
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import dp_kernels
from benchmarks.absent import UNABLE
from benchmarks.candidates import each_kernel
from benchmarks.measure import as_call
from benchmarks.race import OURS
from benchmarks.stock import window_attention
from benchmarks.workloads import DEVICE, DTYPE, ON_GPU, both_directions, compiled, sized
from dp_kernels.cuda import sdpa
from tests import null_gpu

BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION}
if ON_GPU:
    BACKENDS["efficient"] = SDPBackend.EFFICIENT_ATTENTION
if ON_GPU and not null_gpu.IS_ACTIVE:  # whose cuDNN has no attention
    BACKENDS["cuDNN"] = SDPBackend.CUDNN_ATTENTION
GPU_ONLY = [
    (16, 4, 4096, 32),
    (16, 4, 16384, 32),
    (4096, 4, 256, 32),
    (16, 8, 1024, 64),
    (16, 4, 4096, 64),
]
# (batch, heads, tokens, width), then the number of keys if it differs, then the keys' lengths.
WORKLOADS = [((16, 4, 1024, 32), None, None), ((4, 8, 1000, 32), None, [1000, 700, 350, 12])]
WORKLOADS += [pytest.param(shape, None, None, marks=pytest.mark.gpu) for shape in GPU_ONLY]
HEADLINE_SHAPE = (16, 4, 4096, 32) if ON_GPU else (16, 4, 1024, 32)
# (batch, heads, width, side, window)
WINDOWS = [(16 if ON_GPU else 1, 4, 32, 256, 16)]
# Our dtype, the rival's dtype, and what the row's title says of them.
PRECISIONS = [(DTYPE, DTYPE, "")]
if ON_GPU:
    PRECISIONS += [(torch.float32, torch.float32, ", float32")]
else:
    WORKLOADS += [
        ((4, 8, 1024, 64), None, None),
        ((1, 3, 2500, 48), None, None),
        ((7, 6, 577, 56), None, None),
        ((9, 5, 143, 72), None, None),
        ((3, 7, 901, 24), 211, None),
    ]
    WINDOWS += [(3, 5, 24, 90, 10), (8, 3, 32, 56, 7)]
    PRECISIONS += [
        (torch.bfloat16, torch.bfloat16, ", bfloat16"),
        (torch.bfloat16, torch.float32, ", bfloat16 against float32"),
    ]
BATCH = 8 if ON_GPU else 1
# (batch, heads, queries, width), the number of keys, the mask, and the dropout. The first seven are
# from PETR, StreamPETR, SparseBEV and SparseDrive.
OPTIONS = [
    ((BATCH, 8, 900, 32), 4224, "padding", 0),
    ((BATCH, 8, 1220, 32), 1220, "denoising", 0),
    ((BATCH, 8, 900, 32), 900, "bias", 0),
    ((BATCH, 8, 900, 32), 4224, None, 0.1),
    ((BATCH, 8, 900, 64), 900, None, 0.1),
    ((BATCH, 8, 900, 32), 4224, "padding", 0.1),
    ((BATCH, 8, 1220, 32), 1220, "denoising", 0.1),
    ((3, 5, 577, 56), 577, "shared bias", 0),
]
if not ON_GPU:
    OPTIONS += [
        ((3, 7, 901, 24), 211, "random", 0),
        ((3, 7, 901, 24), 211, None, 0.3),
        ((9, 5, 143, 72), 143, "random", 0.1),
    ]
each_precision = pytest.mark.parametrize(
    "precision", PRECISIONS, ids=lambda x: "-".join(str(dtype)[6:] for dtype in x[:2])
)


def on_backend(backend, function):
    def rival(*given):
        with sdpa_kernel(backend):
            return function(*given)

    return rival


def is_able(rival, inputs):
    """Any other error will come again in the race, which reports it."""
    try:
        # The race's own gradient: torch 2.11 keeps cuDNN's plan for the first one's strides.
        as_call(rival, inputs, backward=True)()
    except RuntimeError as error:
        return not re.search("No available kernel|No viable backend", str(error))
    return True


def on_each_backend(function, inputs, also_compiled):
    rivals = {}
    for name, backend in BACKENDS.items():
        rival = on_backend(backend, function)
        if not is_able(rival, inputs):
            rivals[f"SDPA {name}"] = UNABLE
            continue
        rivals[f"SDPA {name}"] = rival
        if also_compiled:
            rivals[f"SDPA {name} compiled"] = compiled(rival)
    return rivals


def norms(results):
    return [t.float().norm() for t in tree_leaves(results)]


@pytest.fixture
def race_sdpa(race, precision, backward, kernel_suffix):
    """Races `ours` against `rival` on each back end. Each score takes `width` multiply-adds."""
    dtype, rival_dtype, suffix = precision

    def run(title, ours, rival, inputs, scores, width, also_compiled=False, **options):
        inputs = [t.to(dtype) for t in inputs]
        rival_inputs = [t.to(rival_dtype) for t in inputs]
        rivals = on_each_backend(rival, rival_inputs, also_compiled)
        if all(each is UNABLE for each in rivals.values()):
            rivals["SDPA math"] = on_backend(SDPBackend.MATH, rival)
        tolerance = 2e-2 if dtype == torch.bfloat16 else 1e-4
        if options.pop("is_random", False):  # Different draws give results of the same norm.
            options["decode"] = dict.fromkeys([OURS, *rivals], norms)
            tolerance = sized(2e-2, 5e-2)
        race(
            title + suffix + kernel_suffix,
            ours,
            rivals,
            inputs,
            backward=backward,
            tolerance=tolerance,
            products=(dtype, (7 if backward else 2) * 2 * scores * width),
            rival_inputs=rival_inputs,
            **options,
        )

    return run


@pytest.mark.headline_where(shape=HEADLINE_SHAPE, precision=PRECISIONS[0], kernels="chosen")
@each_kernel
@both_directions
@each_precision
@pytest.mark.parametrize(("shape", "keys", "lengths"), WORKLOADS, ids=str)
def test_attention(shape, keys, lengths, precision, backward, race_sdpa):
    batch, heads, tokens, width = shape
    if ON_GPU and precision[0] == torch.float32 and tokens > 1024:
        pytest.skip("long sequences are timed in bfloat16 alone")
    title = f"attention {shape}" + (f" to {keys} keys" if keys else " ragged" if lengths else "")
    tokens, keys = sized(tokens, 70), keys or sized(tokens, 70)
    lengths = lengths and [min(length, keys) for length in lengths]
    scores, mask = heads * tokens * sum(lengths or [keys] * batch), None
    if lengths:
        lengths = torch.tensor(lengths, device=DEVICE)
        mask = (torch.arange(keys, device=DEVICE) < lengths[:, None])[:, None, None]
    shapes = [(batch, heads, count, width) for count in (tokens, keys, keys)]
    inputs = [torch.randn(size, dtype=DTYPE, device=DEVICE) for size in shapes]
    leaves = [t.detach().requires_grad_(backward) for t in inputs]
    dtype = precision[0]
    calls_sdpa = lengths is None and sdpa.is_enabled(dtype) and sdpa.is_faster(*leaves, dtype)
    race_sdpa(
        title,
        partial(dp_kernels.attention, key_lengths=lengths),
        partial(F.scaled_dot_product_attention, attn_mask=mask),
        inputs,
        scores,
        width,
        note="ours calls SDPA" if calls_sdpa else None,
    )


def mask_of(kind, batch, heads, queries, keys):
    if kind == "padding":  # The last 4 of every 44 keys, as at the right of each camera's image.
        return (torch.arange(keys) % 44 < 40).repeat(batch, 1, 1, 1)
    if kind == "denoising":  # Five groups of 64 noisy queries, which only their own group sees.
        group = torch.arange(queries) // 64
        return (group[:, None] == group) | (group >= 5)
    if kind == "random":
        return torch.rand(queries, keys) > 0.3
    return torch.randn(batch if kind == "bias" else 1, heads, queries, keys)


@pytest.mark.filterwarnings("ignore:.*(kernel not used because|do not support non-zero dropout)")
@each_kernel
@both_directions
@each_precision
@pytest.mark.parametrize(("shape", "keys", "kind", "dropout"), OPTIONS, ids=str)
def test_masks_and_dropout(shape, keys, kind, dropout, precision, backward, race_sdpa):
    """A bias is an input, so it gets a gradient."""
    batch, heads, tokens, width = shape
    if ON_GPU and precision[0] == torch.float32 and keys > 1024:
        pytest.skip("long sequences are timed in bfloat16 alone")
    title = f"attention {shape} to {keys} keys"
    if kind:
        title += f", {kind}" if "bias" in kind else f", {kind} mask"
    if dropout:
        title += f", dropout {dropout}"
    tokens = sized(tokens, 70)
    keys = sized(keys, 70)
    dtype = precision[0]
    shapes = [(batch, heads, count, width) for count in (tokens, keys, keys)]
    inputs = [torch.randn(size, dtype=dtype, device=DEVICE) for size in shapes]
    mask = kind and mask_of(kind, batch, heads, tokens, keys).to(DEVICE)
    if kind and mask.is_floating_point():
        inputs.append(mask.to(dtype))
    leaves = [t.detach().requires_grad_(backward) for t in inputs]
    given = leaves[3] if len(leaves) > 3 else mask
    calls_sdpa = sdpa.is_enabled(dtype, mask) and sdpa.is_faster(*leaves[:3], dtype, given, dropout)
    race_sdpa(
        title,
        lambda q, k, v, mask=mask: dp_kernels.attention(q, k, v, mask=mask, dropout=dropout),
        lambda q, k, v, mask=mask: F.scaled_dot_product_attention(q, k, v, mask, dropout),
        inputs,
        batch * heads * tokens * keys,
        width,
        note="ours calls SDPA" if calls_sdpa else None,
        is_random=dropout > 0,
    )


@pytest.mark.headline_where(sizes=WINDOWS[0], precision=PRECISIONS[0], kernels="chosen")
@each_kernel
@both_directions
@each_precision
@pytest.mark.parametrize("sizes", WINDOWS, ids=str)
def test_window_attention(sizes, race_sdpa):
    batch, heads, width, side, window = sizes
    side = sized(side, 2 * window)
    qkv = torch.randn(batch, side, side, 3 * heads * width, dtype=DTYPE, device=DEVICE)
    title = f"window_attention {batch} × {side}², in {window}²"
    race_sdpa(
        title + ("" if sizes == WINDOWS[0] else f", {heads} heads of {width}"),
        partial(dp_kernels.window_attention, heads=heads, window=window),
        partial(window_attention, heads=heads, window=window),
        [qkv.movedim(-1, 1)],
        batch * heads * side**2 * window**2,
        width,
        also_compiled=True,  # which fuses the copies that partition and merge
    )
