"""Training, evaluating and detecting from Python, with the package's classes and a user's own."""

import itertools
import json
import pickle
import random
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, Subset

import diffpillars
from diffpillars import (
    Camera,
    DetectionDataset,
    Evaluator,
    InputError,
    Instances,
    Recipe,
    Sample,
    Scene,
    TrainConfig,
    TrainingStopped,
    load_image,
    load_model,
)
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.datasets import catalog
from diffpillars.runtime.seeding import seed_everything
from tests.model.helpers import assert_close, miniature
from tests.model.own_classes import CAMERA, CrateFinder, Crates, FinderConfig, TinyGan

QUICK = {"device": "cpu", "precision": "fp32", "batch_size": 8}


def assert_same_weights(a, b):
    assert_close(dict(a.state_dict()), dict(b.state_dict()), rtol=0, atol=0)


def test_a_users_model_learns_resumes_and_is_scored_on_a_users_data(cli):
    data, unseen = Crates(200, noise=0.2), Crates(30, seed=1)
    assert diffpillars.evaluate(CrateFinder(), unseen)["ap_3d"] < 30
    recipe = Recipe(FinderConfig(), TrainConfig(learning_rate=3e-3, ema_decay=0.9, flip=0.5))
    whole = diffpillars.train(recipe, data=data, out="whole", steps=120, **QUICK)
    figures = diffpillars.evaluate(whole, unseen)
    assert figures["ap_3d"] > 80 and figures["images"] == 30 and "crate" in figures.table()

    diffpillars.train(recipe, data=data, out="parts", steps=50, workers=1, **QUICK)
    resumed = diffpillars.train(recipe, data=data, out="parts", steps=120, resume=True, **QUICK)
    assert_same_weights(resumed, whole)
    assert_same_weights(CrateFinder.from_pretrained("parts/weights.safetensors"), whole)
    assert diffpillars.evaluate("parts/weights.safetensors", unseen) == figures
    assert pickle.loads(pickle.dumps(figures)) == json.loads(json.dumps(figures))
    assert EventAccumulator("whole/tensorboard").Reload().Images("predictions")
    with pytest.raises(InputError, match="trained on other data"):
        diffpillars.train(recipe, data=Crates(200, 5), out="parts", steps=130, resume=True, **QUICK)

    summary = diffpillars.detect(whole, data=Subset(unseen, [3, 4]), out="found")
    assert [path.name for path in summary.scenes] == ["000000.json", "000001.json"]
    assert_close(Scene.load(summary.scenes[1]).boxes, unseen[4].scene.boxes, rtol=0, atol=0.4)


def test_a_model_that_is_given_starts_from_its_weights_and_gets_the_trained_ones(cli):
    model = CrateFinder()
    before = model.conv.weight.clone()
    assert diffpillars.train(model, data=Crates(4), steps=1, learning_rate=1e-3, **QUICK) is model
    assert 0 < (model.conv.weight - before).abs().max() < 1.2e-3 and not model.training
    assert model.norm.num_batches_tracked == 1 and model.conv.weight.requires_grad
    saved = load_model("runs/CrateFinder/weights.safetensors")
    assert saved.fingerprint == model.fingerprint
    assert_same_weights(saved, model)


def test_a_model_with_two_optimisers_and_no_detector(cli):
    first = TinyGan()
    for out, steps in (("whole", 6), ("parts", 3), ("parts", 6)):
        gan = pickle.loads(pickle.dumps(first))
        diffpillars.train(gan, data=Crates(20), out=out, steps=steps, resume=True, **QUICK)
    whole, parts = (load_file(f"{out}/checkpoint.safetensors") for out in ("whole", "parts"))
    assert_close(whole, parts, rtol=0, atol=0)
    assert_same_weights(load_model("whole/weights.safetensors"), gan)
    assert not any(map(torch.equal, first.parameters(), gan.parameters()))
    assert whole["optimizer.generator.0.weight.exp_avg"].shape == (16, 4)
    log = EventAccumulator("whole/tensorboard").Reload()
    assert {"loss/discriminator/r1", "loss/generator/total"} < {*log.Tags()["scalars"]}
    with pytest.raises(InputError, match="finds no objects"):
        diffpillars.evaluate(gan, Crates(2))


def test_each_objective_moves_only_its_own_module(cli):
    class Idle(TinyGan):
        def objectives(self, training):
            return {"generator": super().objectives(training)["generator"]}

    gan = Idle()
    before = [p.clone() for p in gan.parameters()]
    diffpillars.train(gan, data=Crates(4), steps=2, **QUICK)
    assert [*map(torch.equal, before, gan.parameters())] == [False] * 4 + [True] * 4


