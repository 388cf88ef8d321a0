"""The history that all tabs share, whose every change is kept on disk."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from diffpillars.console import log
from diffpillars.errors import InputError
from diffpillars.studio.draft import Draft, new_id
from diffpillars.studio.folder import WorkFolder
from diffpillars.studio.history import History
from diffpillars.studio.state import describe


class Editor:
    """Any thread may use it. The model works outside its lock, so that no edit waits for that."""

    def __init__(self, draft: Draft, folder: WorkFolder) -> None:
        self._history = History(draft)
        self._folder = folder
        self._lock = threading.Lock()
        self._run = new_id()  # revisions count anew in each run
        self._resumed = draft if folder.current else None
        self._failure: str | None = None  # why the draft is not on disk
        self._is_closed = False

    @property
    def draft(self) -> Draft:
        return self._history.draft

    @contextmanager
    def changing(self) -> Iterator[History]:
        """Yields the history to one thread at a time, and then writes its draft."""
        with self._lock:
            if self._is_closed:
                raise InputError("the studio is stopping, so this edit was not made")
            revision = self._history.revision
            yield self._history
            if self._history.revision != revision:
                self._keep()

    def state(self) -> dict[str, Any]:
        """What the page draws. It asks every second, so this also repeats a write that failed."""
        with self._lock:
            if self._failure and not self._is_closed:
                self._keep()
            return describe(self._history) | {
                "run": self._run,
                "isResumed": self.draft is self._resumed,
                "keptIn": str(self._folder.current or self._folder.path),
                "keepFailure": self._failure,
            }

    def close(self) -> None:
        """Waits for a write that is under way, and allows no other."""
        with self._lock:
            self._is_closed = True

    def _keep(self) -> None:
        """On a full disk the edit stays in memory, from where the page can still save it."""
        try:
            self._folder.keep(self.draft)
            self._failure = None
        except OSError as error:
            if self._failure is None:
                log(f"The studio's edits are not being kept: {error}")
            self._failure = str(error)
