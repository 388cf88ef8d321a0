"""`export_onnx`: writes a whole detector, from an image and a projection to boxes, as ONNX."""

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from diffpillars.errors import InputError
from diffpillars.files import atomic, check_not_sources
from diffpillars.io.locks import claim
from diffpillars.models.base import Model
from diffpillars.models.catalog import load_model
from diffpillars.models.detection import as_instances
from diffpillars.models.detector import Detector
from diffpillars.models.ranking import best_indices
from diffpillars.structures import Camera

if TYPE_CHECKING:
    from onnx import ModelProto

INPUTS = "images", "projections"


class _Graph(nn.Module):
    """A detector's `predict` as a `forward`, with its objects sorted by score."""

    def __init__(self, detector: Detector[Any]) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor, projections: Tensor) -> dict[str, Tensor]:
        found = as_instances(self.detector.predict(images, projections))
        order = best_indices(found.scores.masked_fill(found.labels < 0, -1), found.count)
        return found.gather(order).fields()


def export_onnx(
    model: Model[Any] | str | Path, out: str | Path, *, overwrite: bool = False
) -> None:
    """Writes a detector's `predict` as one file of standard ONNX operators.

    Its inputs are `images` ``[1, 3, H, W]``, as float32 sRGB in [0, 1], and `projections`
    ``[1, 3, 4]``, as float64. A model whose `transform` is "stretch" takes its `image_size`, and
    any other takes any H and W. The outputs are `boxes`, `labels`, `scores` and any `boxes_2d`, by
    falling score and padded with the label -1. The metadata's `classes` names the labels.

    Args:
        model: A `Detector`, such as CaDDN, GUPNet, DEVIANT or DID-M3D, or its weights file.
        out: The file to write.
        overwrite: Whether it may replace a file.
    """
    import onnx  # slow to import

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
    with claim(out.parent, [out], overwrite), atomic(out) as partial:
        graph = _whole_graph(model, example)
        onnx.helper.set_model_props(graph, {"classes": json.dumps(model.classes)})
        onnx.save(graph, partial, format="protobuf")


def _whole_graph(model: Detector[Any], example: tuple[Tensor, Tensor]) -> "ModelProto":
    """The graph of `predict`, after that of its transform's `exported_fit`, if there is one."""
    from onnx import compose

    network = _Graph(model).eval().requires_grad_(False)
    outputs = [*network(*example)]
    transform = model.input_transform
    fit = transform.exported_fit()
    if fit is None:
        return _traced(network, example, "", outputs, transform.any_size)
    # They are traced apart, as a network cannot be traced with sizes that are read from a tensor.
    fitted = [f"fitted_{name}" for name in INPUTS]
    first = _traced(fit.eval(), example, "", fitted, any_size=True)
    first = compose.add_prefix(first, "fit/", rename_inputs=False, rename_outputs=False)
    second = _traced(network, example, "fitted_", outputs, any_size=True)
    return compose.merge_models(first, second, [(name, name) for name in fitted])


def _traced(
    module: nn.Module,
    example: tuple[Tensor, Tensor],
    prefix: str,
    outputs: list[str],
    any_size: bool,
) -> "ModelProto":
    """A module's graph, with `prefix` before the names of its inputs and of their sizes."""
    axes = {2: f"{prefix}height", 3: f"{prefix}width"} if any_size else None
    program: Any = torch.onnx.export(
        module,
        example,
        input_names=[prefix + name for name in INPUTS],
        output_names=outputs,
        dynamic_shapes=(axes, None),
        verbose=False,
    )
    return program.model_proto
