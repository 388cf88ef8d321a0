"""Named recipes: a model, and how to train it."""

from dataclasses import replace

from diffpillars.datasets.clevr.layouts import MAX_ZOOM
from diffpillars.datasets.clevr.tracing import BEVELS, GROUND, LAMP_POSITIONS, LAMP_SIDES
from diffpillars.diffusion.denoiser import DiffusionConfig
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.models.scenes.diffusion_pillars.config import DiffusionPillarsConfig
from diffpillars.models.scenes.diffusion_pillars.layout import LayoutConfig
from diffpillars.models.scenes.diffusion_pillars.losses import LossConfig
from diffpillars.models.scenes.diffusion_pillars.solids import SolidsConfig
from diffpillars.nn.bev_encoder import EncoderConfig
from diffpillars.nn.unet import UNetConfig
from dp_kernels import DepthBins, VoxelGrid

CLEVR_BOUNDS = (-4.0, -4.0, 0.0), (4.0, 4.0, 1.6)
CLEVR_DEPTHS = 5.0, 18.0
# We take L₂ as a mean over the 43 channels of CLEVR's map. The 32 of appearance have no error.
DIFFUSED_SHARE = 11 / 43


def clevr_paper() -> Recipe:
    """The paper's model: its sizes, optimiser, loss weights and sampler."""
    # Equation 10 compares clean maps and images, so the networks output x_0, from which (6) gives
    # the mean. The paper does not say how timesteps are drawn.
    diffusion = DiffusionConfig(UNetConfig(), scale=1.0, sampler="ancestral", steps=1000)
    model = DiffusionPillarsConfig(
        image_size=(256, 256),
        encoder=EncoderConfig(VoxelGrid(*CLEVR_BOUNDS, (64, 64, 8)), DepthBins(*CLEVR_DEPTHS, 64)),
        layout=LayoutConfig(heading="sine"),
        detector=replace(diffusion, timestep_power=2.0),
        renderer=replace(diffusion, timestep_power=4.0),
        losses=LossConfig(
            layout=DIFFUSED_SHARE, box=2e-4, direction=2e-5, focal=1e-4, image=0.1, ramp=0.3
        ),
        pillar_geometry=False,
        pillar_boxes="predicted",
    )
    # The paper gives no step count. With this one, the ramp ends at its step 30,000.
    return Recipe(model, TrainConfig(steps=100_000, batch_size=16, learning_rate=1e-4))


def clevr_paper_small() -> Recipe:
    """The paper's model at sizes and on a schedule for a CPU: the recipe of `--weights paper`."""
    paper = clevr_paper().model
    tiny = clevr_tiny().model
    detector = UNetConfig((48, 64, 80), blocks=1, attention_from=2)
    renderer = UNetConfig((64, 64, 96), blocks=1, attention_from=2, patch=4)
    model = replace(
        paper,
        image_size=tiny.image_size,
        encoder=tiny.encoder,
        detector=replace(paper.detector, unet=detector, steps=10),
        renderer=replace(paper.renderer, unet=renderer, steps=10),
        # During a longer ramp at this learning rate, the features lose the objects' colours.
        losses=replace(paper.losses, ramp=0.02),
    )
    training = TrainConfig(
        steps=6000,
        batch_size=8,
        learning_rate=2e-3,
        betas=(0.9, 0.99),
        warmup_steps=100,
        decay_share=0.7,
        ema_decay=0.995,
        checkpoint_every=500,
        backbone_rate=0.25,
    )
    return Recipe(model, training)


def clevr_tiny() -> Recipe:
    """Trains on two CPU cores in minutes."""
    grid = VoxelGrid(*CLEVR_BOUNDS, (32, 32, 6))
    bins = DepthBins(*CLEVR_DEPTHS, 24)
    model = DiffusionPillarsConfig(
        image_size=(192, 128),
        encoder=EncoderConfig(grid, bins, aspp_width=48, aspp_rates=(1, 3)),
        layout=LayoutConfig(),
        detector=DiffusionConfig(UNetConfig((64, 80, 96), blocks=1, attention_from=2)),
        renderer=DiffusionConfig(UNetConfig((48, 64, 96, 128), 1, attention_from=3, patch=2)),
        losses=LossConfig(image=200.0, ramp=0.02),
    )
    training = TrainConfig(
        steps=2000,
        batch_size=8,
        learning_rate=2e-3,
        betas=(0.9, 0.99),
        weight_decay=0.02,
        warmup_steps=100,
        decay_share=0.5,
        ema_decay=0.995,
        edit_share=0.65,
        augment=True,
        checkpoint_every=250,
    )
    return Recipe(model, training)


def clevr_small() -> Recipe:
    """The bundled weights' recipe: clevr-tiny's detector, and a renderer of lit solids."""
    tiny = clevr_tiny()
    unet = UNetConfig((32, 48, 64, 96), 1, attention_from=4, patch=2, pixel_width=48)
    solids = SolidsConfig(
        bevels=tuple(BEVELS[name] for name in tiny.model.layout.classes),
        cylinders=("cylinder",),
        lamps=LAMP_POSITIONS,
        lamp_sides=LAMP_SIDES,
        backdrop=GROUND[1:],
    )
    model = replace(
        tiny.model,
        # On generated validation scenes, a second rendering step gained under 0.002 dB.
        renderer=DiffusionConfig(unet, steps=1),
        losses=LossConfig(image=300.0, ramp=0.0, box_beta=0.02),
        solids=solids,
        render_zoom=MAX_ZOOM,
    )
    training = replace(
        tiny.training,
        steps=8000,
        learning_rate=2.5e-3,
        optimizer="muon",
        decay_share=0.8,
        edit_share=0.85,
        gain_jitter=0.008,
        weight_decay=0.05,
    )
    return Recipe(model, training)


PRESETS = {
    "clevr-small": clevr_small,
    "clevr-tiny": clevr_tiny,
    "clevr-paper": clevr_paper,
    "clevr-paper-small": clevr_paper_small,
}
