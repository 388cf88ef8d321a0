"""The decorator for a model's inference methods."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from diffpillars.runtime.devices import running_on

Method = TypeVar("Method", bound=Callable[..., Any])


def inference(method: Method) -> Method:
    """Runs a model's method in evaluation mode without gradients, and in bfloat16 if it is set."""

    @wraps(method)
    def run(model: Any, *args: Any, **options: Any) -> Any:
        with torch.no_grad(), running_on(model.device), ExitStack() as stack:
            if model.training:
                for module in model.modules():
                    stack.callback(setattr, module, "training", module.training)
                model.eval()
            if model.infers_in_bf16:
                stack.enter_context(torch.autocast(model.device.type, torch.bfloat16))
            return method(model, *args, **options)

    return cast(Method, run)
