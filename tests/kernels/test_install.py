"""`compat.install()` and its launcher, on small made-up projects. tests/outside has real ones."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dp_kernels.compat import __main__ as launcher
from dp_kernels.compat import _mends, recipes
from dp_kernels.compat._checkpoints import load_as_data
from dp_kernels.compat._importer import Importer
from dp_kernels.compat._stand_ins.module import is_stand_in

ROOT = Path(__file__).parents[2]


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))


@pytest.fixture
def importer(tmp_path, monkeypatch):
    """The hook alone, for one test, with `tmp_path` as the first place to import from."""
    hook = Importer()
    before = set(sys.modules)
    monkeypatch.setattr(sys, "meta_path", [hook, *sys.meta_path])
    monkeypatch.syspath_prepend(tmp_path)
    yield hook
    for name in set(sys.modules) - before:
        module = sys.modules[name]
        if is_stand_in(module) or str(tmp_path) in repr(module):
            del sys.modules[name]


def test_a_missing_function_names_itself_when_called(importer, tmp_path):
    write(tmp_path, {"plugin/__init__.py": "from . import bev_pool_ext"})
    from plugin import bev_pool_ext

    missing = bev_pool_ext.bev_max_pool_forward
    with pytest.raises(NotImplementedError, match=r"plugin\.bev_pool_ext\.bev_max_pool_forward"):
        missing(1, two=2)
    assert not hasattr(bev_pool_ext, "__wrapped__")
    with pytest.raises(ModuleNotFoundError):
        import plugin.my_bev_pool_ext  # noqa: F401


@pytest.mark.parametrize("replaces", [False, True])
def test_a_real_module_is_left_unless_asked(replaces, importer, tmp_path):
    write(tmp_path, {"mmcv/__init__.py": "", "mmcv/_ext.py": "", "flash_attn/__init__.py": ""})
    importer.replaces = replaces
    import flash_attn
    from mmcv import _ext

    assert is_stand_in(_ext) == replaces
    assert is_stand_in(flash_attn) == replaces
    if not replaces:
        with pytest.raises(ModuleNotFoundError):
            import flash_attn.bert_padding


def test_a_finder_of_the_old_kind_is_passed_over(importer):
    sys.meta_path.append(SimpleNamespace(find_module=lambda name, path: None))  # as in an old six
    assert importer.find_spec("bev_pool_ext", None).name == "bev_pool_ext"


def test_flash_attn_has_its_submodules(importer):
    from flash_attn import bert_padding, flash_attn_interface

    assert bert_padding.unpad_input.__name__ == "unpad_input"
    assert "flash_attn_varlen_kvpacked_func" in vars(flash_attn_interface)


def test_kittis_overlaps_never_reach_numba(importer, tmp_path):
    write(tmp_path, {"kitti_utils/__init__.py": "", "kitti_utils/rotate_iou.py": "1 / 0"})
    from kitti_utils.rotate_iou import rotate_iou_gpu_eval

    box = np.array([[0, 0, 2, 1, 0.3]])
    assert rotate_iou_gpu_eval(box, box) == 1


def test_an_unused_package_can_be_imported_but_not_called(importer, tmp_path):
    write(tmp_path, {"present/__init__.py": "value = 1"})
    importer.unused = {"absent", "present"}
    from absent.layers import Base
    from present import value

    class Child(Base.Inner):
        pass

    assert value == 1
    with pytest.raises(NotImplementedError, match=r"absent\.layers\.Base\.Inner was called"):
        Child()
    with pytest.raises(ModuleNotFoundError):
        import present.nothing  # noqa: F401


def test_a_module_is_mended_as_it_is_imported(importer, tmp_path):
    files = {"mmcv/__init__.py": "", "mmcv/parallel/__init__.py": ""}
    files["mmcv/parallel/_functions.py"] = "def _get_stream(device): return device.index"
    files["mmcv/parallel/distributed.py"] = "class MMDistributedDataParallel: pass"
    write(tmp_path, files)
    from mmcv.parallel import _functions, distributed

    assert _functions._get_stream(3) == 3
    assert distributed.MMDistributedDataParallel()._use_replicated_tensor_module is False
    assert "class MM" in distributed.__loader__.get_source(distributed.__name__)


def test_only_rayious_dvr_is_spared_compiling(tmp_path):
    write(tmp_path, {"new.cu": "auto coord_index;", "old.cu": "auto pred_dist;"})
    extension = SimpleNamespace(load=lambda name, sources: "compiled")
    _mends.skip_compiling_dvr(extension)
    assert is_stand_in(extension.load("dvr", sources=[tmp_path / "new.cu"]))
    assert extension.load("dvr", sources=[tmp_path / "old.cu"]) == "compiled"
    assert extension.load("other", sources=[tmp_path / "new.cu"]) == "compiled"


def test_an_old_preprocessor_takes_non_blocking():
    class Old:
        def __init__(self, mean):
            self.mean = mean

    _mends.accept_non_blocking(SimpleNamespace(DetDataPreprocessor=Old))
    assert vars(Old(mean=2, non_blocking=True)) == {"mean": 2, "_non_blocking": True}


def test_the_launcher_installs_in_its_workers_and_nowhere_else(tmp_path):
    script = """
        import json, multiprocessing, subprocess, sys
        from collections import Iterable
        import numpy as np
        import MultiScaleDeformableAttention, absent, beside, in_the_working_folder
        from torch._overrides import has_torch_function
        from torch.nn.modules.linear import _LinearWithBias

        def work():
            return [np.int("3"), np.in1d([[1, 2]], [2]).tolist()]

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                result = pool.apply_async(work).get(timeout=120)
            other = subprocess.run([sys.executable, "-c", "from collections import Iterable"])
            print(json.dumps([sys.argv, result, other.returncode]))
    """
    write(tmp_path, {"run/train.py": script, "run/beside.py": "", "in_the_working_folder.py": ""})
    options = "--local-rank=1", "--unused", "absent"
    command = [
        sys.executable,
        "-m",
        "dp_kernels.compat",
        *options,
        "run/train.py",
        "--replace",
        "-h",
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment)
    arguments = ["run/train.py", "--local_rank=1", "--replace", "-h"]
    assert json.loads(output) == [arguments, [3, [False, True]], 1]


def test_the_launcher_names_each_module_that_it_stands_in_for(tmp_path):
    write(tmp_path, {"train.py": "import logging; logging.basicConfig(); import bev_pool_ext"})
    command = [sys.executable, "-m", "dp_kernels.compat", "train.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stderr.count("dp_kernels stands in for bev_pool_ext") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"), [([], "name a script"), (["no.py"], "no script no.py")]
)
def test_the_launcher_needs_a_script(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["compat", *arguments])
    with pytest.raises(SystemExit, match="2"):
        launcher.main()
    assert cause in capsys.readouterr().err


def test_install_refuses_what_it_cannot_do(monkeypatch):
    with pytest.raises(TypeError, match="unused must be a list"):
        launcher.install(unused="detectron2")
    monkeypatch.setitem(sys.modules, "mmcv._ext", json)
    with pytest.raises(RuntimeError, match=r"mmcv\._ext, which is already imported"):
        launcher.install(replace=True)


def test_a_checkpoint_keeps_its_numpy_values(tmp_path):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.zeros(0, np.int16), np.arange(3, dtype=">i4")]
    scalars = np.float64(0.5), np.bool_(True), np.str_("car")
    weights = torch.nn.BatchNorm1d(2).state_dict()
    by_label = {np.int64(2): {np.str_("car")}, 1: None}
    meta = {"arrays": arrays, "best": scalars, "by_label": by_label}
    torch.save({"meta": meta, "weights": weights}, tmp_path / "a.pth")
    loaded = load_as_data(torch.load, tmp_path / "a.pth")
    for got, want in zip(loaded["meta"]["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert repr(loaded["meta"]["best"]) == repr(scalars)
    assert repr(loaded["meta"]["by_label"]) == repr(by_label)
    assert loaded["weights"]._metadata == weights._metadata
    with pytest.raises(pickle.UnpicklingError):  # nothing stays allowed
        torch.load(tmp_path / "a.pth")


@pytest.mark.parametrize("is_download", [False, True])
def test_a_checkpoint_runs_no_code(is_download, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    barriers = []

    def load_checkpoint(path):
        if not is_download:
            return torch.load(path)
        barriers.append(path)
        return module.load_url(path.as_uri(), model_dir=tmp_path)  # which is already there

    loader = type("CheckpointLoader", (), {"load_checkpoint": load_checkpoint})
    module = SimpleNamespace(CheckpointLoader=loader, load_url=torch.hub.load_state_dict_from_url)
    _mends.load_checkpoints_as_data(module)
    torch.save([np.ones(1)], tmp_path / "a.pth")
    assert loader.load_checkpoint(tmp_path / "a.pth") == [1]
    assert len(barriers) == is_download
    for content in (MakesAFolder(), np.array([{}], dtype=object)):
        torch.save([np.zeros(1), content], tmp_path / "a.pth")
        with pytest.raises(pickle.UnpicklingError):
            loader.load_checkpoint(tmp_path / "a.pth")
    assert not (tmp_path / "made").exists()


def test_a_recipe_does_not_overwrite_another_mmcv(tmp_path, monkeypatch):
    metadata = "Name: mmcv-lite\nVersion: 2.1.0\n"
    write(tmp_path, {"mmcv_lite-2.1.0.dist-info/METADATA": metadata})
    monkeypatch.syspath_prepend(tmp_path)
    assert recipes.obstacle(recipes.RECIPES["mmcv2"]) is None
    assert "pip uninstall mmcv-lite" in recipes.obstacle(recipes.RECIPES["detr3d"])
