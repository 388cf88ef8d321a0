"""KITTI's scorer on data that is not KITTI's. The figures are the official devkit's."""

import json
import shutil

import pytest

from diffpillars import InputError, score_kitti
from tests import DATA
from tests.model.datasets.test_kitti import CARS, FOUND, line, write

FILES = DATA / "files"


def score(case, **options):
    return score_kitti(FILES / case / "labels", FILES / case / "results", **options)


def r40(figures, name="Car", level="moderate"):
    rows = figures["strict"][name].items()
    return {metric: round(row["R40"][level], 2) for metric, row in rows if metric != "aos"}


@pytest.mark.parametrize(
    ("case", "want"),
    [
        ("bev_only_results", {"2d": 100, "bev": 79.97}),
        ("label_extra_columns", {"2d": 100, "bev": 91.92, "3d": 91.92}),
        ("label_trailing_score", {"2d": 100, "bev": 91.48, "3d": 91.48}),
        ("other_classes_dropped", {"2d": 57.5, "bev": 49.17, "3d": 49.17}),
    ],
)
def test_files_that_are_scored(case, want):
    assert r40(score(case).figures()) == want


@pytest.mark.parametrize(
    ("case", "says"),
    [
        ("class_absent_from_labels", "no label is a Car: the labels have 48 Vehicle"),
        ("class_name_with_space", "'Towed [A-Za-z]+' holds a space"),
        ("custom_class_only", "the results have sed.*`classes=.'sed=0.7'"),
        ("labels_without_2d_boxes", "48 of the 48 Car labels.*height of 0.*all_objects=True"),
        ("tracking_labels", "tracking format.*one file for each frame"),
        ("truncation_holds_an_id", "truncation lies outside 0 to 1.*track ids.*all_objects=True"),
    ],
)
def test_files_that_are_refused(case, says):
    with pytest.raises(InputError, match=says):
        score(case)


@pytest.mark.parametrize(
    ("case", "want"),
    [
        ("labels_without_2d_boxes", {"bev": 96.04, "3d": 96.04}),
        ("truncation_holds_an_id", {"2d": 100, "bev": 93.15, "3d": 93.15}),
    ],
)
def test_all_objects_is_the_way_on(case, want, cli):
    folders = "--labels", FILES / case / "labels", "--results", FILES / case / "results"
    assert r40(json.loads(cli("score kitti --all-objects --json", *folders)), level="all") == want
    assert f"{want['3d']:.2f}" in cli("score kitti --all-objects", *folders)


@pytest.mark.parametrize("classes", [{"sed": 0.7}, ["sed=0.7"], ["sed"], "sed=.7"])
def test_own_classes(classes):
    figures = score("custom_class_only", classes=classes).figures()
    assert r40(figures, "sed") == {"2d": 100, "bev": 87.16, "3d": 87.16}


def test_each_class_has_its_own_overlap(tmp_path, cli):
    labels = [[line(name, i) for i in range(50)] for name in ("Bus", "SUV")]
    results = [[line(name, i, 1, x=9 * i + 1) for i in range(50)] for name in ("bus", "suv")]
    write(tmp_path, labels, results)  # every 3D IoU is 0.6
    command = "score kitti --labels label_2 --results data --json --classes"
    figures = json.loads(cli(f"{command} Bus=0.55 SUV=0.65"))
    assert (r40(figures, "Bus")["3d"], r40(figures, "SUV")["3d"], figures["loose"]) == (100, 0, {})
    for classes, says in [
        ("Bus=70", "from 0 to below 1"),
        ("Bus=0,7", "from 0 to below 1"),
        ("Bus bus", "distinct names"),
        ("Bus Tram", "no label is a Tram: the labels have 50 Bus, 50 SUV"),
    ]:
        assert says in cli(f"{command} {classes}", fails=True)


