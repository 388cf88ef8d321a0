"""The forms in which people have a CLEVR picture. Each comes with the camera that then fits it."""

import io
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from diffpillars import Camera


class Picture(NamedTuple):
    image: Image.Image
    camera: Camera


Form = Callable[[Picture, random.Random], Picture]


def in_turn(*forms: Form) -> Form:
    return lambda picture, rng: reduce(lambda done, form: form(done, rng), forms, picture)


def recolored(change: Callable[[Image.Image], Image.Image]) -> Form:
    return lambda picture, _: picture._replace(image=change(picture.image))


def curve(function: Callable[[float], float]) -> Form:
    """Applies the function to every sRGB value in [0, 1]."""
    table = [min(max(round(255 * function(level / 255)), 0), 255) for level in range(256)]
    return recolored(lambda image: image.point(3 * table))


def gain(factor: float) -> Form:
    return curve(lambda value: factor * value)


def tinted(*gains: float) -> Form:
    matrix = np.column_stack([np.diag(gains), np.zeros(3)])
    return recolored(lambda image: image.convert("RGB", tuple(matrix.flat)))


def saved_as(kind: str, **options: Any) -> Form:
    def reread(image: Image.Image) -> Image.Image:
        file = io.BytesIO()
        image.save(file, kind, **options)
        return Image.open(file).convert("RGB")

    return recolored(reread)


def resized(width: int, height: int) -> Form:
    return lambda picture, _: Picture(
        picture.image.resize((width, height)), picture.camera.resized(width, height)
    )


def pasted(picture: Picture, page: Image.Image, left: int, top: int) -> Picture:
    page.paste(picture.image, (left, top))
    return Picture(page, picture.camera.cropped(-left, -top, *page.size))


def padded(across: int, down: int, color: str) -> Form:
    def pad(picture: Picture, _: random.Random) -> Picture:
        size = picture.image.width + 2 * across, picture.image.height + 2 * down
        return pasted(picture, Image.new("RGBA", size, color), across, down)

    return pad


def opaque(form: Form) -> Form:
    return in_turn(form, recolored(lambda image: image.convert("RGB")))


def cropped(width: int, height: int) -> Form:
    def crop(picture: Picture, rng: random.Random) -> Picture:
        left = rng.randint(0, picture.image.width - width)
        top = rng.randint(0, picture.image.height - height)
        image = picture.image.crop((left, top, left + width, top + height))
        return Picture(image, picture.camera.cropped(left, top, width, height))

    return crop


def plotted(picture: Picture, _: random.Random, has_axes: bool = True) -> Picture:
    """As Matplotlib's `imshow` and `savefig` leave it."""
    figure = Figure()
    axes = figure.subplots()
    axes.imshow(picture.image)
    axes.set_title("A scene")
    axes.axis(has_axes)
    file = io.BytesIO()
    figure.savefig(file)
    image = Image.open(file)
    box = axes.get_window_extent()
    camera = picture.camera.resized(round(box.width), round(box.height))
    return Picture(image, camera.cropped(-round(box.x0), round(box.y1) - image.height, *image.size))


def screenshot(picture: Picture, rng: random.Random) -> Picture:
    """Enlarged or shrunk, in a light or dark window with a title bar, a side panel and text."""
    paper, panel, ink = rng.choice([("#fff", "#eee", "#222"), ("#1e1e1e", "#333", "#ccc")])
    page = Image.new("RGB", (1280, 800), paper)
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 220, 800), panel)
    draw.rectangle((0, 0, 1280, 40), "#3b5b92")
    for top in range(50, 780, 22):
        draw.text((12, top), f"CLEVR_val_{rng.randrange(10**6):06d}.png", ink, font_size=14)
    for top in (56, 78, 750, 772):
        draw.text((240, top), "plt.imshow(load(path))  # a scene " * 3, ink, font_size=15)
    width = 3 * rng.randint(130, 300)
    picture = resized(width, 2 * width // 3)(picture, rng)
    left = rng.randint(240, 1260 - width)
    top = rng.randint(104, 740 - picture.image.height)
    return pasted(picture, page, left, top)


def recamera(change: Callable[[Camera], Camera]) -> Form:
    return lambda picture, _: picture._replace(camera=change(picture.camera))


def focal_times(factor: float) -> Form:
    return recamera(
        lambda camera: replace(camera, focal=np.multiply(factor, camera.focal).tolist())
    )


WHOLE_FRAMES: dict[str, Form] = {
    "unchanged": in_turn(),
    "white border of 6 pixels": opaque(padded(6, 6, "white")),
    "black border of 1 pixel": opaque(padded(1, 1, "black")),
    "black bars at the sides": opaque(padded(44, 0, "black")),
    "padded to a square in black": opaque(padded(0, 80, "black")),
    "padded to a square in grey": opaque(padded(0, 80, "#727272")),
    "transparent margins": padded(30, 20, "#0000"),
    "Matplotlib figure": plotted,
    "Matplotlib figure without axes": partial(plotted, has_axes=False),
    "screenshot": screenshot,
    "screenshot as JPEG": in_turn(screenshot, saved_as("JPEG", quality=75)),
    "bars, shrunk to 224 × 224": in_turn(opaque(padded(0, 80, "black")), resized(224, 224)),
    "JPEG of quality 30": saved_as("JPEG", quality=30),
    "GIF": saved_as("GIF"),
    "shrunk to 192 × 128": resized(192, 128),
    "enlarged to 1440 × 960": resized(1440, 960),
    "stretched to 224 × 224": resized(224, 224),
    "18% darker": gain(0.82),
    "18% brighter": gain(1.18),
    "35% darker": gain(0.65),
    "40% brighter": gain(1.4),
    "gamma 0.7": curve(lambda value: value**0.7),
    "gamma 1.4": curve(lambda value: value**1.4),
    "30% more contrast": recolored(lambda image: ImageEnhance.Contrast(image).enhance(1.3)),
    "automatic contrast": recolored(partial(ImageOps.autocontrast, preserve_tone=True)),
    "warmer": tinted(1.08, 1, 0.9),
    "darker, with a border, as JPEG": in_turn(
        gain(0.85), opaque(padded(11, 11, "white")), saved_as("JPEG", quality=75)
    ),
}
CROPS: dict[str, Form] = {
    "crop of 400 × 280": cropped(400, 280),
    "crop of 320 × 320": cropped(320, 320),
    "crop of 320 × 240": cropped(320, 240),
    "crop of 320 × 320, darker, with a border": in_turn(
        cropped(320, 320), gain(0.85), opaque(padded(6, 6, "white"))
    ),
    "crop of 240 × 160": cropped(240, 160),
    "crop of 240 × 160, enlarged": in_turn(cropped(240, 160), resized(480, 320)),
    "crop of 192 × 192": cropped(192, 192),
    "crop of 120 × 100": cropped(120, 100),
}
WITH_CAMERAS: dict[str, Form] = {
    "true camera": in_turn(),
    "true camera, Matplotlib figure": plotted,
    "true camera, 18% darker": gain(0.82),
    "camera 10° too high": recamera(lambda camera: camera.orbit(0, 10)),
    "camera 10° too low": recamera(lambda camera: camera.orbit(0, -10)),
    "camera 40° round": recamera(lambda camera: camera.orbit(40)),
    "focal length 25% too long": focal_times(1.25),
    "focal length 25% too short": focal_times(0.75),
}
