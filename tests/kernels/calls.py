"""Each op's example call, and the registered ops behind it."""

import torch

from dp_kernels.examples import Examples
from dp_kernels.ops import OPS


def example(op, device="cpu", seed=0):
    """Keyword arguments. The differentiable tensors require gradients."""
    return OPS[op].example(Examples(device, seed))


class RecordedOps(torch.utils._python_dispatch.TorchDispatchMode):
    """Collects the registered ops that run, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "dp_kernels":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def first(result):
    return first(result[0]) if isinstance(result, tuple) else result


def registered_calls(function, arguments):
    """The registered ops behind a public call, forward and backward."""
    with RecordedOps() as record:
        out = first(function(**arguments))
        if out.requires_grad:
            out.backward(torch.rand_like(out))
    return record.calls
