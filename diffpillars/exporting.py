"""`export_onnx`: writes a whole detector, from an image and a projection to boxes, as ONNX."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diffpillars.errors import InputError
from diffpillars.files import atomic, check_not_sources
from diffpillars.locks import claim
from diffpillars.models.base import Model
from diffpillars.models.catalog import load_model
from diffpillars.models.detector import Detector
from diffpillars.models.ranking import best_indices
from diffpillars.structures import Camera, Instances


class _Graph(nn.Module):
    def __init__(self, detector: Model[Any]) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor, projections: Tensor) -> dict[str, Tensor]:
        found = self.detector.predict(images, projections)
        found = Instances(*found) if isinstance(found, tuple) else found
        order = best_indices(found.scores.masked_fill(found.labels < 0, -1), found.count)
        return found.gather(order).fields()


def export_onnx(
    model: Model[Any] | str | Path, out: str | Path, *, overwrite: bool = False
) -> None:
    """Writes a detector's `predict` as one file of standard ONNX operators.

    Its inputs are `images` ``[1, 3, H, W]``, as float32 sRGB in [0, 1], and `projections`
    ``[1, 3, 4]``, as float64. A model with the published conventions takes any H and W, and any
    other its `image_size`. The outputs are `boxes`, `labels`, `scores` and any `boxes_2d`, by
    falling score and padded with the label -1. The metadata's `classes` names the labels.

    Args:
        model: A `Detector`, such as CaDDN, GUPNet, DEVIANT or DID-M3D, or its weights file.
        out: The file to write.
        overwrite: Whether it may replace a file.
    """
    out = Path(out)
    if isinstance(model, Model):
        model = copy.deepcopy(model).cpu()
    else:
        check_not_sources([out], [model])
        model = load_model(model)
    if not isinstance(model, Detector):
        raise InputError(
            f"{type(model).__name__} cannot be exported: only a `Detector` can, such as CaDDN, "
            "GUPNet, DEVIANT or DID-M3D"
        )
    width, height = model.config.image_size
    camera = Camera.look_at((0, 0, 0), (1, 0, 0), focal=width / 2, width=width, height=height)
    example = torch.zeros(1, 3, height, width), camera.projection()[None]
    sides = {2: "height", 3: "width"} if model.mixes_sizes else None
    graph = _Graph(model).eval().requires_grad_(False)
    with claim(out.parent, [out], overwrite), atomic(out) as partial:
        program: Any = torch.onnx.export(
            graph,
            example,
            output_names=[*graph(*example)],
            dynamic_shapes=(sides, None),
            verbose=False,
        )
        program.model.metadata_props["classes"] = json.dumps(model.classes)
        program.save(partial, external_data=False)
