"""Builds a run's model, opens its data, and starts or resumes it."""

from collections.abc import Sequence
from typing import Any

import torch

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.catalog import GENERATORS, as_dataset
from diffpillars.datasets.derived import TrainingData
from diffpillars.errors import InputError, error_context
from diffpillars.io.weights import check_config, to_preferred_layout
from diffpillars.models.base import Model
from diffpillars.models.catalog import build_model, load_model
from diffpillars.models.recipe import Recipe
from diffpillars.models.setup import RunSetup
from diffpillars.runtime.console import log
from diffpillars.training.checkpoint import load_checkpoint, saved_config
from diffpillars.training.distributed import ProcessGroup
from diffpillars.training.folder import CHECKPOINT, UNREADABLE, WEIGHTS
from diffpillars.training.options import Run
from diffpillars.training.state import TrainState


def start(
    run: Run, resumes: bool, group: ProcessGroup, device: torch.device
) -> tuple[TrainState, TrainingData]:
    """The state before the run's next step, and the data from which its batches are drawn."""
    source = None
    if run.init and not resumes:
        source = load_model(run.init)
    model, dataset = model_and_data(run, source, resumes)
    if source is not None:
        if fresh := model.warm_start(source):
            log(
                f"{run.init} has nothing for {len(fresh)} tensors, such as {fresh[0]}: "
                "they start anew."
            )
    elif run.imagenet and not resumes:
        model.load_imagenet()

    data: dict[str, object] = {"data": "freshly traced scenes", "split": run.split}
    if run.data is not None:
        data = {"data": dataset.name, "scenes": len(dataset), "content": dataset.fingerprint()}
    state = TrainState(model.to(device), run.training, data, group)
    if resumes:
        is_repaired = (run.out / UNREADABLE).exists()
        load_checkpoint(state, run.out / CHECKPOINT, is_repaired, run.out / WEIGHTS)
        if group.is_main:  # the run may have been killed between writing its two files
            state.ema.save(run.out / WEIGHTS)
    if not group.all_equal(state.step):
        raise InputError(
            f"the processes see different checkpoints in {run.out}: they must share it"
        )
    if resumes:
        log(f"Continuing from step {state.step} in {run.out}.")
    elif run.resume:
        log(f"Starting: there is no checkpoint in {run.out}.")
    return state, dataset


def model_and_data(
    run: Run, source: Model[Any] | None = None, resumes: bool = False
) -> tuple[Model[Any], TrainingData]:
    """The run's model before it is given any weights, and its data. Faults in either are found now.

    The model takes any conventions that `source`, or the checkpoint that it `resumes`, needs.
    """
    model, dataset = configured_model(run, source, resumes)
    check_config(model)  # now, and not at the first checkpoint
    data = model.training_data(dataset, run.device)
    model.prepare(data)
    return model, data


def configured_model(
    run: Run, source: Model[Any] | None = None, resumes: bool = False
) -> tuple[Model[Any], DetectionDataset]:
    """The run's model, with the config that suits its data, and that data set."""
    if isinstance(run.model, Model):
        if run.classes or run.bca:
            raise InputError("classes and bca change a recipe: build this model with them instead")
        torch.default_generator.manual_seed(run.training.seed)
        model = to_preferred_layout(run.model)
        dataset = _open_data(run, model)
    else:
        model = _build(_config(run), run)
        dataset = _open_data(run, model)
        config = model.fit_config(_setup(run, model, dataset, source, resumes))
        if config != model.config:
            model = _build(config, run)
    return model, dataset


def _config(run: Run) -> Any:
    """The model's config, with BCA if the run asks for it."""
    if not run.bca:
        return run.model
    with error_context("--bca goes with GUPNet, DEVIANT and DID-M3D"):
        return run.override({"model.bca": True}).model


def _build(config: Any, run: Run) -> Model[Any]:
    torch.default_generator.manual_seed(run.training.seed)
    return build_model(config)


def _classes(run: Run) -> Sequence[str]:
    return [run.classes] if isinstance(run.classes, str) else run.classes


def _open_data(run: Run, model: Model[Any]) -> DetectionDataset:
    """The run's data set, or else as many generated scenes as its steps need."""
    if run.data is not None:
        return as_dataset(run.data, run.split, _classes(run) or model.classes, model.needs_depth)
    if run.classes:
        raise InputError("--classes needs a data set: give --data")
    if model.generated_data is None:
        raise InputError("give --data: no generated scenes suit this model")
    count = run.training.steps * run.training.batch_size
    return GENERATORS[model.generated_data](count, run.split, Recipe(model.config, run.training))


def _setup(
    run: Run, model: Model[Any], dataset: DetectionDataset, source: Model[Any] | None, resumes: bool
) -> RunSetup:
    earlier = None
    if resumes:
        earlier = saved_config(run.out / CHECKPOINT, model)
    elif source is not None and type(source.config) is type(model.config):
        earlier = source.config
    return RunSetup(
        dataset,
        _classes(run),
        is_pretrained=run.imagenet or run.init is not None,
        origin=run.out if resumes else run.init,
        earlier=earlier,
        resumes=resumes,
    )
