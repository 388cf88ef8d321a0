"""The scene prior against BlobGAN and GIRAFFE: the distance to real images, and edit locality."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.datasets.catalog import GENERATORS, as_dataset
from diffpillars.devices import choose_device, running_on
from diffpillars.errors import InputError
from diffpillars.experiments import scene_figures, scene_sources, tables
from diffpillars.experiments.scene_figures import COLUMNS
from diffpillars.images import save_image, to_bytes
from diffpillars.locks import claim
from diffpillars.metrics.generation import edit_locality, kernel_distance
from diffpillars.models.catalog import load_model
from diffpillars.nn.backbones import TAGS, imagenet_normalize
from diffpillars.rendering import prior_of
from diffpillars.staging import staging
from diffpillars.training.folder import WEIGHTS
from diffpillars.training.run import Run, make_run

FEATURES, FEATURE_SIZE = TAGS["resnet18"], (96, 144)
FIGURES = "samples.png", "figure7.png", "figure8.png", "figure9.png"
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
    device, path = choose_device(first.device, ["trace_scenes"]), out / "generators.md"
    renderer = load_model(device=str(device))
    sampler, features = prior_of(renderer, prior), image_features(device)
    figures = [out / name for name in FIGURES]
    data_files = [] if first.data is None else as_dataset(first.data, first.split).source_files()
    with (
        claim(out, figures, first.resume or first.overwrite, [prior, *data_files]),
        tables.train_all([*runs.values()], path) as is_main,
    ):
        if not is_main:
            return tables.Table()
        trained: list[Any] = [tables.model_of(run) for run in runs.values()]
        blobgan, giraffe, inverter = trained
        _require_same_generator(blobgan, inverter, runs["encoder"])
        seed, size = first.training.seed, first.model.image_size
        moves = scene_sources.random_moves(edits, seed)
        real: Any = GENERATORS["clevr"](images, "val", first)
        others = GENERATORS["clevr"](images, "test", first)
        reference = scene_sources.from_tracer(real, moves[:0], device).images
        scenes = sampler.sample_scenes(range(seed, seed + images), redraw=False)  # as the GANs
        gans: dict[str, tuple[Any, Tensor]] = {
            "BlobGAN": (blobgan, scene_sources.moves_in_image(moves, size)),
            "GIRAFFE": (giraffe, moves),
        }
        drawn = {
            "Tracer": scene_sources.from_tracer(others, moves, device),
            "Scene prior": scene_sources.from_prior(renderer, scenes, moves, size),
        }
        for name, (gan, offsets) in gans.items():
            drawn[name] = scene_sources.from_gan(gan, gan.sample(seed, images), offsets)

        counts = [real.untraced(i)[0].instances.count for i in range(images)]
        blob_counts = blobgan.sample(seed, images).present.sum(dim=1).tolist()
        inversion = {
            "sampled": _inversion_psnr(inverter, drawn["BlobGAN"].images, blob_counts),
            "traced": _inversion_psnr(inverter, reference, counts),
        }
        pictures = (
            scene_figures.samples_figure(drawn),
            scene_figures.inversion_figure(inverter, reference[:COLUMNS], counts[:COLUMNS], seed),
            scene_figures.prior_composition_figure(renderer, scenes, seed),
            scene_figures.field_composition_figure(giraffe, seed),
        )
        wanted = features(reference)
        results = {name: _scores(each, features, wanted) for name, each in drawn.items()}
        with staging(out) as staged:
            for picture, name in zip(pictures, FIGURES, strict=True):
                save_image(picture, staged / name)
        return tables.write_table(
            path,
            [HEADER, *(_row(name, scores) for name, scores in results.items())],
            _note(runs, images, edits, prior),
            models={name: run.model for name, run in runs.items()},
            training={name: run.training for name, run in runs.items()},
            features=f"timm/{FEATURES}",
            prior=sampler.fingerprint,
            inversion=inversion,
            results=results,
        )


def _require_same_generator(gan: Any, inverter: Any, run: Run) -> None:
    """A resumed encoder keeps the generator that it started with, though the GAN's run may grow."""
    pairs = zip(gan.generator.parameters(), inverter.generator.parameters(), strict=True)
    if not all(torch.allclose(*pair) for pair in pairs):
        raise InputError(
            f"the encoder in {run.out} inverts an earlier BlobGAN: delete that folder, and pass "
            "--resume"
        )


def _inversion_psnr(gan: Any, images: Tensor, counts: list[int]) -> dict[str, float]:
    """The PSNR over all the images of their inversions, and of their mean as a baseline."""
    batches = zip(images.split(32), torch.tensor(counts).split(32), strict=True)
    found = torch.cat([gan.render(gan.invert(x, n.tolist())).cpu() for x, n in batches])
    guesses = {"psnr": found, "psnr_of_mean_image": images.mean(dim=0)}
    return {name: float(-10 * (x - images).square().mean().log10()) for name, x in guesses.items()}


def _scores(
    drawn: scene_sources.Drawn, features: Callable[[Tensor], Tensor], wanted: Tensor
) -> dict[str, Any]:
    kid, deviation = kernel_distance(wanted, features(drawn.images))
    locality = edit_locality(drawn.images[: len(drawn.edited)], drawn.edited, drawn.outlines)
    return {"kid": kid, "kid_deviation": deviation, **locality._asdict()}


def _row(name: str, scores: dict[str, Any]) -> tuple[object, ...]:
    kid, share = f"{scores['kid']:.4f} ± {scores['kid_deviation']:.4f}", scores["locality"]
    locality = "no change" if share is None else f"{100 * share:.1f}"
    area = f"{100 * scores['outline_area']:.1f}"
    return name, kid, locality, area, 255 * scores["change"], LABELS_SEEN[name]


def _note(runs: dict[str, Run], images: int, edits: int, prior: str | Path | None) -> str:
    blobgan, giraffe, encoder = (run.training for run in runs.values())
    width, height = runs["blobgan"].model.image_size
    return (
        f"BlobGAN took {blobgan.steps:,} steps of batch {blobgan.batch_size}, its encoder "
        f"{encoder.steps:,}, and GIRAFFE {giraffe.steps:,}, far below their papers' budgets. The "
        f"prior ({prior or 'bundled'}) and its renderer were trained beforehand.\nKID compares "
        f"{images:,} images of {width} x {height} with as many traced ones, on the features of "
        f"timm/{FEATURES}. Edit locality pools {edits:,} moves, and the tracer's is the ceiling "
        "for a model whose shadows move too."
    )
