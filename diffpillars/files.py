"""Reading JSON, tensors and images, and writing files whole or not at all."""

import json
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageOps
from torch import Tensor

from diffpillars.errors import InputError

ASSETS = Path(__file__).parent / "assets"
MAX_PIXELS = 8192 * 8192


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder, whose files move into `folder` only if the block succeeds."""
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=nearest) as staged:
        yield Path(staged)
        for path in [path for path in Path(staged).rglob("*") if path.is_file()]:
            (target := folder / path.relative_to(staged)).parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)


@contextmanager
def reading(path: Path, kind: str, *failures: type[Exception]) -> Iterator[None]:
    """Turns a failure to read or parse `path` into one `InputError` that names it."""
    failures += (
        OSError,
        ValueError,
        RecursionError,
        msgspec.MsgspecError,
        safetensors.SafetensorError,
    )
    try:
        if path.is_dir():
            raise ValueError("it is a folder")
        yield
    except FileNotFoundError as error:
        raise InputError(f"cannot read {kind} {path}: no such file") from error
    except failures as error:
        raise InputError(f"cannot read {kind} {path}: {error}") from error


def files_by_stem(
    folder: Path, *inner: str, suffixes: Sequence[str] = (".txt",)
) -> dict[str, Path]:
    """The files in the first of the `inner` folders that has any."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    places = [folder / name for name in inner]
    for place in places:
        files: dict[str, Path] = {}
        for path in sorted(place.glob("[!.]*")):
            if path.suffix.lower() in suffixes and files.setdefault(path.stem, path) != path:
                raise InputError(f"{path} and {files[path.stem]} are for the same frame")
        if files:
            return files
    raise InputError(f"there are no {suffixes[0]} files in {' or '.join(map(str, places))}")


def check_version(found: object, newest: int) -> None:
    if found is None:
        raise ValueError("it has no format_version, so diffpillars did not write it")
    if msgspec.convert(found, int, strict=False) not in range(1, newest + 1):
        raise ValueError(
            f"its format_version is {found!r}, and this diffpillars reads up to {newest}"
        )


def read_text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))


def read_json(path: Path) -> Any:
    """Of a file that people edit. Call it within `reading`."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from error


def read_fields(path: Path) -> dict[str, Any]:
    return msgspec.convert(read_json(path), dict)


def write_json(path: Path, value: object, indent: int = 0) -> None:
    with atomic(path) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=indent) + b"\n")


def read_tensors(path: Path, newest: int) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and metadata of a versioned safetensors file. Call it within `reading`."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        check_version(json.loads(metadata.get("format_version", "null")), newest)
        return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: object) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(safetensors.torch.save(tensors, {k: str(v) for k, v in metadata.items()}))
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file


def load_image(path: str | Path) -> Tensor:
    """``[3, H, W]`` sRGB in [0, 1], upright as the file's EXIF tag says."""
    path = Path(path)
    with (
        reading(path, "image", SyntaxError, struct.error, Image.DecompressionBombError),
        Image.open(path) as file,
    ):
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"{file.width} x {file.height} is over the limit of 8192² pixels")
        # Keep the parsed tags alone: rewriting the raw ones fails on files with odd EXIF data.
        file.getexif()
        file.info.pop("exif", None)
        return _from_pillow(ImageOps.exif_transpose(file))


def load_depth(path: Path, size: tuple[int, int]) -> Tensor:
    """Metres, from a NumPy file or from a 16-bit PNG of 256 times them. Unknown depths become 0."""
    with reading(path, "depth map", EOFError, SyntaxError, Image.DecompressionBombError):
        if path.suffix.lower() == ".npy":
            depth = np.load(path, allow_pickle=False).astype(np.float32)
        else:
            with Image.open(path) as file:
                if not file.mode.startswith("I"):
                    raise ValueError(f"it must be 16-bit grey, but its mode is {file.mode}")
                depth = np.array(file, dtype=np.float32) / 256
        if depth.shape != size:
            raise ValueError(f"its shape is {list(depth.shape)}, but its image's is {list(size)}")
    return torch.from_numpy(depth).nan_to_num(0, 0, 0).clamp(min=0)


def _from_pillow(image: Image.Image) -> Tensor:
    if image.mode.startswith(("I", "F")):  # deep grey, which Pillow's conversion would clip
        white = 1 if image.mode == "F" else 65535
        return as_image(torch.from_numpy(np.array(image, dtype=np.float32) / white).repeat(3, 1, 1))
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255


def as_image(image: Tensor | Image.Image | str | Path) -> Tensor:
    """A file, a Pillow image or a tensor, as ``[3, H, W]`` float32 in [0, 1]."""
    if isinstance(image, str | Path):
        return load_image(image)
    if isinstance(image, Image.Image):
        return _from_pillow(image)
    if not isinstance(image, Tensor):
        raise InputError(
            f"an image must be a tensor, a Pillow image or a path, got {type(image).__name__}"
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


def to_bytes(image: Tensor) -> Tensor:
    return (image.detach().float().clamp(0, 1) * 255).round().byte()


def _to_pillow(image: Tensor) -> Image.Image:
    return Image.fromarray(to_bytes(as_image(image)).permute(1, 2, 0).cpu().numpy())


def save_image(image: Tensor, path: str | Path) -> None:
    """Writes ``[3, H, W]`` sRGB, as uint8 or in [0, 1], in the format of the file's suffix."""
    with atomic(Path(path)) as partial:
        _to_pillow(image).save(partial)


def save_animation(frames: Iterable[Tensor], path: str | Path, fps: float = 20) -> None:
    """Writes images of one size as a looping GIF, WebP or PNG, by the file's suffix."""
    path, options = Path(path), {".gif": {}, ".png": {}, ".webp": {"quality": 95}}
    if (suffix := path.suffix.lower()) not in options:
        raise InputError(f"an animation's name must end in {', '.join(options)}, got {path.name}")
    if not 0.1 <= fps <= 50:
        raise InputError(f"fps must be between 0.1 and 50, got {fps}")
    images = [_to_pillow(frame) for frame in frames]
    if len(sizes := {image.size for image in images}) != 1:
        raise InputError(f"an animation needs frames of one size, got {sorted(sizes) or 'none'}")
    if suffix == ".gif":  # Pillow's own palette would spend its colours on the floor
        images = [i.quantize(palette=i.quantize(256, Image.Quantize.MAXCOVERAGE)) for i in images]
    timing: dict[str, Any] = {"duration": round(1000 / fps), "loop": 0} | options[suffix]
    with atomic(path) as partial:
        images[0].save(partial, save_all=True, append_images=images[1:], **timing)
