from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from diffpillars import InputError, load_image, save_image
from diffpillars.files import as_image, atomic

GRAY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
WANT = torch.from_numpy(GRAY).expand(3, 4, 6) / 255


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_every_colour_mode_reads_alike(mode, tmp_path):
    Image.fromarray(GRAY).convert(mode).save(tmp_path / "an image.PNG")
    assert_close(load_image(tmp_path / "an image.PNG"), WANT)


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bits_are_scaled(suffix, tmp_path):
    Image.fromarray(GRAY.astype(np.uint16) * 257).save(tmp_path / f"deep.{suffix}")
    assert_close(load_image(tmp_path / f"deep.{suffix}"), WANT)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GRAY)).save(tmp_path / "turned.png", exif=exif)
    assert_close(load_image(tmp_path / "turned.png"), WANT)


@pytest.mark.parametrize("image", [WANT, torch.from_numpy(GRAY).expand(3, 4, 6)])
def test_saved_images_read_back(image, tmp_path):
    save_image(image, tmp_path / "saved.png")
    assert_close(load_image(tmp_path / "saved.png"), WANT)


@pytest.mark.filterwarnings("ignore")
def test_any_damage_to_a_jpegs_header_is_read_or_refused(tmp_path):
    exif, path, refused = Image.Exif(), tmp_path / "damaged.jpg", 0
    exif[0x0112], exif[0x010F], exif[0x011A] = 6, "maker", 72.0
    Image.fromarray(GRAY).save(path, exif=exif)
    data = path.read_bytes()
    for position, value in product(range(110), (0, 1, 2, 3, 5, 7, 255)):
        path.write_bytes(data[:position] + bytes([value]) + data[position + 1 :])
        try:
            assert len(load_image(path)) == 3
        except InputError:
            refused += 1
    assert refused


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 9000 9000 255\n")
    with pytest.raises(InputError, match="9000 x 9000 is over the limit"):
        load_image(tmp_path / "huge.pgm")


@pytest.mark.parametrize(
    ("image", "says"),
    [
        (WANT.permute(1, 2, 0), r"\[3, H, W\], got \[4, 6, 3\]"),
        (WANT * 255, "from 0 to 230"),
        (WANT * torch.nan, "from nan"),
        (WANT.long(), "torch.int64"),
        (WANT.to("meta"), "meta"),
        (GRAY, "got ndarray"),
    ],
)
def test_tensors_that_are_not_images(image, says):
    with pytest.raises(InputError, match=says):
        as_image(image)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "kept").write_text("old")
    with pytest.raises(OSError, match="disk full"), atomic(tmp_path / "kept") as partial:
        partial.write_text("ne")
        raise OSError("disk full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept", "old")]