def test_unscored_classes_are_named(tmp_path, cli):
    labels = [*CARS, line("Truck", 51), line("Pedestrian", 52)]
    write(tmp_path, [labels], [[*FOUND, line("Cyclist", 53, 1), line("Bus", 54, 1)]])
    table = cli("score kitti --labels label_2 --results data")
    assert "Not scored: the labels of 1 Truck; the detections of 1 Bus." in table
    assert "Pedestrian was not scored: it has 1 labels and no detections" in table
    assert "Cyclist was not scored: it has 1 detections and no labels" in table
    assert "Cyclist, strict" not in table


def boxed(lines, box):
    """With other 2D boxes, as a function of each line's own."""
    rows = [text.split() for text in lines]
    return [" ".join([*x[:4], *map(str, box(*map(float, x[4:8]))), *x[8:]]) for x in rows]


PLACEHOLDERS = {
    "unit": lambda *_: (0, 0, 1, 1),
    "small": lambda *_: (0, 0, 10, 10),
    "tall": lambda *_: (0, 0, 50, 50),
    "normalised": lambda *box: [x / 5000 for x in box],
    "sizes": lambda left, top, right, bottom: (left, top, right - left, bottom - top),
}


@pytest.mark.parametrize("side", ["labels", "results", "some labels", "some results"])
@pytest.mark.parametrize("kind", PLACEHOLDERS)
def test_2d_boxes_that_are_not_real(kind, side, tmp_path):
    files, count = {"labels": CARS, "results": FOUND}, 15 if "some" in side else 50
    lines = files[name := side.split()[-1]]
    files[name] = [*boxed(lines[:count], PLACEHOLDERS[kind]), *lines[count:]]
    folders = write(tmp_path, [files["labels"]], [files["results"]])
    with pytest.raises(InputError, match=r"2D box.*`all_objects=True`"):
        score_kitti(*folders)
    figures = score_kitti(*folders, all_objects=True).figures()
    assert r40(figures, level="all") == {"bev": 100, "3d": 100}


def test_a_few_flat_placeholders_stop_the_scoring_and_a_few_tall_ones_are_counted(tmp_path):
    labels, results = write(tmp_path, [CARS], [[]])
    for kind in ("tall", "unit"):
        lines = [*boxed(FOUND[:2], PLACEHOLDERS[kind]), *FOUND[2:]]
        (results / "000000.txt").write_text("\n".join(lines))
        if kind == "tall":
            assert "2 of the 50 Car detections" in score_kitti(labels, results).notes[0]
    with pytest.raises(InputError, match=r"2 of the 50 Car detections.*'0 0 1 1'"):
        score_kitti(labels, results)


@pytest.mark.parametrize("kind", PLACEHOLDERS)
def test_results_with_neither_a_3d_box_nor_a_real_2d_one(kind, tmp_path):
    flat = [line(slot=i, score=1, h=-1, w=-1, l=-1, x=-1000, y=-1000, z=-1000) for i in range(50)]
    with pytest.raises(InputError, match=r"Car detections, the 2D box"):
        score_kitti(*write(tmp_path, [CARS], [boxed(flat, PLACEHOLDERS[kind])]))


def test_results_in_a_lidars_frame_are_refused_but_wrong_depths_are_scored(tmp_path):
    cars = [line(slot=i, x=0.2 * i, z=20 + 5 * i) for i in range(50)]
    nearer = [line(slot=i, score=1, x=0.02 * i, z=2 + 0.5 * i, w=0.1) for i in range(50)]
    labels, results = write(tmp_path, [cars], [nearer])
    assert r40(score_kitti(labels, results).figures()) == {"2d": 100, "bev": 0, "3d": 0}
    turned = [line(slot=i, score=1, x=20 + 5 * i, y=-0.2 * i, z=-1.7) for i in range(50)]
    (results / "000000.txt").write_text("\n".join(turned))
    with pytest.raises(InputError, match="camera frame"):
        score_kitti(labels, results)


