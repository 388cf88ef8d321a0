import json
import math
import shutil

import numpy as np
import pytest
import torch

from diffpillars import InputError, score_a3dp
from diffpillars.datasets.apollo.car_templates import procedural_templates
from diffpillars.datasets.apollo.evaluation import TOOLKIT_SIDE
from diffpillars.datasets.apollo.labels import read_similarities, write_poses
from diffpillars.datasets.apollo.mesh_files import read_car_meshes, write_obj, write_templates
from diffpillars.metrics.a3dp import A3dp, SimilarityTable
from diffpillars.metrics.silhouettes import TOOLKIT_VIEWS, Silhouettes
from diffpillars.structures import Instances
from diffpillars.structures.meshes import Mesh, apply_poses

TABLE = SimilarityTable(np.array([[1, 0.72], [0.72, 1]]))


def cars(*rows, **known):
    """Each row is a car id, a heading in degrees, x and z."""
    poses = [[0, math.radians(heading), 0, x, 0, z] for _, heading, x, z in rows]
    ids = torch.tensor([row[0] for row in rows], dtype=torch.int64)
    return Instances.from_poses(
        torch.tensor(poses).view(-1, 6), ids, **{k: torch.tensor(v) for k, v in known.items()}
    )


def scored(*frames):
    scorer = A3dp(TABLE, TABLE)
    for frame in frames:
        scorer.add(*frame)
    return scorer.figures()


def test_every_figure_is_the_official_evaluators(apollo, a3dp_figures, cli):
    folders = (apollo / "test_eval_data" / name for name in ("det3d_gt", "det3d_res"))
    line = "score a3dp --labels '{}' --results '{}' --similarity".format(*folders)
    got = json.loads(cli(line, apollo / "sim_mat.txt", "--json"))
    assert got["frames"] == 40
    for group, name in (("apolloscape", "metrics"), ("baam", "A3DP-Abs"), ("baam", "A3DP-Rel")):
        assert got[group][name] == pytest.approx(a3dp_figures[group][name], abs=1e-4)
    assert "57.85" in cli(line, apollo / "sim_mat.txt")


@pytest.mark.parametrize(
    ("found", "levels"),
    [  # how many pass: the toolkit's, Abs and Rel
        ((0, 0, 0, 20), (10, 10, 10)),
        ((1, 0, 0, 20), (5, 5, 5)),
        ((0, 22, 0, 20), (6, 3, 3)),
        ((0, 338, 0, 20), (6, 3, 3)),
        ((0, 0, 0.75, 20.75), (6, 6, 3)),  # 1.06 m, but an L1 share of 0.075
        ((0, 180, 0, 20), (0, 0, 0)),
    ],
)
def test_each_test_decides_the_levels(found, levels):
    figures = scored((cars((0, 0, 0, 20)), cars(found)))
    means = figures["apolloscape"]["metrics"]["AP"], *(x["mean"] for x in figures["baam"].values())
    assert means == pytest.approx([n / 10 for n in levels])


def test_a_later_truth_wins_only_if_it_is_as_good_in_every_way():
    found = cars((0, 0, 0, 20), (0, 0, 0, 24), scores=[0.9, 0.8])
    far, near, turned = (0, 0, 0, 22), (0, 0, 0, 20.5), (0, 9, 0, 20.5)
    assert scored((cars(far, near), found))["baam"]["A3DP-Abs"]["c0"] == 1
    assert scored((cars(turned, far), found))["baam"]["A3DP-Abs"]["c0"] == 1
    assert scored((cars(far, turned), found))["baam"]["A3DP-Abs"]["c0"] == pytest.approx(51 / 101)


def test_empty_frames_area_bands_and_the_limit_of_detections():
    true, stray = (
        cars((0, 0, 0, 20), areas=[64.0**2]),
        cars((0, 0, 9, 9), areas=[10.0], scores=[2.0]),
    )
    figures = scored((true, true), (cars(), stray), (cars(), cars()))["apolloscape"]["metrics"]
    assert [figures[name] for name in ("AP", "AP_s", "AP_m", "AP_l")] == [0.5, 0.5, 1, -1]
    assert scored((true, cars()))["baam"]["A3DP-Rel"]["mean"] == 0
    for strays, recall in ((99, 1), (100, 0)):
        found = cars(*[(0, 0, 9, 9)] * strays, (0, 0, 0, 20))
        assert scored((true, found))["apolloscape"]["metrics"]["AR_100"] == recall


