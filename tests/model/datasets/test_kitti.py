import json
import math
import tarfile
from pathlib import Path

import pytest

from diffpillars import InputError, load_image, score_kitti
from diffpillars.metrics import detection


def line(name="Car", slot=0, score=None, **changes):
    """An easy object in one of a row of places that do not overlap."""
    fields = {"truncation": 0, "occlusion": 0, "alpha": 0.5}
    fields |= {"left": 100 * slot, "top": 100, "right": 100 * slot + 80, "bottom": 150}
    fields |= {"h": 1.5, "w": 1.6, "l": 4, "x": 9 * slot, "y": 1.7, "z": 20, "ry": 0} | changes
    return " ".join(map(str, [name, *fields.values(), *[score][: score is not None]]))


def write(root, labels, results):
    """Each argument is a list of frames, and each frame a list of lines."""
    for folder, frames in (("label_2", labels), ("data", results)):
        (root / folder).mkdir()
        for i, lines in enumerate(frames):
            (root / folder / f"{i:06}.txt").write_text("".join(f"{text}\n" for text in lines))
    return root / "label_2", root / "data"


def flat(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {key: x for name, part in tree.items() for key, x in flat(part, (*path, name)).items()}


CARS = [line(slot=i) for i in range(50)]
FOUND = [line(slot=i, score=0.5) for i in range(50)]


@pytest.fixture(scope="module")
def validation(kitti, tmp_path_factory):
    root = tmp_path_factory.mktemp("kitti")
    for path in kitti.glob("*.tar.gz"):
        with tarfile.open(path) as archive:
            archive.extractall(root, filter="data")
    return root


@pytest.mark.parametrize("detector", ["monodle", "pointrcnn"])
def test_matches_the_official_devkit(detector, devkit_figures, validation, cli):
    want = devkit_figures[detector]
    paths = "--labels", validation / "training", "--results", validation / "results" / detector
    assert flat(json.loads(cli("score kitti --json", *paths))) == pytest.approx(
        flat(want), abs=1e-4
    )


def test_labels_score_100_against_themselves(validation):
    figures = flat(score_kitti(validation / "training", validation / "training/label_2").figures())
    assert list(figures.values()) == pytest.approx([100] * 144)


@pytest.mark.parametrize(
    ("count", "r40", "r11"),
    [
        (1, 0, 9.09),
        (2, 2.5, 9.09),
        (10, 22.5, 27.27),
        (40, 97.5, 90.91),
        (41, 100, 100),
        (97, 100, 100),
    ],
)
def test_slots_are_filled_by_rank(count, r40, r11, tmp_path):
    labels = [[line(ry=i)] for i in range(count)]
    results = [[line(ry=i, score=-i)] for i in range(count)]
    curves = score_kitti(*write(tmp_path, labels, results)).curves
    assert len(curves) == 24
    for curve in curves:
        assert curve.ap == pytest.approx({"R40": r40, "R11": r11}, abs=0.005)
        assert curve.objects == count


FALSE = 100 * 50 / 51
REGION = line("DontCare", 60, h=-1, w=-1, l=-1, x=-1000, y=-1000, z=-1000, alpha=-10, ry=-10)


@pytest.mark.parametrize(
    ("label", "change", "want"),
    [
        ("", {}, [FALSE] * 4),
        (line("Truck", 60), {}, [FALSE] * 4),
        (line("VAN", 60), {}, [100] * 4),
        (line("Car", 60, occlusion=1), {}, [100] * 4),
        ("", {"bottom": 139.9}, [100] * 4),
        ("", {"bottom": 140}, [FALSE] * 4),
        (REGION, {}, [100, 100, FALSE, FALSE]),
        (REGION, {"left": 5960}, [FALSE] * 4),  # two thirds of it are covered
        (line("Car", 60), {"alpha": 0.5 + math.pi}, [100, FALSE, 100, 100]),
        (line("Van", 60), {"y": 2.2}, [100, 100, 100, FALSE]),
        (line("Van", 60), {"bottom": 135, "top": 100}, [100] * 4),
        (line("Van", 60), {"right": 6056}, [FALSE, FALSE, 100, 100]),  # an IoU of exactly 0.7
    ],
)
def test_what_one_more_detection_costs(label, change, want, tmp_path):
    folders = write(tmp_path, [[*CARS, label]], [[*FOUND, line("car", 60, 0.9, **change)]])
    car = score_kitti(*folders).figures()["strict"]["Car"]
    assert list(car) == ["2d", "aos", "bev", "3d"]
    assert [metric["R40"]["easy"] for metric in car.values()] == pytest.approx(want)


def test_difficulties_are_cumulative_and_their_height_limits_strict(tmp_path):
    changes = [{}, {"bottom": 140}, {"bottom": 125}, {"truncation": 0.15}, {"truncation": 0.3}]
    changes += [{"truncation": 0.51}, {"occlusion": 1}, {"occlusion": 2}, {"occlusion": 3}]
    folders = write(tmp_path, [[line(**change) for change in changes]], [[line(score=1)]])
    assert [curve.objects for curve in score_kitti(*folders).curves[:6:2]] == [2, 5, 6]


def test_the_loose_setting_relaxes_bev_and_3d_alone(tmp_path):
    results = [line(slot=i, score=1, x=9 * i + 1, left=100 * i + 30) for i in range(50)]
    figures = score_kitti(*write(tmp_path, [CARS], [results])).figures()
    got = {key: [x["R11"]["hard"] for x in figures[key]["Car"].values()] for key in figures}
    assert got == {"strict": [0, 0, 0, 0], "loose": [0, 0, 100, 100]}


def test_metrics_that_the_results_do_not_allow_are_left_out(tmp_path):
    flat_only = line(score=1, alpha=-10, h=-1, w=-1, l=-1, x=-1000, y=-1000, z=-1000)
    figures = score_kitti(*write(tmp_path, [[line(), line("Cyclist")]], [[flat_only]])).figures()
    assert {name: list(metrics) for name, metrics in figures["loose"].items()} == {"Car": ["2d"]}


def test_no_detections_or_no_objects(tmp_path, cli):
    write(tmp_path, [[]], [[]])
    assert "no detections" in cli("score kitti --labels label_2 --results data")
    Path("data/000000.txt").write_text(FOUND[0])
    with pytest.raises(InputError, match="no label is a Car: the labels have no objects"):
        score_kitti("label_2", "data")


def test_pairs_may_be_taken_in_any_portions(tmp_path, monkeypatch):
    folders = write(tmp_path, [CARS[:9], [], CARS, CARS[:3]], [FOUND[4:], FOUND, FOUND[:30], []])
    want = score_kitti(*folders).figures()
    monkeypatch.setattr(detection, "_PAIRS_AT_ONCE", 7)
    assert score_kitti(*folders).figures() == want
    assert 0 < want["strict"]["Car"]["3d"]["R40"]["easy"] < 100


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace("\n", "\r"), "utf-16"),
        (lambda text: "\n" + text.replace("\n", " \n\n").upper(), "utf-8"),
        (lambda text: text.replace(" ", "\t ").lower().strip(), "utf-8"),
    ],
)
def test_files_as_people_save_them(change, encoding, tmp_path):
    folders = write(tmp_path, [[*CARS, REGION]], [[*FOUND[5:], line("Car", 60, 1)]])
    (tmp_path / "val.txt").write_text("000000\n")
    want = score_kitti(*folders).figures()
    for path in [*tmp_path.rglob("*.txt")]:
        path.with_suffix(".TXT").write_bytes(change(path.read_text()).encode(encoding))
        path.unlink()
    (folders[1] / "._000000.txt").write_bytes(b"\0\5\x16\7")
    assert score_kitti(*folders, tmp_path / "val.TXT").figures() == want


