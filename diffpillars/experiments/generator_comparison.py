"""The scene prior against BlobGAN and GIRAFFE: the distance to real images, and edit locality."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.api.sampling import prior_of
from diffpillars.datasets.catalog import GENERATORS, as_dataset
from diffpillars.errors import InputError
from diffpillars.experiments import scene_figures, scene_sources, tables
from diffpillars.experiments.scene_figures import COLUMNS, INVERTED
from diffpillars.images import Size, save_image, to_bytes
from diffpillars.io.locks import claim
from diffpillars.io.staging import staging
from diffpillars.metrics.generation import count_matches, edit_locality, kernel_distance
from diffpillars.models.catalog import load_model
from diffpillars.nn.backbones import TAGS, imagenet_normalize
from diffpillars.runtime.devices import choose_device, running_on
from diffpillars.structures.latents import Latents
from diffpillars.training.folder import WEIGHTS
from diffpillars.training.options import Run, make_run

FEATURES = TAGS["resnet18"]
FEATURE_SIZE = Size(height=96, width=144)
REACH = 1 / 32  # a blob is on an object if their centres are within this share of the width
FIGURES = "samples.png", "figure7.png", "figure9.png"
HEADER = "Model", "KID", "Edit locality, %", "Outlines' area, %", "Change, of 255", "Labels seen"
LABELS_SEEN = {
    "Tracer": "",
    "Scene prior": "true layouts, through its detector and renderer",
    "BlobGAN": "counts only",
    "GIRAFFE": "true positions and sizes",
}


def image_features(device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function from images to the pooled features of ImageNet's ResNet-18, which is fetched."""
    import timm  # slow to import

    try:
        network = timm.create_model(FEATURES, pretrained=True, num_classes=0).eval().to(device)
    except OSError as error:
        raise InputError(f"cannot fetch timm/{FEATURES}, which KID needs: {error}") from error

    @torch.no_grad()
    @running_on(device)
    def features(images: Tensor) -> Tensor:
        parts = (to_bytes(part).to(device) / 255 for part in images.split(16))
        enlarged = (F.interpolate(part, FEATURE_SIZE, mode="bilinear") for part in parts)
        return torch.cat([network(imagenet_normalize(part)).cpu() for part in enlarged])

    return features


def compare_generators(
    *,
    out: str | Path = "runs/generators",
    steps: int | None = None,
    encoder_steps: int | None = None,
    images: int = 500,
    edits: int = 200,
    prior: str | Path | None = None,
    **options: Any,
) -> tables.Table:
    """Trains the small GANs, scores them beside the scene prior, and draws the figures.

    The arguments are the options of `diffpillars compare-generators`, and the other `options` are
    those of `train`, such as data, batch_size and seed.
    """
    if not (images >= COLUMNS and 2 <= edits <= images):
        raise InputError(
            f"--images must be at least {COLUMNS}, and --edits from 2 to as many, "
            f"got {images} and {edits}"
        )
    out = Path(out)

    def run_of(name: str, steps: int | None, **more: Any) -> Run:
        budget = {} if steps is None else {"steps": steps}
        return make_run(f"clevr-{name}", out=out / name, **options | budget | more)

    runs = {name: run_of(name, steps) for name in ("blobgan", "giraffe")}
    first = runs["blobgan"]
    runs["encoder"] = run_of("blobgan-encoder", encoder_steps, init=first.out / WEIGHTS)
    device = choose_device(first.device, ["trace_scenes"])
    path = out / "generators.md"
    renderer = load_model(device=str(device))
    sampler = prior_of(renderer, prior)
    features = image_features(device)
    figures = [out / name for name in FIGURES]
    data_files = [] if first.data is None else as_dataset(first.data, first.split).source_files()
    with (
        claim(out, figures, first.resume or first.overwrite, [prior, *data_files]),
        tables.train_all([*runs.values()], path) as is_main,
    ):
        if not is_main:
            return tables.Table()
        blobgan: Any = tables.model_of(runs["blobgan"])
        giraffe: Any = tables.model_of(runs["giraffe"])
        inverter: Any = tables.model_of(runs["encoder"])
        _require_same_generator(blobgan, inverter, runs["encoder"])
        seed = first.training.seed
        size = Size.from_option(first.model.image_size)
        moves = scene_sources.random_moves(edits, seed)
        real: Any = GENERATORS["clevr"](images, "val", first)
        others = GENERATORS["clevr"](images, "test", first)
        no_moves = moves[:0]
        reference = scene_sources.from_tracer(real, no_moves, device).images
        scenes = sampler.sample_scenes(range(seed, seed + images), redraw=False)  # as the GANs
        image_moves = scene_sources.moves_in_image(moves, size)
        blobs = blobgan.sample(seed, images)
        drawn = {
            "Tracer": scene_sources.from_tracer(others, moves, device),
            "Scene prior": scene_sources.from_prior(renderer, scenes, moves, size),
            "BlobGAN": scene_sources.from_gan(blobgan, blobs, image_moves),
            "GIRAFFE": scene_sources.from_gan(giraffe, giraffe.sample(seed, images), moves),
        }

        traced_centers = scene_sources.object_centers(real)
        counts = [len(centers) for centers in traced_centers]
        inversion = {
            "sampled": _inversion_scores(inverter, drawn["BlobGAN"].images, _centers(blobs)),
            "traced": _inversion_scores(inverter, reference, traced_centers),
        }
        pictures = (
            scene_figures.samples_figure(drawn),
            scene_figures.inversion_figure(inverter, reference[:INVERTED], counts[:INVERTED], seed),
            scene_figures.field_composition_figure(giraffe, seed),
        )
        real_features = features(reference)
        results = {name: _scores(each, features, real_features) for name, each in drawn.items()}
        with staging(out) as staged:
            for picture, name in zip(pictures, FIGURES, strict=True):
                save_image(picture, staged / name)
        return tables.write_table(
            path,
            [HEADER, *(_row(name, scores) for name, scores in results.items())],
            f"{_note(runs, images, edits, prior)}\n\n{_inversion_note(inversion)}",
            models={name: run.model for name, run in runs.items()},
            training={name: run.training for name, run in runs.items()},
            features=f"timm/{FEATURES}",
            prior=sampler.fingerprint,
            inversion=inversion,
            results=results,
        )


