"""Each op's example call, and the registered ops behind it."""

import torch
from torch.utils._pytree import tree_leaves

from dp_kernels.examples import Examples
from dp_kernels.ops import OPS


def example(op, device="cpu", seed=0):
    """Keyword arguments. The differentiable tensors require gradients."""
    return OPS[op].example(Examples(device, seed))


def example_call(op, seed):
    """The op's example as a function of its tensors, and those tensors."""
    arguments = example(op, seed=seed)
    tensors = {name: x.detach() for name, x in arguments.items() if isinstance(x, torch.Tensor)}

    def function(*inputs):
        return tree_leaves(OPS[op].function(**arguments | dict(zip(tensors, inputs, strict=True))))

    return function, [*tensors.values()]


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
