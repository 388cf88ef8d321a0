"""Gives the null GPU's tensors their values.

Each op first runs its real CUDA host code, which checks its arguments, allocates its results and
waits where it would on a GPU. The CPU's kernel then fills in the results, through CPU tensors that
share their memory. While a stream is captured the filling is only recorded, and it happens at each
replay, at the same addresses and with the same Python numbers, as a real graph's work does.
"""

import ctypes
import threading
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from dp_kernels import dispatch
from dp_kernels._core import internals
from dp_kernels.triton.launch import Launch
from tests import null_gpu

aten = torch.ops.aten

# These compute nothing, or only copy between the host and the device, which the runtime does.
NO_FILLING = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty),
    *(aten.new_empty_strided, aten.set_, aten.resize_, aten._unsafe_view, aten.lift_fresh),
    *(aten._local_scalar_dense, aten.record_stream, aten.is_pinned, aten._pin_memory),
}
# A GPU's host code for these reads values that the null GPU never computed, and so it waits.
READ_BACK = {aten.equal, aten.allclose, aten._unique, aten._unique2, aten.unique_consecutive}
READ_BACK |= {aten.nonzero, aten.masked_select, aten.bincount, aten.unique_dim}
READ_BACK |= {aten.linalg_inv_ex, aten._linalg_check_errors}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}

_recording = None  # the fillings of the graph that is being captured


def _softmax(op, x, dim, half_to_float):
    return op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op, grad, output, dim, input_dtype):
    return op(grad, output, dim, grad.dtype)


def _batch_norm_backward(x, grad, weight, mean, variance, saved_mean, saved_inverse, eps, _):
    saved = mean, variance, saved_mean, saved_inverse
    return aten.native_batch_norm_backward(grad, x, weight, *saved, True, eps, [True] * 3)


# What takes the place of ops that the CPU lacks, or has for fewer arguments.
ON_THE_CPU = {
    aten._softmax: partial(_softmax, aten._softmax),
    aten._log_softmax: partial(_softmax, aten._log_softmax),
    aten._softmax_backward_data: partial(_softmax_backward, aten._softmax_backward_data),
    aten._log_softmax_backward_data: partial(_softmax_backward, aten._log_softmax_backward_data),
    aten.log_sigmoid_backward: lambda grad, x, _: grad * torch.sigmoid(-x),
    aten.cudnn_batch_norm: aten.native_batch_norm,
    aten.cudnn_batch_norm_backward: _batch_norm_backward,
    aten.native_batch_norm_backward: lambda grad, x, *rest: aten.native_batch_norm_backward(
        grad.to(x.dtype), x, *rest
    ),
}