def test_rendered_similarities_are_near_the_toolkits_table(apollo):
    meshes = read_car_meshes(apollo / "car_models_json")
    drawn, table = (
        Silhouettes(meshes, TOOLKIT_VIEWS, side=TOOLKIT_SIDE),
        read_similarities(apollo / "sim_mat.txt"),
    )
    for a, b in ((2, 6), (2, 46), (6, 46)):
        assert drawn(cars((a, 0, 0, 0)), 0, b) == pytest.approx(table[a, b], abs=0.02)


@pytest.fixture
def folders(tmp_path):
    write_poses(cars((0, 10, 1, 20), (1, 0, -3, 9)), tmp_path / "labels/a.json")
    shutil.copytree(tmp_path / "labels", tmp_path / "out/car_poses")
    (tmp_path / "table.txt").write_text("1 0.7\n0.7 1\n")
    return tmp_path / "labels", tmp_path / "out", tmp_path / "table.txt"


def test_a_results_own_mesh_counts_for_baam_and_its_id_for_the_toolkit(
    folders, tmp_path, monkeypatch
):
    vertices, faces = procedural_templates().mesh
    write_templates(Mesh(vertices[:2], faces), tmp_path / "meshes")
    poses = cars((0, 10, 1, 20), (1, 0, -3, 9)).poses
    for scale, low, high in ((1, 1, 1), (0.85, 0.4, 0.7)):
        write_obj(
            Mesh(apply_poses(vertices[:2] * scale, poses), faces), tmp_path / "out/meshes/a.obj"
        )
        figures = score_a3dp(*folders[:2], meshes=tmp_path / "meshes")
        assert low <= figures["baam"]["A3DP-Abs"]["mean"] <= high
        assert figures["apolloscape"]["metrics"]["AP"] == 1
    monkeypatch.chdir(tmp_path / "out/car_poses")
    assert score_a3dp(folders[0], ".", meshes=tmp_path / "meshes") == figures
    assert (
        score_a3dp(*[folders[0]] * 2, meshes=tmp_path / "meshes")["baam_shapes"]
        == "the ids' meshes"
    )


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_files_read_alike_however_they_were_saved(separator, folders):
    want, (labels, _, table) = score_a3dp(*folders), folders
    table.write_text(
        "\n" + table.read_text().replace(" ", separator) + "\n", "utf-8-sig", newline="\r\n"
    )
    (labels / "a.JSON").write_text((labels / "a.json").read_text(), "utf-16", newline="\r\n")
    (labels / "a.json").unlink()
    assert score_a3dp(*folders) == want


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels/b.json", "[]", "out has no file for 1 of the 2 frames, such as b.json"),
        ("out/car_poses/a.json", '[{"car_id": 0, "pose": [0,0,0,0,0,1], "area": 9}]', "no score"),
        ("labels/a.json", '[{"car_id": 0, "pose": [0, 0], "area": 9}]', r"length 6.*\[0\].pose"),
        ("labels/a.json", '[{"car_id": 0, "pose": [0,0,0,0,0,NaN], "area": 9}]', r"pose\[5\]"),
        ("labels/a.json", '[{"car_id": 7, "pose": [0,0,0,50,0,9], "area": 9}]', "car_id 7"),
        ("labels/a.json", '[{"car_id": 0, "pose": [0,0,0,50,0,9]}]', "area"),
        ("table.txt", "1 0.7\n0.7\n", "line 2: expected 2"),
        ("table.txt", "1 0.7\n", "square"),
        ("table.txt", "1;0,7\n0,7;1\n", "decimal"),
    ],
)
def test_bad_files_are_named(name, text, message, folders, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        score_a3dp(*folders)
