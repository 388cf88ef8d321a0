"""A pytest plugin that goes on in a new process after a test has left the GPU unusable.

After an illegal access or a broken graph capture, every later test in the process would fail.
"""

import os
import sys

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--after", metavar="ID", help="run the tests after this one, which has failed")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield
    if failed := config.getoption("--after"):
        del items[: [item.nodeid for item in items].index(failed) + 1]


def is_gpu_usable():
    try:
        torch.rand(1, device="cuda")  # a broken capture leaves the generator waiting for its end
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def pytest_configure(config):
    config.pluginmanager.register(Restarter(config))


class Restarter:
    def __init__(self, config):
        self.config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if not (report.failed and torch.cuda.is_initialized()) or is_gpu_usable():
            return
        if hasattr(self.config, "workerinput"):
            os._exit(1)  # xdist has the report, and replaces the worker
        print(f"\n{report.longreprtext}\n\nFAILED {report.nodeid} - it left the GPU unusable")
        print("The other tests go on in a new process.", flush=True)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], f"--after={report.nodeid}"])

    def pytest_sessionfinish(self, session):
        if self.config.getoption("--after"):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
