"""`import_checkpoint`'s refusals, and training that goes on from imported or earlier weights."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from diffpillars import (
    InputError,
    Kitti,
    RunSetup,
    build_model,
    import_checkpoint,
    load_model,
    preset,
    train,
)
from diffpillars.models.catalog import importers
from diffpillars.models.detectors.roi.release import import_release
from diffpillars.models.releases import Release
from tests.model.stand_ins import stand_in_state, write_stand_in

pytestmark = [pytest.mark.xdist_group("gigabytes"), pytest.mark.usefixtures("no_log_pictures")]


@pytest.fixture(scope="module")
def state():
    return stand_in_state("gupnet")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heading.4.bias": None}, "it has no tensor heading.4.bias"),
        ({"heatmap.2.bias": torch.zeros(4)}, r"heatmap.2.bias has shape \[4\], not \[3\]"),
        ({"depth.0.bias": torch.full((256,), torch.nan)}, "depth.0.bias is not finite"),
        ({"depth.1.running_var": -torch.ones(256)}, "running_var holds a negative variance"),
        ({"depth.0.bias": torch.ones(256).to_sparse()}, "depth.0.bias is not a dense tensor"),
        ({"keypoints.weight": torch.zeros(2)}, "no place for its tensor keypoints.weight"),
    ],
)
def test_the_tensor_that_does_not_fit_is_named(change, message, state):
    changed = {name: t for name, t in (state | change).items() if t is not None}
    with pytest.raises(ValueError, match=message):
        import_release("kitti-gupnet", Release(changed), None)


def test_another_releases_file_is_refused(stand_in, cli):
    wrong = {
        "deviant": "backbone.base_layer.0.weight has shape [16, 3, 7, 7], not [16, 3, 49]",
        "did-m3d": "size_3d.4.weight has shape [4, 256, 1, 1], not [3, 256, 1, 1]",
        "caddn": "it has no tensor vfe.ffn.ddn.model.backbone.conv1.weight",
        "monoflex": "it has no tensor backbone.base.base_layer.0.weight",
        "dd3d": "the releases are caddn, gupnet, deviant, did-m3d, monoflex",
        "gupnet --sampling 2021": "--sampling is for CaDDN",
    }
    for line, message in wrong.items():
        assert message in cli(f"import --out w {line}", stand_in("gupnet"), fails=True)
    assert not Path("w").exists()


def test_another_basis_is_refused():
    state = stand_in_state("deviant")
    basis = state["backbone.level0.extra0.0.basis"]
    basis[:, 2] = basis[:, 1]
    with pytest.raises(ValueError, match=r"level0.0.basis is not DEVIANT's"):
        import_release("kitti-deviant", Release(state), None)


@pytest.mark.parametrize("name", ["gupnet", "caddn"])  # a zip file, and the format before it
def test_a_damaged_file_is_refused(name, tmp_path):
    data = write_stand_in(name, path := tmp_path / "a.pth", {"x": torch.ones(999)}).read_bytes()
    assert Release.load(path).take("x", 999).all()
    for content in (*(data[:n] for n in range(0, len(data) - 30, 97)), b"<html>Quota exceeded"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"a\.pth: it is cut short, or is not a PyTorch"):
            import_checkpoint(name, path)
    torch.save([1, 2], path)
    with pytest.raises(InputError, match="no tensors under `model_state`"):
        import_checkpoint(name, path)


@pytest.mark.parametrize("is_zip", [False, True])
def test_code_in_a_checkpoint_does_not_run(is_zip, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = {"model_state": {}, "hook": MakesAFolder()}
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(InputError, match=r"it holds a \w+\.mkdir"):
        import_checkpoint("gupnet", tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_the_weights_file_holds_every_bit_and_replaces_nothing(state, cli):
    torch.save({f"module.{name}": tensor for name, tensor in state.items()}, "a.pth")
    cli("import GUPNet a.pth --out w")
    assert_close(
        load_model("w").state_dict(),
        import_checkpoint("gupnet", "a.pth").state_dict(),
        rtol=0,
        atol=0,
    )
    assert "`diffpillars import` converts" in cli(
        "detect a.png --weights a.pth --out x", fails=True
    )
    assert "already exists" in cli("import gupnet a.pth --out w", fails=True)
    assert "replace the input" in cli("import gupnet a.pth --out a.pth --overwrite", fails=True)


@pytest.mark.parametrize("name", ["gupnet", "did-m3d"])
def test_bca_starts_as_the_identity_and_learns(name, stand_in, painted, tmp_path, capsys):
    imported = import_checkpoint(name, stand_in(name), tmp_path / "w")
    small = {"image_size": (192, 96), "min_score": 0, "max_objects": 9}
    plain, attending = (
        build_model(replace(imported.config, **small, bca=x)) for x in (False, True)
    )
    assert not plain.warm_start(imported) and attending.warm_start(imported)
    sample = Kitti(painted, "train").read(0)
    want, got = (model.reconstruct(sample.image, sample.camera) for model in (plain, attending))
    assert got.objects == want.objects and got.objects

    recipe = preset(f"kitti-{name}").override({"model.image_size": (192, 96)})
    options = {"steps": 2, "batch_size": 2, "bca": True, "device": "cpu"}
    tuned = train(recipe, data=painted, init=tmp_path / "w", out=tmp_path / "run", **options)
    assert tuned.config.sizes == imported.config.sizes and tuned.depth.restore.weight.any()
    assert tuned.config.max_objects == 50 and tuned.infers_in_float32
    assert "task_periods = 0" in capsys.readouterr().err


def test_monoflex_goes_on_from_its_imported_weights(stand_in, painted, tmp_path):
    imported = import_checkpoint("monoflex", stand_in("monoflex"), tmp_path / "w")
    recipe = preset("kitti-monoflex").override({"model.image_size": (192, 96)})
    options = {"steps": 1, "batch_size": 2, "crop": 0.5, "device": "cpu"}
    tuned = train(recipe, data=painted, init=tmp_path / "w", out=tmp_path / "run", **options)
    assert tuned.config == replace(imported.config, image_size=(192, 96))
    steps = [
        (a - b).abs().max() for a, b in zip(tuned.parameters(), imported.parameters(), strict=True)
    ]
    assert 0 < max(steps) < 1e-3


@pytest.mark.parametrize("name", ["did-m3d", "caddn"])
def test_a_kitti_preset_goes_on_from_a_model_without_the_published_conventions(
    name, painted, tmp_path
):
    """Such are the weights and checkpoints of version 0.4.0."""
    small = {"model.image_size": (96, 64)}
    earlier = {"model.published": False, "model.sizes": ((4.0, 1.7, 1.5),) * 3}
    if name == "caddn":
        small |= {
            "model.encoder.backbone.name": "resnet18",
            "model.encoder.grid.shape": (32, 32, 2),
        }
        earlier = {
            "model.published": False,
            "model.frame": "world",
            "model.bottoms": (-1.7, -0.52, -0.52),
            "model.encoder.deeplab_head": False,
            "model.encoder.sampling": "strided",
        }
    recipe = preset(f"kitti-{name}").override(small)
    options = {"data": painted, "batch_size": 2, "imagenet": False, "device": "cpu"}
    old = train(recipe.override(earlier), out=tmp_path / "a", steps=1, **options)
    begun = train(
        recipe, out=tmp_path / "b", steps=1, init=tmp_path / "a/weights.safetensors", **options
    )
    resumed = train(recipe, out=tmp_path / "a", steps=2, resume=True, **options)
    assert begun.config == resumed.config == old.config != recipe.model


@pytest.mark.parametrize("classes", [("Pedestrian", "car", "Cyclist"), ("Cyclist", "Van")])
@pytest.mark.parametrize("name", ["gupnet", "did-m3d", "caddn", "dd3d", "monoflex"])
def test_a_class_keeps_its_boxes_among_other_classes(name, classes, painted):
    config = replace(preset(f"overfit-{name}").model, image_size=(96, 64), min_score=0)
    config = replace(config, **config.release_conventions)
    if hasattr(config, "nms_iou"):
        config = replace(config, nms_iou=1)
    source, sample = build_model(config), Kitti(painted, "train").read(0)
    if name == "caddn":  # only the cyclists' anchors find them, and those score best
        source.head.bias.detach().view(3, 2, 12)[2, :, 2] += 3
    elif name in ("dd3d", "monoflex"):  # so that the classes' outputs differ
        for parameter in source.parameters():
            parameter.detach().add_(0.01 * torch.randn_like(parameter))
    else:
        source.size_2d[-1].bias.detach().fill_(8)
    other = config.with_classes({x: torch.rand(2, 7) + 1 for x in classes})
    model = build_model(other.continuing(config))
    assert not model.warm_start(source)
    want, got = (
        scene.boxes[[label == "Cyclist" for label in scene.labels]]
        for scene in (x.reconstruct(sample.image, sample.camera) for x in (source, model))
    )
    assert len(got) >= 10
    assert (got[:10, None] - want).abs().amax(dim=2).amin(dim=1).max() < 1e-3


def test_caddn_takes_its_anchors_heights_in_the_lidars_frame(painted):
    with torch.device("meta"):
        model = build_model(preset("kitti-caddn").model)
    data = Kitti(painted, "train")  # whose cars' bottoms average -1.6, and whose LiDAR is 8 cm up
    assert model.fit_config(RunSetup(data, ["Car"], False)).bottoms == (-1.68,)


def test_caddn_is_imported_under_its_authors_names_too():
    state = stand_in_state("caddn")
    theirs = {name.replace("vfe.ffn.", "ffe."): tensor for name, tensor in state.items()}
    assert theirs.keys() != state.keys()
    got, want = (importers()["caddn"](Release(x), None).state_dict() for x in (theirs, state))
    assert all(torch.equal(got[name], tensor) for name, tensor in want.items())
