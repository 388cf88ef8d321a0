"""Images as files and as ``[3, H, W]`` sRGB tensors."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from diffpillars.errors import InputError
from diffpillars.files import atomic, reading

MAX_PIXELS = 160_000_000  # a medium-format camera gives 151 million

ImageLike = Tensor | np.ndarray | Image.Image | str | Path


class Size(NamedTuple):
    """The size of an image or a map, in the order of a tensor's axes.

    Only options such as `image_size` give the width first, as people write a size.
    """

    height: int
    width: int

    @classmethod
    def of(cls, images: Tensor) -> Self:
        """The size of a tensor ``[..., H, W]``."""
        return cls(images.shape[-2], images.shape[-1])

    @classmethod
    def from_option(cls, width_height: Sequence[int]) -> Self:
        """The size that an option such as `image_size` gives as (width, height)."""
        width, height = width_height
        return cls(height, width)

    def scaled(self, factor: float) -> "Size":
        """The size times a factor, rounded, and at least one pixel on each side."""
        return Size(max(round(factor * self.height), 1), max(round(factor * self.width), 1))


@contextmanager
def open_image(path: Path, kind: str = "image") -> Iterator[Image.Image]:
    """Opens an image, and reads its header. A failure to decode it is an `InputError`."""
    with (
        reading(path, kind, Exception),  # each of Pillow's decoders fails in its own ways
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        Image.open(path) as file,
    ):
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(
                f"{file.width} x {file.height} is over the limit of {MAX_PIXELS:,} pixels"
            )
        file.filename = ""  # or Pillow maps the file, which scrambles a TIFF that is on its side
        yield file


def load_image(path: str | Path) -> Tensor:
    """Reads an image as ``[3, H, W]`` sRGB in [0, 1], upright as its EXIF tag says."""
    with open_image(Path(path)) as file:
        return _from_pillow(_upright(file))


def images_in(folder: Path) -> list[Path]:
    """The folder's own files that are named as images and are not hidden, in order."""
    formats = Image.registered_extensions()
    readable = Image.OPEN.keys() - {"MPEG", "HDF5"}  # Pillow can only identify these
    files = sorted(folder.glob("[!.]*"))
    return [path for path in files if formats.get(path.suffix.lower()) in readable]


def load_depth(path: Path, size: Size) -> Tensor:
    """Reads depths in metres from a NumPy file, or a 16-bit PNG of 1/256 m. Unknown ones are 0."""
    if path.suffix.lower() == ".npy":
        with reading(path, "depth map", Exception):  # a damaged header can fail in any way
            mapped = np.lib.format.open_memmap(path, "r")  # which trusts no size that it states
            _check_depth_shape(mapped.shape, size)
            depth = np.array(mapped).astype(np.float32, casting="same_kind")
    else:
        with open_image(path, "depth map") as file:
            if not file.mode.startswith("I"):
                raise ValueError(f"it must be 16-bit grey, but its mode is {file.mode}")
            depth = np.array(_upright(file), dtype=np.float32) / np.float32(256)
            _check_depth_shape(depth.shape, size)
    return torch.from_numpy(depth).nan_to_num(0, 0, 0).clamp(min=0)


def _check_depth_shape(shape: tuple[int, ...], size: Size) -> None:
    if shape != size:
        raise ValueError(f"its shape is {list(shape)}, but its image's is {list(size)}")


def _upright(image: Image.Image) -> Image.Image:
    """The image as its EXIF tag says that it is to be shown. The given one is not changed."""
    image.load()  # which turns a TIFF, and drops its tag
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation == 1:
        return image
    bare = image.copy()
    bare.info = {}  # Pillow would rewrite the other tags, which fails on files with odd ones
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


def _from_pillow(image: Image.Image) -> Tensor:
    """A Pillow image of any mode as ``[3, H, W]`` in [0, 1]."""
    if image.mode.startswith(("I", "F")):  # 16- or 32-bit grey, which `convert` would clip
        white = 1 if image.mode == "F" else 65535
        grey = torch.from_numpy(np.array(image, dtype=np.float32) / white)
        return as_image(grey.repeat(3, 1, 1))
    if image.mode == "P":  # Pillow warns if a palette's transparency does not pass through RGBA
        image = image.convert("RGBA")
    if image.mode != "RGB":
        image = image.convert("RGB")
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float().div_(255)