def test_a_data_set_in_the_table_is_opened_scored_and_written_by_its_own_rules(cli, monkeypatch):
    class Counter(Evaluator):
        found = 0

        def update(self, sample, prediction):
            self.found += prediction.instances.count

        def compute(self):
            return {"found": self.found}

    class Warehouse(DetectionDataset):
        result_files = {"counts/{}.txt": lambda _, found, path: found.scene.save(path)}  # noqa: RUF012

        def __init__(self, root, split):
            self.crates = Crates(int((root / f"{split}.count").read_text()))

        @classmethod
        def recognizes(cls, root, split):
            return (root / f"{split}.count").exists()

        def __len__(self):
            return len(self.crates)

        def __getitem__(self, index):
            return self.crates[index]

        def evaluator(self, model, options):
            return Counter()

    monkeypatch.setattr(catalog, "DATASETS", [Warehouse, *catalog.DATASETS])
    Path("val.count").write_text("3")
    CrateFinder().save("weights")
    assert cli("evaluate --weights weights --data .") == "found: 3\n"
    cli("detect --weights weights --data . --out found")
    assert len([*Path("found/counts").iterdir()]) == 3
    line = "--no-imagenet --training.steps 1 --training.batch-size 1 --model.image-size 64 32"
    cli(f"train clevr-gupnet {line} --data . --split val --classes crate --out run")
    assert load_model("run/weights.safetensors").config.sizes == ((2, 2, 1.5),)


def test_train_and_evaluate_give_what_the_commands_give(cli, generated):
    options = {"data": generated, "split": "val", "steps": 2, "batch_size": 2, "imagenet": False}
    recipe = diffpillars.preset("clevr-gupnet").override({"model.image_size": [96, 64]})
    model = diffpillars.train(recipe, out="python", bca=True, device="cpu", **options)
    line = "--split val --training.steps 2 --training.batch-size 2 --model.image-size 96 64"
    cli(f"train clevr-gupnet {line} --bca --no-imagenet --device cpu --out cli --data", generated)
    assert (
        model.config.bca and model.fingerprint == load_model("cli/weights.safetensors").fingerprint
    )
    printed = cli("evaluate --json --limit 3 --edits 1 --device cpu --data", generated)
    assert diffpillars.evaluate(load_model(), generated, limit=3, edits=1) == json.loads(printed)


@pytest.mark.parametrize("name", ["clevr-small", "clevr-caddn", "clevr-did-m3d", "streets-baam"])
def test_every_model_trains_in_a_plain_pytorch_loop(name, generated, streets):
    config = (miniature if name == "clevr-small" else diffpillars.preset)(name).model
    model = diffpillars.build_model(replace(config, image_size=(96, 64)))
    dataset = diffpillars.open_dataset(streets if "baam" in name else generated, "val")
    assert isinstance(dataset, torch.utils.data.Dataset)
    model.prepare(dataset)
    loader = DataLoader(Subset(dataset, [0, 1]), 2, collate_fn=model.collate, num_workers=1)
    (batch,), optimizer, totals = loader, torch.optim.AdamW(model.parameters(), 3e-4), []
    for _ in range(4):
        torch.manual_seed(0)
        totals.append(sum(model.losses(batch.to("cpu"), 0).values()))
        optimizer.zero_grad()
        totals[-1].backward()
        optimizer.step()
    assert totals[-1] < totals[0]

    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    together = model.reconstruct_batch([dataset[0].image, dataset[1].image], dataset[0].camera)
    assert model.training and all(module.training for module in model.modules())
    assert_close(dict(model.state_dict()), before, rtol=0, atol=0)  # as BatchNorm's would change
    alone = model.reconstruct(dataset[1].image, dataset[0].camera)
    assert_close(together[1].scores[:3], alone.scores[:3], rtol=1e-3, atol=1e-5)


def test_reconstruct_batch_gives_each_images_own_scene(bundled, generated, monkeypatch):
    monkeypatch.setattr("diffpillars.models.detection.MAX_BATCH_SIZE", 2)
    samples = [*map(diffpillars.open_dataset(generated, "val").read, range(3))]
    tall = Camera.load(DEMO_CAMERA).cropped(80, 0, 320, 320)
    images = [samples[0].image, load_image(DEMO_IMAGE)[..., 80:400], DEMO_IMAGE]
    cameras = [samples[0].camera, tall, None]
    images, cameras = (
        images + [x.image for x in samples[1:]],
        cameras + [x.camera for x in samples[1:]],
    )
    for scene, image, camera in zip(
        bundled.reconstruct_batch(images, cameras), images, cameras, strict=True
    ):
        alone = bundled.reconstruct(image, camera)
        assert scene.camera == alone.camera and scene.labels == alone.labels
        assert_close(
            (scene.boxes, scene.lamp_positions),
            (alone.boxes, alone.lamp_positions),
            rtol=1e-4,
            atol=1e-4,
        )
    assert len(bundled.reconstruct_batch(torch.stack([x.image for x in samples]))) == 3
    assert bundled.reconstruct_batch([]) == []
    for images, cameras, says in (
        (DEMO_IMAGE, None, "single image"),
        ([DEMO_IMAGE], [], "0 cameras"),
    ):
        with pytest.raises(InputError, match=says):
            bundled.reconstruct_batch(images, cameras)


