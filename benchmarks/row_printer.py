"""A pytest plugin that prints each benchmark's row as it ends, in place of a dot."""

import pytest


def row_of(report):
    return dict(report.user_properties).get("row") if report.when == "call" else None


class RowPrinter:
    def __init__(self, config, path):
        """The rows are also appended to the file at `path`."""
        self.config = config
        self.path = path

    def pytest_sessionstart(self):
        self.terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if self.terminal:  # xdist's workers have none, and time nothing
            self.terminal.showfspath = False

    def pytest_report_teststatus(self, report):
        return ("passed", "", "PASSED") if report.passed and row_of(report) else None

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if row := row_of(report):
            with self.path.open("a", encoding="utf-8") as file:
                print(row, file=file)
            self.terminal.ensure_newline()
            if self.config.get_terminal_writer().width_of_current_line:  # such as a failure's F
                self.terminal.line("")
            self.terminal.write(row + "\n", flush=True)
