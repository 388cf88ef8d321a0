"""Pascal3D+'s MATLAB files: an image's annotation, and the CAD models."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from diffpillars.datasets.apollo.labels import Number
from diffpillars.datasets.apollo.mesh_files import checked_mesh
from diffpillars.datasets.matlab import read_variable
from diffpillars.datasets.pascal3d.viewpoint import FOCAL, Viewpoint
from diffpillars.files import reading
from diffpillars.images import Size
from diffpillars.structures import Camera
from diffpillars.structures.meshes import Mesh

KEYPOINTS = (
    *("left_front_wheel", "left_back_wheel", "right_front_wheel", "right_back_wheel"),
    *("upper_left_windshield", "upper_right_windshield"),
    *("upper_left_rearwindow", "upper_right_rearwindow"),
    *("left_front_light", "right_front_light", "left_back_trunk", "right_back_trunk"),
)
KEYPOINT_FLIP = 2, 3, 0, 1, 5, 4, 7, 6, 9, 8, 11, 10  # each one's mirror image
WHEELS = 0, 1, 2, 3
VISIBLE = 1  # an anchor's status

Kind = TypeVar("Kind")


class _Anchor(msgspec.Struct):
    location: tuple[Number, Number] | None = None
    status: Number = 0


class _Object(msgspec.Struct):
    bbox: tuple[Number, Number, Number, Number]
    truncated: Number = 0
    occluded: Number = 0
    cad_index: int = 0
    anchors: dict[str, _Anchor] = {}
    viewpoint: dict[str, Any] = {}


class _Named(msgspec.Struct):
    name: str = msgspec.field(name="class")


class _Size(msgspec.Struct):
    width: Annotated[int, msgspec.Meta(ge=1)]
    height: Annotated[int, msgspec.Meta(ge=1)]


class _Record(msgspec.Struct):
    size: _Size
    objects: list[dict[str, Any]] | dict[str, Any] = []  # a single object is not in a list


class Car(NamedTuple):
    """One labelled car, in the file's own pixels."""

    box: tuple[float, ...]  # left, top, right and bottom
    is_whole: bool  # neither occluded nor truncated
    viewpoint: Viewpoint | None  # None if none was fitted
    model: int  # the index of its CAD model, from 0
    keypoints: list[tuple[float, float, float]]  # u, v, and 1 if it is visible. Otherwise all are 0


class CadModel(NamedTuple):
    mesh: Mesh
    keypoints: np.ndarray  # [12, 3], with NaN for a point that the model lacks


def read_annotation(path: Path) -> tuple[Camera, list[Car]]:
    """The image's camera and its cars. Objects of other classes are passed over."""
    with reading(path, "annotation"):
        record = _convert(_plain(read_variable(path, "record")), _Record)
        cars = []
        objects = record.objects if isinstance(record.objects, list) else [record.objects]
        for number, item in enumerate(objects, start=1):
            with _naming(f"object {number}"):
                if _convert(item, _Named).name == "car":
                    cars.append(_car(_convert(item, _Object)))
        return Camera.level(FOCAL, Size(record.size.height, record.size.width)), cars


def read_cad_models(path: Path) -> list[CadModel]:
    """The models of CAD/car.mat, in their own frame."""
    with reading(path, "CAD file"):
        value = read_variable(path, "car")
        models = []
        for number, fields in enumerate(value if isinstance(value, list) else [value], start=1):
            with _naming(f"model {number}"):
                models.append(_cad_model(fields))
        return models


@contextmanager
def _naming(part: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise ValueError(f"{part}: {error}") from error


def _plain(value: Any) -> Any:
    """The value in Python's own types. A struct's empty fields are left out."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        fields = {name: _plain(field) for name, field in value.items()}
        return {name: field for name, field in fields.items() if field != []}
    return [_plain(each) for each in value] if isinstance(value, list) else value


def _convert(value: Any, kind: type[Kind]) -> Kind:
    return msgspec.convert(value, kind, strict=False)  # MATLAB's whole numbers are often floats


def _car(item: _Object) -> Car:
    left, top, right, bottom = item.bbox
    if right < left or bottom < top:
        raise ValueError(f"its bbox must be x1, y1, x2 and y2, got {[*item.bbox]}")
    if unknown := item.anchors.keys() - {*KEYPOINTS}:
        raise ValueError(f"a car has no anchor named {min(unknown)}")
    keypoints = []
    for name in KEYPOINTS:
        anchor = item.anchors.get(name, _Anchor())
        if anchor.status == VISIBLE and anchor.location:
            keypoints.append((*anchor.location, 1.0))
        else:
            keypoints.append((0.0, 0.0, 0.0))
    viewpoint = _fitted(item.viewpoint)
    if viewpoint and item.cad_index < 1:
        raise ValueError("it has a viewpoint, and so needs a cad_index of 1 or more")
    is_whole = not (item.occluded or item.truncated)
    return Car(item.bbox, is_whole, viewpoint, item.cad_index - 1, keypoints)


def _fitted(fields: dict[str, Any]) -> Viewpoint | None:
    """The viewpoint, or None if it is empty or partial, or if its distance was left at 0."""
    if not fields.keys() >= {*Viewpoint._fields} or fields["distance"] == 0:
        return None
    values = []
    for name in Viewpoint._fields:
        with _naming(f"viewpoint.{name}"):
            values.append(msgspec.convert(fields[name], Number))
            if name in ("distance", "focal", "viewport") and values[-1] <= 0:
                raise ValueError(f"it must be positive, got {values[-1]:g}")
    return Viewpoint(*values)


def _cad_model(fields: Any) -> CadModel:
    if not (isinstance(fields, dict) and {"vertices", "faces"} <= fields.keys()):
        raise ValueError("it must be a struct with `vertices` and `faces`")
    vertices = np.array(fields["vertices"], float, ndmin=2)
    faces = np.array(fields["faces"], float, ndmin=2)
    mesh = checked_mesh(vertices, faces)
    low, high = mesh.vertices[mesh.faces.flatten()].aminmax(dim=0)
    diagonal = float((high - low).norm())
    if not (0.5 < diagonal < 2 and (high - low).min() > 0.01):
        raise ValueError(f"it must be a solid whose box has a diagonal near 1, got {diagonal:.3g}")
    keypoints = np.full((len(KEYPOINTS), 3), np.nan)
    for i, name in enumerate(KEYPOINTS):
        if point := _plain(fields.get(name)):
            with _naming(name):
                keypoints[i] = msgspec.convert(point, tuple[Number, Number, Number])
    return CadModel(mesh, keypoints)
