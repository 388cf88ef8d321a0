"""A pytest plugin for the null GPU that records which Triton variants each test compiles.

It lets one process, with one set of imports, report on many benchmarks. The records go to the JSON
file that VARIANTS_OUT names, by test id.
"""

import json
import os
from pathlib import Path

import pytest
import torch

from tools.compiler_report import compiled_variants, forget_variants, resources_of

RECORDS, RESOURCES = {}, {}


@pytest.fixture(autouse=True)
def _record_variants(request, monkeypatch):
    # The null GPU computes no values, and drawing the largest model's weights takes seconds.
    monkeypatch.setattr(torch.nn.init, "kaiming_uniform_", lambda tensor, **_: tensor)
    forget_variants()
    yield
    variants = list(compiled_variants())
    for variant in variants:
        if variant.hash not in RESOURCES:
            RESOURCES[variant.hash] = resources_of(variant)._asdict()
    RECORDS[request.node.nodeid] = [RESOURCES[variant.hash] for variant in variants]


def pytest_sessionfinish():
    Path(os.environ["VARIANTS_OUT"]).write_text(json.dumps(RECORDS))
