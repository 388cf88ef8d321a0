"""The files in tests/data/released. As a script, this writes them: see the README there."""

import hashlib
import json
import os
import shlex
import shutil
import sys
import tarfile
import tempfile
from importlib import import_module
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

FOLDER = Path(__file__).resolve().parents[1] / "data" / "released"
COMMON = (
    "--no-imagenet --device cpu --training.batch-size 2 --training.precision fp32 "
    "--training.warmup-steps 0 --training.decay-share 0"
)
ENCODER = (
    "--model.encoder.backbone.stages 2 --model.encoder.lifted-stages 2 --model.encoder.channels 8 "
    "--model.encoder.aspp-width 8 --model.encoder.grid.shape 32 32 2"
)
PILLARS = (
    f"clevr-small --data clevr --model.image-size 48 32 {ENCODER} "
    "--model.detector.unet.widths 16 --model.detector.unet.heads 1 "
    "--model.renderer.unet.widths 16 --model.renderer.unet.heads 1 "
    "--model.renderer.unet.pixel-width 8"
)
DETECTOR = "--data clevr --model.image-size 64 32"
RUNS = {
    "3fa9ca5": {
        "pillars": PILLARS,
        "caddn": f"clevr-caddn {DETECTOR} {ENCODER} --model.widths 8 8 --model.layers 1 "
        "--model.merged-width 8 --training.optimizer adamw",
        "did-m3d": f"clevr-did-m3d {DETECTOR} --model.head-width 16 --model.task-periods 0 "
        "--training.optimizer adam",
        "baam": "streets-baam --data streets --model.image-size 96 64 --model.rcnn.width 8 "
        "--model.rcnn.box-width 8 --model.rcnn.keypoint-width 8 --model.rcnn.rois 4 "
        "--model.shape-head divided --model.templates 79 8 4 --training.optimizer adamw",
    },
    "9a334d0": {
        "pillars": PILLARS,
        "dd3d": f"clevr-dd3d {DETECTOR} --model.head-width 16 --model.tower-layers 1 "
        "--training.optimizer sgd",
        "blobgan": "clevr-blobgan --data clevr --model.discriminator-widths 8 8 8 "
        "--model.layout-width 8 --model.noise 8 --model.encoder-widths 8 8 8",
    },
}
DATA = (
    "generate --out clevr --count 2 --width 48 --height 32 --edits --samples 2",
    "streets --out streets --count 2 --width 96 --height 64",
)
KEYS = "step", "exp_avg", "exp_avg_sq", "momentum"


def unpack(commit, run=None):
    """Puts a release's data and a run into the current folder. Returns what is known of the run."""
    for name in filter(None, ("data", run)):
        shutil.unpack_archive(FOLDER / commit / f"{name}.tar.xz", filter="data")
    return json.loads((FOLDER / commit / "expected.json").read_text()).get(run)


def digest(tensors):
    """Of their values in order, so that it does not depend on their names."""
    content = b"".join(t.detach().double().contiguous().numpy().tobytes() for t in tensors)
    return hashlib.sha256(content).hexdigest()[:16]


def state_digests(state):
    """Of a `TrainState`'s model, EMA and optimisers, today or in either release."""
    if hasattr(state, "optimizers"):
        ema = state.ema
        moments = []
        for optimizer in state.optimizers.values():
            own = optimizer.state_dict()
            for name, _ in optimizer.module.named_parameters():
                moments += [own[f"{name}.{key}"] for key in KEYS if f"{name}.{key}" in own]
    else:
        ema = state.average
        states = dict(state.optimizer.state)
        for parameter, momentum in zip(state.muon.parameters, state.muon.momenta, strict=True):
            states[parameter] = {"momentum": momentum}
        moments = [
            states[p][key] for p in state.model.parameters() for key in KEYS if key in states[p]
        ]
    return {
        "model": digest(state.model.state_dict().values()),
        "ema": digest(ema.state_dict().values()),
        "optimizers": digest(moments),
    }


def last_losses(run):
    """The loss terms of the last step in a run's log."""
    log = EventAccumulator(f"{run}/tensorboard").Reload()
    return {tag: log.Scalars(tag)[-1].value for tag in log.Tags()["scalars"] if "loss" in tag}


def command(line):
    assert import_module("diffpillars.cli").main(shlex.split(line)) == 0, line


def write_repetitive_weights(line, path):
    """Every tensor gets one value of its own. Its gradients then repeat too, and compress well."""
    command(f"{line} --out scratch --overwrite --training.steps 1")
    model = import_module("diffpillars.models.catalog").load_model("scratch/weights.safetensors")
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        value = 0.5 + torch.rand(()).item()
        if parameter.dim() > 1:
            value /= parameter[0].numel()
        elif not name.endswith("weight"):
            value /= 10
        parameter.detach().fill_(value)
    model.save(path)


def write_run(name, line):
    """Takes two steps in the folder `name`, and a third in a copy. Returns what it saw."""
    state_class = import_module("diffpillars.training.state").TrainState
    load_model = import_module("diffpillars.models.catalog").load_model
    write_repetitive_weights(line, "start.safetensors")
    states = []
    plain = state_class.__init__

    def remembering(state, *args, **options):
        plain(state, *args, **options)
        states.append(state)

    state_class.__init__ = remembering
    command(f"{line} --out {name} --init start.safetensors --training.steps 2")
    state_class.__init__ = plain
    shutil.rmtree(f"{name}/tensorboard")
    shutil.rmtree("scratch")
    shutil.copytree(name, "scratch")
    command(f"{line} --out scratch --resume --training.steps 3")
    return {
        "line": line,
        "state": state_digests(states[0]),
        "weights": digest(load_model(f"{name}/weights.safetensors").state_dict().values()),
        "third_losses": last_losses("scratch"),
    }


def shrink_templates():
    """The cars' meshes would be most of the files. One is kept whole, as car.obj."""
    shutil.copy("streets/car_deform_result/0.obj", "car.obj")
    for path in Path("streets/car_deform_result").glob("*.obj"):
        vertices = [line for line in path.read_text().splitlines() if line.startswith("v ")]
        faces = [f"f {i} {i + 1} {i + 2}" for i in range(1, 5)]
        path.write_text("\n".join([*vertices[::170], *faces]))


def pack(archive, *names):
    with tarfile.open(archive, "w:xz") as files:
        for name in names:
            files.add(name)


def main(commit):
    package = Path(import_module("diffpillars").__file__).parent
    assert FOLDER.parents[2] not in package.parents, "put the release's checkout on PYTHONPATH"
    os.chdir(tempfile.mkdtemp())
    for line in DATA:
        command(line)
    shrink_templates()
    shutil.copy(package / "assets/demo.png", "demo.png")
    command(f"detect demo.png --camera {package}/assets/demo-camera.json --out scenes")
    out = FOLDER / commit
    out.mkdir(exist_ok=True)
    pack(out / "data.tar.xz", "clevr", "streets", "car.obj", "scenes")
    expected = {}
    for name, line in RUNS[commit].items():
        expected[name] = write_run(name, f"train {line} {COMMON}")
        pack(out / f"{name}.tar.xz", name)
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
