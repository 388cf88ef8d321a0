"""The tables of kernels and tile sizes that ship, and their candidates."""

import pytest

import dp_kernels
from dp_kernels.tuning import tables
from dp_kernels.tuning.candidates import TILES, candidates

each_table = pytest.mark.parametrize("architecture", [80, 86, 90, 100, 120])


@each_table
def test_every_table_has_the_same_entries(architecture):
    assert tables.defaults(architecture).keys() == tables.defaults(90).keys()


def test_an_unlisted_gpu_takes_the_nearest_earlier_table():
    assert tables.defaults(89) == tables.defaults(86) != tables.defaults(90)


@each_table
def test_candidates_start_with_the_default_and_keep_its_precision(architecture):
    for entry, default in tables.defaults(architecture).items():
        choices = candidates(entry, default)
        assert choices[0] == default and len(choices) <= 4
        if isinstance(default, str):
            assert len(choices) == 2
            continue
        assert {len(choice) for choice in choices} == {len(default)}
        assert not entry.startswith("attention") or {x[-1] for x in choices} == {default[-1]}


def test_every_list_of_tiles_belongs_to_an_entry():
    entries = tables.defaults(90)
    assert all(any(f"{entry} ".startswith(f"{name} ") for entry in entries) for name in TILES)


def test_tune_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="only a GPU's kernels"):
        dp_kernels.tune("cpu")
    with pytest.raises(ValueError, match="no op 'lift'"):
        dp_kernels.tune(ops=["lift"])
    with pytest.raises(ValueError, match="seconds must be positive"):
        dp_kernels.tune(seconds=float("nan"))