def test_ctrl_c_raises_after_saving_and_frees_the_folder(cli):
    class Interrupted(CrateFinder):
        def losses(self, batch, progress):
            if progress == 0.5:
                signal.raise_signal(signal.SIGINT)
            return super().losses(batch, progress)

    options = {"data": Crates(4), "out": "run", "steps": 4, "resume": True} | QUICK
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(TrainingStopped, match="at step 3") as stop:
        diffpillars.train(Interrupted(), **options)
    assert isinstance(stop.value, KeyboardInterrupt) and stop.value.signal == signal.SIGINT
    assert signal.getsignal(signal.SIGINT) is handler
    assert diffpillars.train(Interrupted(), **options).fingerprint


def test_frozen_parts_constants_and_constructor_arguments_survive(cli):
    class Frozen(CrateFinder):
        schema = None

        def __init__(self, scale=1.0):
            super().__init__()
            self.config, self.scale = None, scale
            self.register_buffer("constants", torch.tensor([1234.567, 1e-8]))
            self.register_buffer("mask", torch.tensor([0, -torch.inf]))

        def train(self, mode=True):
            super().train(mode).norm.eval()
            return self

        def visualize(self, sample):
            raise KeyError("a picture is no reason to stop")

    model, start = (
        diffpillars.train(Frozen(10), data=Crates(4), out="run", steps=2, **QUICK),
        Frozen(),
    )
    assert_close(dict(model.named_buffers()), dict(start.named_buffers()), rtol=0, atol=0)
    with pytest.raises(InputError, match="does not hold the argument `scale`"):
        load_model("run/weights.safetensors")
    assert_same_weights(start.load("run/weights.safetensors"), model)
    assert start.fingerprint and not start.train().fingerprint


def test_any_error_of_a_data_set_costs_no_steps(cli):
    class Failing(Crates):
        def __getitem__(self, index):
            if Path("run/tensorboard").exists() and next(reads) == 16:
                raise KeyError(index)
            return super().__getitem__(index)

    reads, options = itertools.count(), {"data": Failing(20), "out": "run", "steps": 3} | QUICK
    with pytest.raises(KeyError):
        diffpillars.train(CrateFinder(), **options)
    assert load_file("run/checkpoint.safetensors")["optimizer.conv.bias.step"] == 2


def test_the_callers_random_numbers_are_left_alone(cli):
    def draws(action):
        model = CrateFinder()
        seed_everything(1)
        action(model)
        return random.random(), np.random.rand(), float(torch.rand(()))

    data = Crates(4, noise=0.1)
    assert draws(lambda model: None) == draws(lambda model: model.prepare(data))
    assert draws(lambda model: None) == draws(lambda m: diffpillars.train(m, data=data, steps=1))


def test_resuming_notices_other_cameras(cli):
    options = {"out": "run", "resume": True} | QUICK
    diffpillars.train(CrateFinder(), data=sample(), steps=1, **options)
    with pytest.raises(InputError, match=r"cannot resume from .* other data"):
        diffpillars.train(CrateFinder(), data=sample(camera=CAMERA.orbit(5)), steps=2, **options)


class Oracle(diffpillars.Model):
    """It finds the first object of whichever of these samples it is shown."""

    def __init__(self, samples):
        super().__init__()
        self.samples, self.classes, self.unused = samples, samples[0].classes, torch.nn.Linear(1, 1)

    def predict(self, images, projections):
        shown = [next(x for x in self.samples if torch.equal(x.image, each)) for each in images]
        return Instances.stack([x.instances.select(slice(1)) for x in shown])


def test_an_ignored_object_need_not_be_found():
    boxes = torch.tensor([[0.0, 0, 1, 2, 2, 2, 0], [5, 0, 1, 2, 2, 2, 0]])
    for ignore, want in (([False, True], 100), ([False, False], 50), ([True, False], 0)):
        data = sample(instances=Instances(boxes, torch.tensor([0, 0]), ignore=torch.tensor(ignore)))
        assert diffpillars.evaluate(Oracle(data), data)["ap_3d"] == want


