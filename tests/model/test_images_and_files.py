import gzip
import io
import json
import pickle
import resource
import tracemalloc
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.testing import assert_close

from diffpillars import InputError, load_image, save_image
from diffpillars.datasets.apollo.labels import read_coco
from diffpillars.datasets.apollo.mesh_files import read_mesh
from diffpillars.files import atomic
from diffpillars.images import as_image, load_depth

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


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_is_upright_whatever_its_orientation(orientation, tmp_path):
    blocks, exif = GRAY.repeat(16, axis=0).repeat(16, axis=1), Image.Exif()
    turned = blocks.T if orientation > 4 else blocks
    axes = {1: (), 2: 1, 3: (0, 1), 4: 0, 5: (), 6: 0, 7: (0, 1), 8: 1}[orientation]
    exif[0x0112] = orientation
    Image.fromarray(np.flip(turned, axes)).convert("CMYK").save(tmp_path / "été 1.JPG", exif=exif)
    assert_close(load_image(tmp_path / "été 1.JPG")[:, 8::16, 8::16], WANT, atol=0.01, rtol=0)


@pytest.mark.filterwarnings("error")
def test_a_palette_with_transparency_reads_quietly(tmp_path):
    Image.fromarray(GRAY).convert("P").save(tmp_path / "a.png", transparency=bytes(range(256)))
    assert_close(load_image(tmp_path / "a.png"), WANT)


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
    (tmp_path / "huge.pgm").write_bytes(b"P5 13000 13000 255\n")
    with pytest.raises(InputError, match="13000 x 13000 is over the limit"):
        load_image(tmp_path / "huge.pgm")


@pytest.mark.parametrize(
    ("image", "says"),
    [
        (WANT.permute(1, 2, 0), r"\[3, H, W\], got \[4, 6, 3\]"),
        (WANT * 255, "from 0 to 230"),
        (WANT * torch.nan, "from nan"),
        (WANT.long(), "torch.int64"),
        (WANT.to("meta"), "meta"),
        (GRAY.tolist(), "got list"),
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


@pytest.mark.parametrize("command", ["detect a.png", "streets --count 1", "demo"])
def test_a_full_disk_leaves_no_part_of_a_file(command, cli, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        assert "too large" in cli(f"{command} --out out", fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["a.png"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", [2, 3, 6])
def test_a_pillow_image_is_upright_as_its_file_is(suffix, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(GRAY).save(path := tmp_path / f"a.{suffix}", exif=exif)
    want = load_image(path)
    assert want.shape == ((3, 6, 4) if orientation == 6 else (3, 4, 6))
    with Image.open(io.BytesIO(path.read_bytes())) as image:
        for form in (image, image, image.convert("RGB"), ImageOps.exif_transpose(image)):
            assert_close(as_image(form), want)


def encoded_image(form):
    Image.fromarray(GRAY).convert("RGB").save(file := io.BytesIO(), form)
    return file.getvalue()


def encoded_array(save, array):
    save(file := io.BytesIO(), array)
    return file.getvalue()


TRIANGLE = {"vertices": np.eye(3), "faces": np.array([[1, 2, 3]])}
COCO = json.dumps({"images": [{"id": 0, "file_name": "a.jpg"}], "annotations": []}).encode()
read_depth = partial(load_depth, size=GRAY.shape)
READERS = {  # a file's name, its content and its reader
    "a.avif": (partial(encoded_image, "AVIF"), load_image),
    "a.dds": (partial(encoded_image, "DDS"), load_image),
    "a.npy": (partial(encoded_array, np.save, GRAY), read_depth),
    "a.pkl": (partial(pickle.dumps, TRIANGLE, 5), read_mesh),
    "a.json.gz": (partial(gzip.compress, COCO, mtime=0), read_coco),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_refused_by_name(name, tmp_path):
    (make, read), path, refused = READERS[name], tmp_path / name, 0
    Image.init()
    if read is load_image and path.suffix[1:].upper() not in Image.SAVE:
        pytest.skip("this Pillow cannot write the format")
    path.write_bytes(data := make())
    read(path)
    for position in range(0, len(data), 3):
        flipped = data[:position] + bytes([data[position] ^ 0x80]) + data[position + 1 :]
        for damaged in (flipped, data[:position], data[:position].ljust(len(data), b"\0")):
            path.write_bytes(damaged)
            try:
                read(path)
            except InputError as error:
                refused += name in str(error)
    assert refused > len(data) / 6


@pytest.mark.parametrize(
    ("save", "array"), [(np.savez, GRAY), (np.save, GRAY * 1j), (np.save, GRAY.T)]
)
def test_arrays_that_are_no_depth_map(save, array, tmp_path):
    (tmp_path / "a.npy").write_bytes(encoded_array(save, array))
    with pytest.raises(InputError, match="cannot read depth map"):
        read_depth(tmp_path / "a.npy")


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02}r" + (2**23).to_bytes(4, "little") + b".",  # LONG_BINPUT
        b"(dp8000000\n.",  # PUT
        b"\x80\x05\x96" + (2**27).to_bytes(8, "little") + b".",  # BYTEARRAY8
        pickle.dumps(TRIANGLE | {"vertices": [[0.0] * 2000] * 2000}),  # one row, named 2,000 times
    ],
    ids=["memo", "memo as text", "buffer", "shared rows"],
)
def test_a_small_pickle_takes_little_memory(data, tmp_path):
    (tmp_path / "a.pkl").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="cannot read mesh"):
            read_mesh(tmp_path / "a.pkl")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_an_obj_may_have_words_in_any_encoding_but_no_index_0(tmp_path):
    path, three = tmp_path / "a.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\n"
    for words in ("# 创建的文件\n".encode("gbk"), "usemtl Matériau…\n".encode("cp1252")):
        path.write_bytes(words + three + b"f 1 2 -1 " + b"#" + words)
        assert read_mesh(path).faces.tolist() == [[0, 1, 2]]
    for faces in (b"f 0 1 2\n", b"f -1 0 1\n", b"f 0/1 1/1 2/1\n"):
        path.write_bytes(three + faces + three + b"f 3 4 5\n")
        with pytest.raises(InputError, match="count the vertices from 1"):
            read_mesh(path)
    path.write_bytes(three + b"f 1 2 3\xe9\n")
    with pytest.raises(InputError, match="line 4"):
        read_mesh(path)
