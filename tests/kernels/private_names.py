"""Takes a private name of torch or Triton away from dp_kernels, as a new release might.

Every other caller still finds it. Run as a module, this imports dp_kernels without each of `NAMES`
in turn, uses its ops, and prints what went wrong as JSON.
"""

import json
import multiprocessing
import sys
import traceback
import warnings
from types import ModuleType

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

NAMES = {
    "DispatchKey": torch._C,
    "DispatchKeySet": torch._C,
    "_are_functorch_transforms_active": torch._C,
    "_dispatch_tls_local_include_set": torch._C,
    "_storage_Use_Count": torch._C,
    "_storage_address": torch._C,
    "_check": torch,
    "_current_level": forward_ad,
    "_op_dk": torch._ops.OpOverload,
    "_schema": torch._ops.OpOverload,
    "apply": torch.autograd.function._SingleLevelFunction,
}
CHANGES = "removed", "broken"
# Those of each kind of kernel, with and without gradients, with one result and with several.
OPS = "bev_pool", "nms_3d", "attention", "group_norm_silu", "frustum_to_bev"


def _changed(name, change):
    if change == "removed":
        raise AttributeError(f"{name} is gone")
    return lambda one, two, three, four, five, six: None  # no caller has such arguments


def _is_ours(frame):
    return frame.f_globals["__name__"].startswith("dp_kernels")


def take_away(monkeypatch, owner, name, change):
    """Changes what dp_kernels finds as `name`, in a module or in the instances of a class."""
    if isinstance(owner, ModuleType):
        owner.__class__ = type("Module", (type(owner),), {})  # a class that is this module's alone
        owner = type(owner)
    plain = owner.__getattribute__

    def look_up(self, wanted):
        if wanted == name and _is_ours(sys._getframe(1)):
            return _changed(name, change)
        return plain(self, wanted)

    monkeypatch.setattr(owner, "__getattribute__", look_up)


class _BaseApply:
    """The `apply` of `autograd.Function`'s base, which is looked up on a class."""

    def __init__(self, change):
        self.change = change

    def __get__(self, _, function):
        if _is_ours(sys._getframe(1)):
            return _changed("apply", self.change)
        return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def _check_ops():
    import dp_kernels
    from dp_kernels import reference
    from tests.kernels.calls import example, registered_calls

    for check in dp_kernels.check_ops("cpu", OPS):
        assert check.status == "ok", check

    q = torch.randn(1, 2, 5, 16)
    jacobians = [torch.func.jacrev(x.attention)(q, q, q) for x in (dp_kernels, reference)]
    assert_close(*jacobians)
    assert len(registered_calls(dp_kernels.attention, example("attention"))) == 2
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        dp_kernels.attention(forward_ad.make_dual(q, q), q, q)
    with pytest.raises(RuntimeError, match="label"):
        dp_kernels.nms_3d(torch.ones(1, 7), torch.ones(1), [0.5], labels=torch.tensor([1]))


def _outcome(name, change):
    """The warnings of a process that has not yet imported dp_kernels, and any error."""
    if name == "apply":
        NAMES[name].apply = _BaseApply(change)
    elif name is not None:
        take_away(pytest.MonkeyPatch(), NAMES[name], name, change)
    error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        try:
            _check_ops()
        except BaseException:  # pytest's failures are not of `Exception`
            error = traceback.format_exc()
    messages = [str(each.message) for each in caught]
    return error, [message for message in messages if message.startswith("dp_kernels")]


if __name__ == "__main__":
    # torch.func, dispatch modes and forward-mode gradients would import these in each process.
    import torch._dynamo

    with forward_ad.dual_level():
        forward_ad.make_dual(torch.zeros(1), torch.zeros(1))

    assert "dp_kernels" not in sys.modules
    torch.set_num_threads(1)
    cases = [(None, None), *((name, change) for name in NAMES for change in CHANGES)]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        outcomes = pool.starmap(_outcome, cases, chunksize=1)
    print(json.dumps([[*case, *outcome] for case, outcome in zip(cases, outcomes, strict=True)]))
