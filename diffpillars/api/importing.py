"""`import_checkpoint`: turns a checkpoint that a paper's authors published into our weights."""

from pathlib import Path
from typing import Any, Literal

from diffpillars.errors import InputError
from diffpillars.io.locks import claim
from diffpillars.models.base import Model
from diffpillars.models.catalog import importers, load_model
from diffpillars.models.releases import Release


def import_checkpoint(
    name: str,
    checkpoint: str | Path,
    out: str | Path | None = None,
    *,
    sampling: Literal["2021", "aligned"] | None = None,
    overwrite: bool = False,
) -> Model[Any]:
    """The published model with a checkpoint's tensors, on the CPU and in evaluation mode.

    The file's zip archive must pass its CRCs, though a file from before PyTorch 1.6 has none.
    Tensors that have no effect are dropped: DLA-34's classifier and the outer `project` of its
    levels 3 and 4, CaDDN's `global_step` and `aux_classifier`, and `num_batches_tracked`.

    Args:
        name: A release, such as "gupnet" or "monoflex", or the name of its `kitti-` preset.
        checkpoint: The release's .pth file. No code that it names is run.
        out: The weights file to write, if any.
        sampling: For CaDDN, how its code sampled the frustum in training. The default, "2021",
            suits the published file. "aligned" suits weights that today's OpenPCDet trained.
        overwrite: Whether `out` may replace a file.

    Raises:
        InputError: if the file cannot be read, or one of its tensors does not fit.
    """
    known = importers()
    key = name.lower().removeprefix("kitti-")
    if key not in known:
        raise InputError(f"cannot import {name!r}: the releases are {', '.join(known)}")
    path = Path(checkpoint)

    def convert() -> Model[Any]:
        release = Release.load(path)
        try:
            return known[key](release, sampling)
        except ValueError as error:
            raise InputError(f"cannot import {path} as {key}: {error}") from error

    if out is None:
        return convert()
    target = Path(out)
    with claim(target.parent, [target], overwrite, sources=[path]):
        convert().save(target)
        return load_model(target)