def _from_numpy(array: np.ndarray) -> Tensor:
    """An array ``[H, W]``, ``[H, W, 1, 3 or 4]`` or ``[3, H, W]`` as a tensor ``[3, H, W]``."""
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim == 3 and array.shape[2] in (1, 3, 4):
        array = np.moveaxis(array[..., :3], 2, 0)
    elif array.ndim != 3 or len(array) != 3:
        raise InputError(f"a NumPy image must have shape [H, W, 3], got {list(array.shape)}")
    array = np.broadcast_to(array, (3, *array.shape[1:]))
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        array = array / 65535
    if array.dtype.kind != "f" and array.dtype != np.uint8:
        raise InputError(
            f"a NumPy image must be uint8, uint16 or floating point, got {array.dtype}"
        )
    return torch.from_numpy(np.array(array, np.uint8 if array.dtype == np.uint8 else np.float32))


def as_image(image: ImageLike) -> Tensor:
    """A file, a Pillow image, a NumPy image or a tensor, as ``[3, H, W]`` float32 in [0, 1]."""
    if isinstance(image, str | Path):
        return load_image(image)
    if isinstance(image, Image.Image):
        return _from_pillow(_upright(image))
    if isinstance(image, np.ndarray):
        image = _from_numpy(image)
    if not isinstance(image, Tensor):
        raise InputError(
            f"an image must be a tensor, a NumPy array, a Pillow image or a path, "
            f"got {type(image).__name__}"
        )
    if image.dim() != 3 or len(image) != 3 or image.numel() == 0:
        raise InputError(f"an image must have shape [3, H, W], got {list(image.shape)}")
    if image.is_meta:
        raise InputError("an image must be on the CPU or a GPU, got the meta device")
    if image.dtype == torch.uint8:
        return image / 255
    if not image.is_floating_point():
        raise InputError(f"an image must be uint8 or floating point, got {image.dtype}")
    low, high = map(float, image.detach().aminmax())
    if not -0.25 <= low <= high <= 1.25:  # resampling may overshoot a little
        raise InputError(f"a float image must lie in [0, 1], got values from {low:g} to {high:g}")
    return image.float()


def resize(image: Tensor, size: tuple[int, int]) -> Tensor:
    """The image ``[3, H, W]`` stretched to (height, width), with antialiasing."""
    if image.shape[1:] == size:
        return image
    return F.interpolate(image[None], size, mode="bicubic", antialias=True)[0].clamp(0, 1)


def to_bytes(image: Tensor) -> Tensor:
    """An image in [0, 1] as uint8."""
    return (image.detach().float().clamp(0, 1) * 255).round().byte()


def to_pillow(image: ImageLike) -> Image.Image:
    """Any image as Pillow's, in 8-bit RGB."""
    return Image.fromarray(to_bytes(as_image(image)).permute(1, 2, 0).cpu().numpy())


def save_image(image: ImageLike, path: str | Path) -> None:
    """Writes ``[3, H, W]`` sRGB, as uint8 or in [0, 1], in the format of the file's suffix."""
    with atomic(Path(path)) as partial:
        to_pillow(image).save(partial)


def save_animation(frames: Iterable[Tensor], path: str | Path, fps: float = 20) -> None:
    """Writes images of one size as a looping GIF, WebP or PNG, by the file's suffix."""
    path = Path(path)
    options = {".gif": {}, ".png": {}, ".webp": {"quality": 95}}
    suffix = path.suffix.lower()
    if suffix not in options:
        raise InputError(f"an animation's name must end in {', '.join(options)}, got {path.name}")
    if not 0.1 <= fps <= 50:
        raise InputError(f"fps must be between 0.1 and 50, got {fps}")
    images = [to_pillow(frame) for frame in frames]
    sizes = {image.size for image in images}
    if len(sizes) != 1:
        raise InputError(f"an animation needs frames of one size, got {sorted(sizes) or 'none'}")
    if suffix == ".gif":  # Pillow's own palette would spend its colours on the floor
        for i, image in enumerate(images):
            palette = image.quantize(256, Image.Quantize.MAXCOVERAGE)
            images[i] = image.quantize(palette=palette)
    timing: dict[str, Any] = {"duration": round(1000 / fps), "loop": 0} | options[suffix]
    with atomic(path) as partial:
        images[0].save(partial, save_all=True, append_images=images[1:], **timing)
