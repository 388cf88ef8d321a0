"""A data set's fingerprint changes with whatever training reads."""

import shutil
from pathlib import Path

import pytest

from diffpillars import Apollo, Kitti
from diffpillars.datasets.clevr.dataset import Clevr


@pytest.mark.parametrize("kind", ["clevr", "kitti", "apollo"])
def test_a_fingerprint_follows_each_file_that_training_reads(
    kind, tmp_path, generated, painted, streets
):
    source, opened, files = {
        "clevr": (
            generated,
            lambda root: Clevr(root, "val", True),
            "images/*/* edits/*/* depth/*/* scenes/*",
        ),
        "kitti": (
            painted,
            lambda root: Kitti(root, "train", depth=True),
            "*/image_2/* */depth_2/* */calib/* */label_2/*",
        ),
        "apollo": (streets, lambda root: Apollo(root, "val"), "val/images/* annotations/*"),
    }[kind]
    root = Path(shutil.copytree(source, tmp_path / "copy"))
    seen = [opened(root).fingerprint()]
    assert seen == [opened(source).fingerprint()]
    for pattern in files.split():
        path = max(root.glob(pattern))
        data = path.read_bytes()  # the same size, and still readable where it is read on opening
        is_text = path.suffix in (".txt", ".json")
        path.write_bytes(data[:-1] + (b" " if is_text else bytes([data[-1] ^ 1])))
        seen.append(opened(root).fingerprint())
    assert len({*seen}) == len(seen)
