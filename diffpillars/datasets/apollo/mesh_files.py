"""Mesh files: OBJ, and ApolloCar3D's car models, whose pickles are read without running them."""

import io
import pickle
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from diffpillars.errors import InputError
from diffpillars.files import ASSETS, atomic, files_by_stem, read_fields, read_text, reading
from diffpillars.structures.meshes import Mesh, merge_meshes

GSNET_SHRINK = 2.85  # GSNet's templates are this many times too small
UPRIGHT = -1.0, -1.0, 1.0  # from the stored frame to the one that poses act on
TEMPLATES_FOLDER = "car_deform_result"
MODELS_FOLDER = "car_models"
_NUMPY_NAMES = "_reconstruct", "ndarray", "dtype", "_frombuffer"  # that a pickled array uses


class _Recorded:
    """Takes the place of a NumPy class in a pickle, and only records its arguments."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _DataOnly(pickle._Unpickler):
    """Python's own unpickler, since the one in C allocates any size that a file states."""

    dispatch = pickle._Unpickler.dispatch.copy()
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]  # a bytearray is allocated first

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module.startswith("numpy") and name in _NUMPY_NAMES:
            return _Recorded
        if (module, name) == ("_codecs", "encode"):  # Python 3's bytes, in the older protocols
            return lambda text, _: text
        raise ValueError(
            f"it names {module}.{name}, and a pickled class is never loaded, as that can run code. "
            "Use ApolloScape's JSON copies of the meshes, in car_models_json. OBJ files and "
            "pickles of plain `vertices` and `faces` arrays are read too"
        )


def _unpickled(data: bytes) -> Any:
    try:
        return _DataOnly(io.BytesIO(data), encoding="latin1").load()
    except (EOFError, LookupError, struct.error) as error:  # whose own words explain nothing
        raise ValueError("it is damaged or cut short, or is not a pickle") from error


def _array(value: Any) -> np.ndarray:
    if not isinstance(value, _Recorded):
        return np.array(msgspec.convert(value, list[tuple[float, float, float]]))
    if value.state:
        _, shape, dtype, is_fortran, data = value.state
    else:
        data, dtype, shape, order = value.arguments[:4]
        is_fortran = order == "F"
    code = dtype.arguments[0]  # such as "f8"
    if code not in [kind + str(size) for kind in ("f", "i", "u") for size in (1, 2, 4, 8)]:
        raise ValueError(f"its arrays must hold numbers, got the type {code}")
    data = data.encode("latin1") if isinstance(data, str) else data
    byte_order = dtype.state[1]
    return np.frombuffer(data, byte_order + code).reshape(shape, order="F" if is_fortran else "C")


def checked_mesh(vertices: np.ndarray, faces: np.ndarray) -> Mesh:
    """A file's mesh, after checks. Files count vertices from 1, and the result from 0."""
    for name, table in (("vertices", vertices), ("faces", faces)):
        if not len(table) or table.shape[1:] != (3,) or not (np.abs(table) < 1e9).all():
            raise ValueError(f"its {name} must be one or more rows of three finite numbers")
    if not np.isin(faces, np.arange(len(vertices)) + 1).all():
        raise ValueError(f"its faces must count the vertices from 1 to {len(vertices)}")
    return Mesh(
        torch.from_numpy(vertices.astype(np.float32)), torch.from_numpy(faces.astype(np.int64) - 1)
    )


def read_mesh(path: Path) -> Mesh:
    """An OBJ, or a pickle or JSON of `vertices` and `faces`, as it is stored."""
    with reading(path, "mesh", Exception):  # a damaged pickle can fail in any way
        if path.suffix.lower() == ".obj":
            text = read_text(path, errors="replace")  # names and comments may be in any encoding
            return checked_mesh(*_obj(text))
        if path.suffix.lower() == ".json":
            fields = read_fields(path)
        else:
            fields = _unpickled(path.read_bytes())
        if not (isinstance(fields, dict) and {"vertices", "faces"} <= fields.keys()):
            raise ValueError("it must hold `vertices` and `faces`")
        return checked_mesh(_array(fields["vertices"]), _array(fields["faces"]))


