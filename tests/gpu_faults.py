"""A pytest plugin that keeps a failure on a GPU from costing the rest of the run.

After an illegal access or a broken graph capture, every later test in the process would fail, so
they go on in a new one.
"""

import os
import sys

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--after", metavar="ID", help="run the tests after this one, which has failed")
    parser.addoption(
        "--failures-at-once",
        action="store_true",
        help="print each failure as it comes, in case the run is killed",
    )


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


def reason(report):
    crash = getattr(report.longrepr, "reprcrash", None)
    return (crash.message if crash else report.longreprtext).partition("\n")[0]


def pytest_configure(config):
    config.pluginmanager.register(Restarter(config))


class Restarter:
    def __init__(self, config):
        self.config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if not report.failed:
            return
        is_fatal = torch.cuda.is_initialized() and not is_gpu_usable()
        if hasattr(self.config, "workerinput"):
            if is_fatal:
                os._exit(1)  # xdist has the report, and replaces the worker
            return
        if is_fatal or self.config.getoption("--failures-at-once"):
            print(
                f"\n{report.longreprtext}\n\nFAILED {report.nodeid} - {reason(report)}", flush=True
            )
        if is_fatal:
            print("That left the GPU unusable, so a new process takes over.", flush=True)
            arguments = *sys.orig_argv[1:], f"--after={report.nodeid}"
            os.execv(sys.executable, [sys.executable, *arguments])

    def pytest_sessionfinish(self, session):
        if self.config.getoption("--after"):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