def on_host(value):
    """A CPU tensor over a CUDA tensor's memory, which it does not keep alive."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return torch.Generator().manual_seed((value.initial_seed() + value.get_offset()) % 2**64)
    if not isinstance(value, Tensor):
        return value
    if not value.is_cuda:  # a graph keeps the number that a CPU scalar held at the capture
        return value.clone() if _recording is not None and value.dim() == 0 else value
    if value._is_zerotensor():  # which has no memory
        return torch.zeros(value.shape, dtype=value.dtype)
    if not value.numel():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
    memory = value.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("cpu"), memory.nbytes()
    )
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(shared, *layout)


def _fill(function, args, kwargs, results):
    """Writes the values of `function` on the CPU into `results`, now or at each replay."""
    args, kwargs, targets = tree_map(on_host, (args, kwargs, tree_leaves(results)))

    def fill():
        for target, value in zip(targets, tree_leaves(function(*args, **kwargs)), strict=False):
            is_new = isinstance(target, Tensor) and isinstance(value, Tensor)
            if is_new and target.shape == value.shape and target.data_ptr() != value.data_ptr():
                target.copy_(value)

    fill() if _recording is None else _recording.append(fill)


def _reads_back(op, args, kwargs):
    if op.overloadpacket in INDEXING:
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        is_filling = len(args) > 2 and args[2].is_cpu and args[2].numel() == 1  # by masked_fill_
        return has_mask and not is_filling
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return op.overloadpacket in READ_BACK or op.name() == "torchvision::nms"


def _with_wait(op, args, kwargs):
    torch.cuda.current_stream().synchronize()
    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    results = op(*host_args, **host_kwargs)
    if op._schema.is_mutable:
        return args[0]

    def uploaded(result):
        if isinstance(result, Tensor):
            result, values = torch.empty_like(result, device="cuda"), result
            on_host(result).copy_(values)
        return result

    return tree_map(uploaded, results)


def _is_cuda(value):
    return (value.device if isinstance(value, Tensor) else value).type == "cuda"


def _is_tracing():
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


class Values(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if types or not isinstance(op, torch._ops.OpOverload):  # fake tensors have no values
            return op(*args, **kwargs)
        places = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor | torch.device)]
        if not any(map(_is_cuda, places)) or _is_tracing():
            return op(*args, **kwargs)
        if op._can_decompose() and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU):
            with self:  # inference mode has not taken it apart
                return op.decompose(*args, **kwargs)
        if _reads_back(op, args, kwargs):
            return _with_wait(op, args, kwargs)
        results = op(*args, **kwargs)
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        is_collective = op.namespace == "c10d"  # Gloo computes it on the host
        if not (is_view or is_collective or op.overloadpacket in NO_FILLING):
            _fill(ON_THE_CPU.get(op.overloadpacket, op), args, kwargs, results)
        return results


def _filling(plan):
    """Our ops' eager path skips the dispatcher, so its launchers fill in their own results."""

    def plan_with_values(kernel, *args):
        launcher = plan(kernel, *args)
        if not args[0].is_cuda:
            return launcher
        with _disable_current_modes():
            on_cpu = plan(kernel, *tree_map(on_host, args))

        def launch(*args):
            with _disable_current_modes():
                results = launcher(*args)
                _fill(on_cpu, args, {}, results)
            return results

        return launch

    return plan_with_values


def _checked_launch(self, *args, plain=Launch.__call__):
    """A repeated launch must use the variant that Triton itself would choose for its arguments."""
    plain(self, *args)
    chosen = self.kernel.run(*args, *self.last, grid=self.grid, warmup=True, **self.options)
    assert chosen is self.compiled, f"{chosen.name} was replayed with arguments of another kind"


class Graph(torch.cuda.CUDAGraph):
    def capture_begin(self, *args, **kwargs):
        global _recording
        super().capture_begin(*args, **kwargs)
        _recording = self.fillings = []

    def capture_end(self):
        global _recording
        _recording = None
        super().capture_end()

    def replay(self):
        super().replay()
        with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
            for fill in self.fillings:
                fill()


def _is_intercepted(plain=internals.is_intercepted):
    """As if `Values` were not there, so that our ops take the path that they take on a GPU."""
    if torch._C._len_torch_dispatch_stack() != 1:
        return plain()
    with _disable_current_modes():
        return plain()


def _printed(tensor, *, plain=Tensor.__repr__, **options):
    """Printing turns `Values` off, and would then allocate by sizes that nothing has computed."""
    is_ours = tensor.is_cuda and type(tensor) in (Tensor, torch.nn.Parameter)
    return plain(tensor.cpu() if is_ours else tensor, **options)


def install():
    """For the rest of the process, in this thread and in those that start later."""
    null_gpu.variable("has_values", ctypes.c_int).value = 1
    torch.cuda.CUDAGraph, internals.is_intercepted = Graph, _is_intercepted
    Launch.__call__ = _checked_launch
    Tensor.__repr__ = _printed
    for kind in (dispatch.CudaKernel, dispatch.TritonKernel):
        kind.plan = _filling(kind.plan)
    for backend in ("flash", "mem_efficient", "cudnn"):  # the CPU has none of these
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)

    def run(thread, plain=threading.Thread._bootstrap_inner):
        with Values():
            plain(thread)

    threading.Thread._bootstrap_inner = run
    Values().__enter__()
