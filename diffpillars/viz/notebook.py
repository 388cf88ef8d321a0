"""Pictures that a notebook shows."""

import io
from collections.abc import Sequence

from PIL import Image, ImageOps

from diffpillars.images import ImageLike, to_pillow
from diffpillars.structures import Sample, Scene

CELL = 400, 300  # the most that a sample takes up in a row of them


def show(image: ImageLike | Sample, scene: Scene | None = None) -> Image.Image:
    """An image as a picture that a notebook shows, with a scene's boxes or a sample's own."""
    from diffpillars.viz.overlay import with_boxes  # matplotlib is slow to import

    if not isinstance(image, Sample):
        picture = to_pillow(image)
        return picture if scene is None else with_boxes(picture, scene, sorted({*scene.labels}))
    picture = to_pillow(image.image)
    return with_boxes(picture, scene or image.scene, image.classes, scores=scene is not None)


def samples_png(samples: Sequence[Sample]) -> bytes:
    """The samples in a row, with their true boxes."""
    from diffpillars.viz.overlay import with_boxes

    pictures = [ImageOps.contain(to_pillow(sample.image), CELL) for sample in samples]
    height = max(picture.height for picture in pictures)
    row = Image.new("RGB", (sum(picture.width for picture in pictures), height), "white")
    left = 0
    for sample, picture in zip(samples, pictures, strict=True):
        row.paste(with_boxes(picture, sample.scene, sample.classes, scores=False), (left, 0))
        left += picture.width
    file = io.BytesIO()
    row.save(file, "png")
    return file.getvalue()
