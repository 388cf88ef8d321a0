import re
from pathlib import Path

import yaml

import diffpillars

ROOT = Path(__file__).parents[1]


def test_the_citations_version_is_the_packages():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))
    assert citation["version"] == diffpillars.__version__


def test_the_newest_release_notes_are_of_the_packages_version():
    notes = (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert re.findall(r"(?m)^## (\d\S*)", notes)[0] == diffpillars.__version__
