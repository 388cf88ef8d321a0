"""Checkpoints of seeded numbers, laid out as the releases save theirs."""

import io
import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

FOLDER = Path(__file__).parents[1] / "data/checkpoints"
RELEASES = "gupnet", "deviant", "did-m3d", "caddn", "monoflex"


def stand_in_state(name):
    spec = json.loads((FOLDER / name / "tensors.json").read_text())
    fixed, state = load_file(FOLDER / name / "fixed.safetensors"), {}
    for key, (shape, dtype, *moments) in spec["tensors"].items():
        mean, std = (np.float64(fixed.get(x, x)) for x in moments)
        rng = np.random.RandomState(zlib.crc32(f"{spec['seed']}{key}".encode()))
        state[key] = torch.from_numpy(np.array(mean + std * rng.standard_normal(shape), dtype))
    return state


def write_stand_in(name, path, state=None):
    """CaDDN's and MonoFlex's are in the format before zip files, with NumPy 1's class names."""
    spec, buffer = json.loads((FOLDER / name / "tensors.json").read_text()), io.BytesIO()
    marks = {
        "$state": lambda _: state or stand_in_state(name),
        "$float64": np.float64,
        "$range": lambda ends: [*range(*ends)],
        "$tuple": tuple,
        "$zeros": torch.zeros,
    }

    def unmarked(node):
        return next((marks[key](value) for key, value in node.items() if key in marks), node)

    content = json.loads(json.dumps(spec["checkpoint"]), object_hook=unmarked)
    torch.save(content, buffer, _use_new_zipfile_serialization=spec["zip"])
    path.write_bytes(buffer.getvalue().replace(b"cnumpy._core.", b"cnumpy.core.", 1 - spec["zip"]))
    return path
