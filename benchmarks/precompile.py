"""Fills torch.compile's cache for one network of the compiled stock step.

A step compiles its three networks one after another, each on a single core for the most part.
`make gpu` runs this for all three at once.
"""

import argparse
from contextlib import nullcontext

import torch
from torch.utils._pytree import tree_leaves

import conftest  # noqa: F401  (its settings are part of what is compiled)
from benchmarks.stock import NETWORKS, compile_network, operators_to_compile
from benchmarks.test_model import GPU_STEPS, Steps, new_model


def inputs_of(network, model, batch):
    """What the network is given in a step. A step without gradients takes little memory."""
    given = []
    hook = network.register_forward_pre_hook(lambda _, inputs: given.extend(inputs))
    with hook, torch.no_grad():
        model.losses(batch, 0.5)
    if network is not model.encoder:
        given[-1] = given[-1].detach().requires_grad_()  # a UNet's condition
    return given


def precompile(preset, name):
    steps = Steps(preset, dict(GPU_STEPS)[preset])
    model = new_model(steps.recipe, nullcontext)
    network = model.get_submodule(name)
    with operators_to_compile():
        with torch.autocast("cuda", torch.bfloat16):
            inputs = inputs_of(network, model, steps.batch)
        compile_network(model, name)
        with torch.autocast("cuda", torch.bfloat16):
            output = tree_leaves(network(*inputs))[0]
    output.backward(torch.ones_like(output))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precompile", description=__doc__)
    parser.add_argument("preset", choices=dict(GPU_STEPS))
    parser.add_argument("network", choices=NETWORKS)
    options = parser.parse_args()
    precompile(options.preset, options.network)
