"""A pytest plugin that chooses which benchmarks run, and in what order."""

from pathlib import Path

import pytest

HERE = Path(__file__).parent


class Selection:
    def __init__(self, config, times_the_host):
        self.config = config
        self.times_the_host = times_the_host
        self.left_out = 0  # for not being in the headline

    def pytest_itemcollected(self, item):
        """`headline_where(name=value)` marks the cases that have those parameters as `headline`."""
        for mark in list(item.iter_markers("headline_where")):
            if all(item.callspec.params[name] == value for name, value in mark.kwargs.items()):
                item.add_marker(pytest.mark.headline)

    def pytest_collection_modifyitems(self, items):
        own = [item for item in items if item.path.parent == HERE]
        dropped = [x for x in own if bool(x.get_closest_marker("host")) != self.times_the_host]
        others = [x for x in own if x not in dropped and not self._is_wanted(x)]
        self.left_out = len(others)
        dropped += others
        self.config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item not in dropped]
        items.sort(key=lambda x: x in own and "compiled" in x.name)  # they take minutes, so go last

    def _is_wanted(self, item):
        """A folder alone means the headline. Any other choice is made among all the benchmarks."""
        options = self.config.option
        if self.times_the_host or options.all or options.keyword or options.markexpr:
            return True
        return item.session.isinitpath(item.path) or bool(item.get_closest_marker("headline"))

    def pytest_report_collectionfinish(self):
        if not self.left_out:
            return []
        return [f"These are the headline rows. --all adds the other {self.left_out}."]
