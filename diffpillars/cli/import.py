from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

import tyro

import diffpillars
from diffpillars.cli.options import Overwrite, command

if TYPE_CHECKING:  # so that --help does not load PyTorch
    from diffpillars.nn.bev_encoder import EncoderConfig

SAMPLING_NOTES = {
    "2021": "It samples as CaDDN's code of 2021 did (align_corners=False), which suits the "
    "published file. For weights that today's OpenPCDet trained, pass --sampling aligned.",
    "aligned": "It samples as today's OpenPCDet does (align_corners=True). For the published "
    "file, pass --sampling 2021.",
}


@runtime_checkable
class HasBevEncoder(Protocol):
    """A config whose model lifts an image into a BEV map, by sampling a frustum."""

    encoder: "EncoderConfig"


def import_checkpoint(
    name: tyro.conf.Positional[str],
    checkpoint: tyro.conf.Positional[Path],
    *,
    out: Path,
    sampling: Literal["2021", "aligned"] | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Converts a published checkpoint to a weights file. No code in the checkpoint is run.

    Args:
        name: gupnet, deviant, did-m3d, monoflex or caddn.
        checkpoint: The release's .pth file.
        out: The weights file to write, such as gupnet.safetensors.
        sampling: For CaDDN, how its code sampled the frustum in training. The default, 2021,
            suits the published file. aligned suits weights that today's OpenPCDet trained.
    """
    model = diffpillars.import_checkpoint(
        name, checkpoint, out, sampling=sampling, overwrite=overwrite
    )
    print(f"Wrote {out}")
    if isinstance(model.config, HasBevEncoder):
        print(SAMPLING_NOTES[model.config.encoder.sampling])


main = command("import", import_checkpoint)
