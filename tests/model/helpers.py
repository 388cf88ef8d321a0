import multiprocessing
import shlex
from dataclasses import replace

import torch
from torch.utils._pytree import tree_flatten

from diffpillars import Prediction, Sample, build_model
from diffpillars.cli import main
from diffpillars.datasets.clevr.synthetic import SyntheticClevr
from diffpillars.models.diffusion_pillars import PRESETS, DiffusionPillars
from diffpillars.nn.unet import UNetConfig
from diffpillars.training.batches import Batches
from diffpillars.training.state import TrainState


def assert_close(got, want, **options):
    """torch's, for batches and `Instances` too."""
    (got, structure), (want, wanted_structure) = tree_flatten(got), tree_flatten(want)
    assert structure == wanted_structure
    torch.testing.assert_close(got, want, **options)


def miniature(preset="clevr-tiny", **training):
    """A preset's recipe, shrunk so that a step takes a fraction of a second."""
    recipe = PRESETS[preset]()
    model, unet = recipe.model, UNetConfig((16, 16), 1, heads=1, max_global_tokens=300, window=12)
    fine = {"patch": 2, "pixel_width": 16} if model.renderer.unet.pixel_width else {}
    grid = replace(model.encoder.grid, shape=(24, 24, 2))
    model = replace(
        model,
        image_size=(48, 32),
        encoder=replace(model.encoder, grid=grid, channels=8, aspp_width=8),
        detector=replace(model.detector, unet=unet),
        renderer=replace(model.renderer, unet=replace(unet, **fine)),
    )
    training = {"steps": 4, "batch_size": 2, "precision": "fp32", "warmup_steps": 0} | training
    return replace(recipe, model=model, training=replace(recipe.training, **training))


def start(recipe, device="cpu", scenes=4):
    """A fresh training state, and its batches of traced scenes."""
    torch.manual_seed(0)
    model = DiffusionPillars(recipe.model).to(device, memory_format=torch.channels_last)
    size = recipe.model.image_size
    source = SyntheticClevr(scenes, size=size, samples=2, edits=True)
    batches = Batches(source, recipe.training, model, torch.device(device))
    return TrainState(model, recipe.training), batches


def evaluated(evaluator, *pairs):
    """The evaluator's figures for pairs of a true scene and a predicted one."""
    for truth, found in pairs:
        sample = Sample.from_scene(torch.empty(0, *truth.camera.size), truth)
        evaluator.update(sample, Prediction(found, None))
    return evaluator.compute()


def forked(line):
    """The command in a process of its own, which is forked so that it need not import anything."""

    def run():
        torch.set_num_threads(1)
        torch.cuda.device_count = lambda: 0  # CUDA does not survive a fork
        torch.cuda.is_available = lambda: False
        raise SystemExit(main(shlex.split(line)))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def prepared(config, training, source, device):
    """A training state for a model that takes something from its data, and its batches."""
    model = build_model(config)
    model.prepare(source)
    state = TrainState(model.to(device, memory_format=torch.channels_last), training)
    return state, Batches(source, training, model, torch.device(device))