def test_a_subset_keeps_its_data_sets_names_and_rules(painted, streets, cli):
    kitti = diffpillars.open_dataset(painted)
    oracle, second = Oracle([*kitti]), Subset(Subset(kitti, [1, 0]), [0])
    curves = diffpillars.evaluate(oracle, second).evaluator.scores.curves
    assert {(c.objects, c.hits, c.false_positives) for c in curves if c.difficulty == "hard"} == {
        (1, 1, 0)
    }
    diffpillars.detect(oracle, data=second, out="found")
    assert [path.name for path in Path("found/data").iterdir()] == ["000001.txt"]
    cars = Subset(diffpillars.open_dataset(streets, "val"), [4, 2])
    model = diffpillars.train("streets-baam", data=cars, steps=1, batch_size=1, device="cpu")
    assert diffpillars.evaluate(model, cars)["frames"] == 2


class Summed(CrateFinder):
    def losses(self, batch, progress):
        return super().losses(batch, progress)["place"]


class Loose(CrateFinder):
    def __init__(self, config):
        super().__init__()
        self.config = config


class Nameless(CrateFinder):
    classes = ()


def sample(**changes):
    return [Sample(**vars(Crates(1)[0]) | changes)]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: diffpillars.train("clevr-huge"), "no preset 'clevr-huge': .* clevr-tiny"),
        (lambda: diffpillars.train("clevr-tiny", epochs=3), "no option epochs: .* steps"),
        (lambda: diffpillars.train("clevr-tiny", optimizer="lion"), "optimizer cannot be 'lion'"),
        (lambda: diffpillars.train("clevr-tiny", steps="5"), "steps cannot be '5'"),
        (lambda: diffpillars.train(torch.nn.Linear(1, 1)), "Recipe or a Model, got Linear"),
        (lambda: diffpillars.train(CrateFinder()), "give `data`"),
        (lambda: diffpillars.train(CrateFinder(), data=[]), "is empty"),
        (lambda: diffpillars.train(CrateFinder(), data=iter([])), "__len__ and __getitem__"),
        (lambda: diffpillars.train(CrateFinder(), data=[(1, 2)]), "must be a Sample, got tuple"),
        (lambda: diffpillars.train(CrateFinder(), data=Crates(2), bca=True), "change a recipe"),
        (lambda: diffpillars.train(Summed(), data=Crates(2)), "scalar tensors by name"),
        (lambda: diffpillars.train(CrateFinder(), data=sample(classes=("box",))), "label 'box'"),
        (
            lambda: diffpillars.train(
                CrateFinder(), data=sample(image=torch.full((3, 32, 48), 255.0))
            ),
            r"lie in \[0, 1\]",
        ),
        (lambda: sample(image=torch.zeros(32, 48, 3)), r"float tensor \[3, H, W\]"),
        (lambda: sample(camera=CAMERA.resized(8, 8)), "its camera is 8 x 8"),
        (lambda: sample(depth=torch.zeros(1, 32, 48)), "depth must have its image's shape"),
        (lambda: sample(instances=Instances(torch.zeros(1, 7) / 0, torch.tensor([0]))), "finite"),
        (lambda: diffpillars.train(Loose(FinderConfig(None)), data=Crates(2)), "read back"),
        (lambda: diffpillars.evaluate(Nameless(), Crates(1)), "index the model's classes"),
        (lambda: sample(classes=()), "must index its tuple of classes"),
        (lambda: sample(instances=Instances(torch.zeros(1, 6), torch.tensor([0]))), r"\[N, 7\]"),
        (lambda: diffpillars.evaluate(CrateFinder(), Crates(1), steps=2), "steps is not an option"),
        (lambda: diffpillars.build_model(diffpillars.preset("clevr-tiny")), "recipe.model"),
        (lambda: miniature().override({"model.layout.size": 1}), "model.layout has classes"),
    ],
)
def test_mistakes_raise_and_leave_nothing(call, says, cli):
    with pytest.raises(InputError, match=says):
        call()
    assert not [*Path().glob("runs/*/*.safetensors")]


def test_a_forward_of_ones_own_stays_wherever_it_is_inherited_from():
    class Network(torch.nn.Module):
        def forward(self, x):
            return x + 1

    class Plain(diffpillars.Model):
        def losses(self, batch, progress):
            return {"sum": batch + progress}

    assert Plain()(1, 2) == {"sum": 3}
    for bases in [(diffpillars.Model, Network), (Network, diffpillars.Model), (Plain, Network)]:
        assert type("Mine", bases, {})()(1) == 2
