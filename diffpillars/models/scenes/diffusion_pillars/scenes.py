"""The scenes that DiffusionPillars reads off its maps, and those that it can draw."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from diffpillars.errors import InputError
from diffpillars.io.migrations.scenes import translators
from diffpillars.io.weights import PAPER_FINGERPRINT
from diffpillars.models.scenes.diffusion_pillars.config import DiffusionPillarsConfig
from diffpillars.models.scenes.diffusion_pillars.layout import Layout
from diffpillars.models.scenes.diffusion_pillars.sizes import check_shape
from diffpillars.runtime.precision import no_autocast
from diffpillars.structures import Camera, Prediction, Scene, SceneObject
from diffpillars.structures.instances import class_indices


class BEVMaps(NamedTuple):
    """What the model infers from a batch of images."""

    layout: Tensor  # [B, channels, Y, X]
    appearance: Tensor  # [B, appearance, Y, X]
    lamps: Tensor  # [B, L, 3]


class SampledScene(NamedTuple):
    """A new scene, and its render from its own camera."""

    scene: Scene
    image: Tensor  # [3, H, W]


def decode_scenes(
    maps: BEVMaps,
    layout: Layout,
    cameras: Sequence[Camera],
    fingerprint: str | None,
    min_score: float | None = None,
) -> list[Prediction]:
    """Each image's scene, whose appearances belong to the weights with this fingerprint."""
    with no_autocast(maps.layout.device):
        found = layout.decode(maps.layout, min_score=min_score)
        appearance, background = layout.pool(maps.appearance, found.boxes)
    found = found.map(Tensor.cpu)
    appearance = appearance.cpu()
    backgrounds = background.tolist()
    lamps = maps.lamps.tolist()
    predictions = []
    for b, camera in enumerate(cameras):
        exists = found.labels[b] >= 0
        rows = found.select(b, exists)
        columns = [field.tolist() for field in (*rows, appearance[b, exists])]
        objects = tuple(
            SceneObject(layout.config.classes[label], score, box, vector)
            for box, label, score, vector in zip(*columns, strict=True)
        )
        scene = Scene(camera, backgrounds[b], objects, fingerprint, lamps[b])
        predictions.append(Prediction(scene, rows))
    return predictions


def drawable(scene: Scene, config: DiffusionPillarsConfig, fingerprint: str | None) -> Scene:
    """The scene as the weights with this fingerprint can draw it, or an error that says why not."""
    if not scene.weights or not fingerprint or scene.weights == fingerprint:
        _check(scene, config, config.layout.appearance)
        return scene
    translator = translators().get((scene.weights, fingerprint))
    if translator is None:
        former = 'the weights "paper"' if scene.weights == PAPER_FINGERPRINT else "the former"
        raise InputError(
            f"the scene was made by weights {scene.weights}, and its appearances mean "
            f"nothing to weights {fingerprint}: render with {former}, or detect again"
        )
    _check(scene, config, translator.old)
    return translator(scene, fingerprint)


def _check(scene: Scene, config: DiffusionPillarsConfig, length: int) -> None:
    """Raises if the classes, lamps or picture's shape do not suit, or an appearance's length."""
    class_indices(scene.labels, config.layout.classes)
    config.solids.lamps_or_usual(scene.lamp_positions[None])
    check_shape(scene.camera.size)
    vectors = {f"object {i}'s appearance": item.appearance for i, item in enumerate(scene.objects)}
    vectors["the background"] = scene.background
    for name, vector in vectors.items():
        if len(vector) != length:
            raise InputError(f"{name} must have {length} values, got {len(vector)}")