@pytest.mark.parametrize(
    ("folder", "bad", "says"),
    [
        ("data", line(), r"16 fields.*found 15 \(a result ends with its score\)"),
        ("data", line(score="0.5 7"), r"16 fields.*found 17 \(a result ends with its score\)"),
        ("label_2", line(ry=""), r"15 fields, found 14 \(class truncation .* rotation_y\)"),
        ("label_2", "Car 20 1 -1 3.9 1.6 1.5 0.3", "8 that end with a 2D box"),
        ("label_2", line("Class 1"), "first 15 are not a label.*space in a class name"),
        ("label_2", line('"traffic cone"'), "'traffic cone' holds a space.*traffic_cone"),
        ("data", line("big red bus", score=1), "'big red bus' holds a space"),
        ("data", line("3 -1 Car", score=1), "tracking format"),
        ("data", line(score=1).replace(" ", "|"), "16 fields, found 1"),
        ("data", line(score=1, z="20,5"), "z must be a finite number.*'20,5'"),
        ("data", line(score="nan"), "score must be a finite number"),
        ("label_2", line(h="1e999"), "height must be a finite number"),
        ("data", line("0", score=1), "class name such as Car, found '0'"),
        ("data", line("<Car>", score=1), "class name"),
    ],
)
def test_a_malformed_line_is_named(folder, bad, says, tmp_path):
    frames = {"label_2": [CARS, CARS[:2]], "data": [FOUND, FOUND[:2]]}
    frames[folder][1] += ["", bad]
    with pytest.raises(InputError, match=f"{folder}/000001.txt: line 4: .*{says}"):
        score_kitti(*write(tmp_path, *frames.values()))