def _require_same_generator(gan: Any, inverter: Any, run: Run) -> None:
    """Raises unless the encoder was trained for this GAN's generator.

    A resumed encoder keeps the generator that it started with, though the GAN's run may grow.
    """
    pairs = zip(gan.generator.parameters(), inverter.generator.parameters(), strict=True)
    if not all(torch.allclose(*pair) for pair in pairs):
        raise InputError(
            f"the encoder in {run.out} inverts an earlier BlobGAN: delete that folder, and pass "
            "--resume"
        )


def _centers(blobs: Latents) -> list[Tensor]:
    """The centres ``[n, 2]`` of each scene's blobs."""
    pairs = zip(blobs.positions.cpu(), blobs.present.cpu(), strict=True)
    return [positions[present] for positions, present in pairs]


def _inversion_scores(gan: Any, images: Tensor, centers: Sequence[Tensor]) -> dict[str, float]:
    """The PSNR over all the inversions, and the share of the true `centers` that get a blob.

    Their baselines are the mean image, and as many blobs that are found in another image.
    """
    counts = torch.tensor([len(each) for each in centers])
    height, width = images.shape[2:]
    to_widths = torch.tensor([1, height / width])

    def inverted(images: Tensor) -> Latents:
        batches = zip(images.split(32), counts.split(32), strict=True)
        parts = [gan.invert(batch, batch_counts.tolist()) for batch, batch_counts in batches]
        return Latents(*map(torch.cat, zip(*parts, strict=True)))

    def psnr(estimate: Tensor) -> float:
        return float(-10 * (estimate - images).square().mean().log10())

    def share_found(blobs: Latents) -> float:
        pairs = zip(_centers(blobs), centers, strict=True)
        hits = sum(count_matches(own * to_widths, true * to_widths, REACH) for own, true in pairs)
        return hits / int(counts.sum())

    blobs = inverted(images)
    return {
        "psnr": psnr(gan.render(blobs).cpu()),
        "psnr_of_mean_image": psnr(images.mean(dim=0)),
        "found": share_found(blobs),
        "found_by_chance": share_found(inverted(images.roll(1, dims=0))),
    }


def _inversion_note(inversion: Mapping[str, Mapping[str, float]]) -> str:
    return "\n".join(
        f"BlobGAN inverts {kind} images to {scores['psnr']:.1f} dB, where their mean gives "
        f"{scores['psnr_of_mean_image']:.1f} dB. It puts a blob on {scores['found']:.1%} of their "
        f"objects, where another image's blobs lie on {scores['found_by_chance']:.1%}."
        for kind, scores in inversion.items()
    )


def _scores(
    drawn: scene_sources.Drawn, features: Callable[[Tensor], Tensor], real_features: Tensor
) -> dict[str, Any]:
    kid, deviation = kernel_distance(real_features, features(drawn.images))
    locality = edit_locality(drawn.images[: len(drawn.edited)], drawn.edited, drawn.outlines)
    return {"kid": kid, "kid_deviation": deviation, **locality._asdict()}


def _row(name: str, scores: dict[str, Any]) -> tuple[object, ...]:
    kid = f"{scores['kid']:.4f} ± {scores['kid_deviation']:.4f}"
    share = scores["locality"]
    locality = "no change" if share is None else f"{100 * share:.1f}"
    area = f"{100 * scores['outline_area']:.1f}"
    return name, kid, locality, area, 255 * scores["change"], LABELS_SEEN[name]


def _note(runs: dict[str, Run], images: int, edits: int, prior: str | Path | None) -> str:
    blobgan = runs["blobgan"].training
    giraffe = runs["giraffe"].training
    encoder = runs["encoder"].training
    width, height = runs["blobgan"].model.image_size
    return (
        f"BlobGAN took {blobgan.steps:,} steps of batch {blobgan.batch_size}, its encoder "
        f"{encoder.steps:,}, and GIRAFFE {giraffe.steps:,}, far below their papers' budgets. The "
        f"prior ({prior or 'bundled'}) and its renderer were trained beforehand.\nKID compares "
        f"{images:,} images of {width} x {height} with as many traced ones, on the features of "
        f"timm/{FEATURES}. Edit locality pools {edits:,} moves, and the tracer's is the ceiling "
        "for a model whose shadows move too."
    )
