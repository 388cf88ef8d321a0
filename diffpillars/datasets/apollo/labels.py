"""ApolloCar3D's text files: poses, keypoints, GSNet's COCO form and the table of similarities."""

import gzip
import json
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from diffpillars.datasets.text_rows import finite_number, read_rows
from diffpillars.files import check_version, read_json, reading, write_json
from diffpillars.structures import Camera, Instances
from diffpillars.structures.camera import MAX_MAGNITUDE

FORMAT_VERSION = 1  # of the COCO files that `streets` writes
KEYPOINTS = 66
KEYPOINT_FLIP = (*range(57, -1, -1), 59, 58, 61, 60, 63, 62, 65, 64)  # each one's mirror image
WHEELS = 7, 20, 37, 50  # the keypoints at the wheels' centres

Number = Annotated[float, msgspec.Meta(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
CarId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Pose = tuple[Number, Number, Number, Number, Number, Number]


class _Label(msgspec.Struct):
    car_id: CarId
    pose: Pose
    area: Number
    score: Number | None = None


class _Image(msgspec.Struct):
    id: int
    file_name: str


class _Annotation(msgspec.Struct):
    image_id: int
    category_id: CarId
    pose: Pose
    bbox: tuple[Number, Number, Number, Number]
    keypoints: Annotated[list[Number], msgspec.Meta(min_length=198, max_length=198)]
    area: Number = 0


class _Coco(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    camera: Camera | None = None
    format_version: int = FORMAT_VERSION


def _column(
    rows: Sequence[Any], name: str, *shape: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    return torch.tensor([getattr(row, name) for row in rows], dtype=dtype).view(len(rows), *shape)


def read_poses(path: Path, *, scored: bool) -> Instances:
    """Reads a result file if `scored`, and otherwise a label file, which needs no scores."""
    with reading(path, "result file" if scored else "label file"):
        rows = msgspec.convert(read_json(path), list[_Label], strict=False)
        for i, row in enumerate(rows):
            if scored and row.score is None:
                raise ValueError(f"car {i} has no score")
            row.score = row.score if scored else 1.0
    poses = _column(rows, "pose", 6)
    ids = _column(rows, "car_id", dtype=torch.int64)
    scores = _column(rows, "score", dtype=torch.float64)
    areas = _column(rows, "area", dtype=torch.float64)
    return Instances.from_poses(poses, ids, scores=scores, areas=areas)


def write_poses(cars: Instances, path: Path) -> None:
    rows = zip(*(x.tolist() for x in (cars.poses, cars.ids, cars.scores, cars.areas)), strict=True)
    records = [
        {"car_id": car_id, "pose": pose, "score": score, "area": round(area), "visible_rate": 1.0}
        for pose, car_id, score, area in rows
    ]
    write_json(path, records, indent=1)


def read_keypoints(path: Path) -> Tensor:
    """One car's keypoints ``[66, 3]``, from its rows of index, u and v."""
    keypoints = torch.zeros(KEYPOINTS, 3)
    with reading(path, "keypoint file"):
        for row in _table(path, 3):
            if row[0] not in range(KEYPOINTS):
                raise ValueError(f"a keypoint's index must be 0 to {KEYPOINTS - 1}, got {row[0]:g}")
            keypoints[int(row[0])] = torch.tensor([*row[1:], 1])
    return keypoints


def read_similarities(path: Path) -> np.ndarray:
    """The toolkit's sim_mat.txt."""
    with reading(path, "similarity table"):
        table = _table(path)
        if not table.size or table.shape[0] != table.shape[1]:
            raise ValueError(f"it must be square, and has {len(table)} rows of {table.shape[1]}")
    return table


def _table(path: Path, columns: int = 0) -> np.ndarray:
    """A file's rows of numbers. By default, each must have as many as the first."""
    rows = []
    for number, fields in read_rows(path):
        columns = columns or len(fields)
        rows.append([finite_number(f"line {number}: each value", text) for text in fields])
        if len(fields) != columns:
            raise ValueError(f"line {number}: expected {columns} numbers, found {len(fields)}")
    return np.array(rows).reshape(len(rows), columns)


def read_coco(path: Path) -> tuple[dict[str, Instances], Camera | None]:
    """Each image's cars by its file's stem, and the camera if the file has one."""
    with reading(path, "COCO file", EOFError, zlib.error):
        is_packed = path.suffix.lower() == ".gz"
        fields = json.loads(gzip.decompress(path.read_bytes())) if is_packed else read_json(path)
        coco = msgspec.convert(fields, _Coco, strict=False)
        check_version(coco.format_version, FORMAT_VERSION)
        by_image = defaultdict(list)
        for row in coco.annotations:
            by_image[row.image_id].append(row)
        if unknown := by_image.keys() - {image.id for image in coco.images}:
            raise ValueError(f"a car has the image_id {min(unknown)}, which no image has")

    def cars(rows: list[_Annotation]) -> Instances:
        boxes_2d = _column(rows, "bbox", 4)
        keypoints = _column(rows, "keypoints", KEYPOINTS, 3)
        boxes_2d[:, 2:] += boxes_2d[:, :2]
        keypoints[..., 2] = keypoints[..., 2] > 0
        known = {"boxes_2d": boxes_2d, "keypoints": keypoints, "areas": _column(rows, "area")}
        return Instances.from_poses(
            _column(rows, "pose", 6), _column(rows, "category_id", dtype=torch.int64), **known
        )

    return {Path(x.file_name).stem: cars(by_image[x.id]) for x in coco.images}, coco.camera


def write_coco(labels: Mapping[str, Instances], camera: Camera, path: Path) -> None:
    """Writes GSNet's COCO form. `labels` maps each image's file name to its cars."""
    images = []
    annotations: list[dict[str, Any]] = []
    for number, (name, cars) in enumerate(labels.items()):
        images.append(
            {"id": number, "file_name": name, "width": camera.width, "height": camera.height}
        )
        sizes = cars.boxes_2d[:, 2:] - cars.boxes_2d[:, :2]
        keypoints = cars.keypoints.double() * torch.tensor([1, 1, 2])  # in COCO, 2 means visible
        columns = {
            "category_id": cars.ids,
            "pose": cars.poses,
            "area": cars.areas,
            "bbox": torch.cat([cars.boxes_2d[:, :2], sizes], dim=1),
            "keypoints": keypoints.flatten(1).round(decimals=2),
        }
        for row in zip(*(column.tolist() for column in columns.values()), strict=True):
            annotations.append(
                {"id": len(annotations), "image_id": number} | dict(zip(columns, row, strict=True))
            )
    write_json(
        path,
        {
            "format_version": FORMAT_VERSION,
            "camera": camera,
            "images": images,
            "annotations": annotations,
        },
        indent=-1,
    )