def test_finding_a_label_that_has_only_a_2d_box_is_no_false_positive(tmp_path):
    labels = [*CARS, *(" ".join(line(slot=i).split()[:8]) for i in range(50, 70))]
    results = [*FOUND, *(line(slot=i, score=0.9) for i in range(50, 70))]
    figures = score_kitti(*write(tmp_path, [labels], [results])).figures()
    assert r40(figures) == {"2d": 100, "bev": 100, "3d": 100}


@pytest.mark.parametrize("name", ["2wheeler", "Truck(heavy)"])
def test_a_class_name_need_not_be_a_plain_word(name, tmp_path):
    files = ([[line(name, i, score) for i in range(50)]] for score in (None, 1))
    assert r40(score_kitti(*write(tmp_path, *files), classes=[name]).figures(), name)["3d"] == 100


def test_one_tall_placeholder_on_both_sides_costs_the_2d_rows(tmp_path):
    files = ([boxed(lines, PLACEHOLDERS["tall"])] for lines in (CARS, FOUND))
    scores = score_kitti(*write(tmp_path, *files))
    assert r40(scores.figures()) == {"bev": 100, "3d": 100} and "placeholder" in scores.notes[0]


def test_detections_out_of_view_need_no_2d_box(tmp_path):
    behind = boxed([line(slot=i, score=1, z=-20) for i in range(90)], lambda *_: [0] * 4)
    figures = score_kitti(*write(tmp_path, [CARS], [[*FOUND, *behind]])).figures()
    assert r40(figures) == {"2d": 100, "bev": 100, "3d": 100}


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"occlusion": 17}, "occlusion lies outside 0 to 3"),
        ({"occlusion": 3}, "can be scored: KITTI counts only"),
        ({"bottom": 120}, "can be scored: KITTI counts only labels over 25 pixels"),
    ],
)
def test_labels_of_which_kitti_counts_none(change, says, tmp_path):
    labels, results = ([line(slot=i, score=x, **change) for i in range(50)] for x in (None, 1))
    folders = write(tmp_path, [labels], [results])
    with pytest.raises(InputError, match=says):
        score_kitti(*folders)
    figures = score_kitti(*folders, all_objects=True).figures()
    assert r40(figures, level="all") == {"2d": 100, "bev": 100, "3d": 100}


def test_labels_without_heights_have_a_bev_row(tmp_path):
    labels = [line(slot=i, h=0) for i in range(50)]
    assert r40(score_kitti(*write(tmp_path, [labels], [FOUND])).figures()) == {
        "2d": 100,
        "bev": 100,
    }


@pytest.mark.parametrize("tail", ["", "0 0 0 0 0 0 0", "-1 -1 -1 -1000 -1000 -1000 -10"])
def test_a_label_with_only_a_2d_box_counts_in_2d_alone(tail, tmp_path):
    flat = " ".join([*line(slot=60).split()[:8], tail])
    curves = score_kitti(*write(tmp_path, [[*CARS, flat]], [FOUND])).curves
    assert {c.metric: c.objects for c in curves} == {"2d": 51, "aos": 51, "bev": 50, "3d": 50}


def test_a_folders_own_files_come_before_its_subfolders(tmp_path):
    labels, older = write(tmp_path, [CARS], [FOUND[:25]])
    shutil.move(older, (results := tmp_path / "found") / "data")
    (results / "stats_car_detection.txt").write_text("1 1 1")
    scores = score_kitti(labels, results)
    assert r40(scores.figures())["3d"] == 50 and not scores.notes
    (results / "000000.txt").write_text("\n".join(FOUND))
    scores = score_kitti(labels, results)
    assert r40(scores.figures())["3d"] == 100 and str(results / "data") in scores.notes[0]

    (tmp_path / "000000.txt").write_text("\n".join(CARS[:45]))
    assert score_kitti(tmp_path, results).curves[0].objects == 45
    shutil.move(results / "000000.txt", tmp_path / "000000.txt")
    assert not score_kitti(tmp_path, tmp_path).labels_as_results