def _obj(text: str) -> tuple[np.ndarray, np.ndarray]:
    vertices: list[tuple[float, ...]] = []
    faces: list[tuple[int, ...]] = []
    for number, line in enumerate(text.lower().splitlines(), start=1):
        kind, *fields = line.partition("#")[0].split() or [""]
        try:
            if kind == "v":
                x, y, z = map(float, fields[:3])
                vertices.append((x, y, z))
            elif kind == "f":
                if "/" in line:  # each vertex's number is followed by those of other tables
                    fields = [field.partition("/")[0] for field in fields]
                ring = list(map(int, fields))
                if min(ring) < 0:  # counted back from the last vertex. A 0 stays, and is refused
                    ring = [i if i >= 0 else len(vertices) + 1 + i for i in ring]
                first, second, third, *rest = ring
                faces.append((first, second, third))
                if rest:
                    faces += [(first, a, b) for a, b in pairwise(ring[2:])]
        except ValueError:
            raise ValueError(
                f"line {number}: expected numbers separated by spaces, found {line[:80]!r}"
            ) from None
    return np.array(vertices).reshape(-1, 3), np.array(faces).reshape(-1, 3)


def write_obj(meshes: Mesh, path: Path) -> None:
    """Writes meshes ``[N, V, 3]`` of one topology as the objects car_0, car_1 and so on."""
    faces = (merge_meshes(*meshes).faces + 1).view(len(meshes.vertices), *meshes.faces.shape)
    with atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
        for i, (points, triangles) in enumerate(zip(meshes.vertices, faces, strict=True)):
            file.write(f"o car_{i}\n")
            file.write("v %.5f %.5f %.5f\n" * len(points) % (*points.flatten().tolist(),))
            file.write("f %d %d %d\n" * len(triangles) % (*triangles.flatten().tolist(),))


def read_car_meshes(folder: Path) -> dict[int, Mesh]:
    """GSNet's <id>.obj or the official <name>.pkl, by car id, in metres and ready to pose."""
    names = read_text(ASSETS / "apollo_cars.txt").lower().split()
    meshes = {}
    for stem, path in files_by_stem(folder, "", suffixes=(".obj", ".pkl", ".json")).items():
        if stem.isdecimal() or stem.lower() in names:
            vertices, faces = read_mesh(path)
            scale = GSNET_SHRINK if stem.isdecimal() else 1
            car_id = int(stem) if stem.isdecimal() else names.index(stem.lower())
            meshes[car_id] = Mesh(vertices * torch.tensor(UPRIGHT) * scale, faces)
    if not meshes:
        raise InputError(f"{folder} has no mesh named by a car id or by ApolloCar3D's car models")
    return meshes


def read_templates(folder: Path) -> Mesh:
    meshes = read_car_meshes(folder)
    first = meshes[min(meshes)]
    for car_id in range(max(meshes) + 1):
        if car_id not in meshes:
            raise InputError(f"{folder} has no {car_id}.obj")
        vertices, faces = meshes[car_id]
        if vertices.shape != first.vertices.shape or not torch.equal(faces, first.faces):
            raise InputError(
                f"the templates in {folder} must share their faces, and {car_id} differs"
            )
    return Mesh(torch.stack([meshes[i].vertices for i in range(len(meshes))]), first.faces)


def write_templates(templates: Mesh, folder: Path) -> None:
    """Writes <id>.obj files, in GSNet's frame and scale."""
    for car_id, vertices in enumerate(templates.vertices * torch.tensor(UPRIGHT) / GSNET_SHRINK):
        write_obj(Mesh(vertices[None], templates.faces), folder / f"{car_id}.obj")