def test_frames_must_be_accounted_for(tmp_path, cli):
    write(tmp_path, [CARS, CARS], [FOUND])
    score = "score kitti --labels label_2 --results data"
    assert "1 of the 2 frames, such as 000001.txt" in cli(score, fails=True)
    assert "is not a folder" in cli("score kitti --labels nowhere --results data", fails=True)
    for listed, says in [
        ("000000\n000000", "already on line 1"),
        ("000000,x y", "line 1: expected one frame id"),
        ("7", "without labels"),
        ("\n", "no frames"),
    ]:
        Path("val.txt").write_text(listed)
        assert says in cli(f"{score} --split val.txt", fails=True)
    Path("val.txt").write_text("000000")
    assert cli(f"{score} --split val.txt").startswith("frames: 1\n")
    Path("data/000000.txt").write_text(line("vehicle", score=1))
    assert "the results have vehicle" in cli(f"{score} --split val.txt", fails=True)


def test_one_folder_may_hold_both_and_only_the_labels_own_scores_them_against_themselves(tmp_path):
    labels, _ = write(tmp_path, [CARS], [FOUND[:25]])
    for results, is_same in ((tmp_path, False), (labels, True)):
        scores = score_kitti(tmp_path, results)
        assert scores.labels_as_results == is_same
        assert scores.curves[0].ap["R40"] == (100 if is_same else 50)


def test_placeholders_in_results(tmp_path):
    folders = write(tmp_path, [CARS], [[line(score=1, truncation="nan", occlusion="NaN")]])
    (tmp_path / "val.txt").write_text("000000.png")
    assert score_kitti(*folders, tmp_path / "val.txt").curves[0].precision[0] == 1
    (folders[1] / "000000.txt").write_text(line(score=1, left=-1, top=-1, right=-1, bottom=-1))
    with pytest.raises(InputError, match="2D box has a height of 0"):
        score_kitti(*folders)


def test_the_table_and_the_plots(tmp_path, cli):
    results = [*FOUND, line("Car", 60, 1), line("Cyclist", score=1)]
    write(tmp_path, [[*CARS, line("Cyclist")]], [results])
    score = "score kitti --labels . --results data --plots curves"
    rows = [text.split() for text in cli(score).splitlines()]
    assert ["3d", "IoU", ">", "0.5", *["98.04"] * 6] in rows and ["objects", *["50"] * 3] in rows
    assert sorted(path.name for path in Path("curves").iterdir()) == ["car.png", "cyclist.png"]
    assert load_image("curves/car.png").shape == (3, 720, 1600)
    assert "already exists" in cli(score, fails=True)
    assert json.loads(cli(f"{score} --overwrite --json")) == score_kitti(".", "data").figures()
