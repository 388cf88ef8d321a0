"""The open draft, with Undo and Redo."""

from collections import deque
from dataclasses import replace

from diffpillars.studio.draft import Draft

MAX_STEPS = 1000


class History:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.past, self.future = deque[Draft](maxlen=MAX_STEPS), list[Draft]()
        self._gesture: str | None = None

    def change(self, draft: Draft, gesture: str | None = None) -> None:
        """Consecutive changes by one `gesture`, such as a drag, are undone together."""
        if draft == self.draft:
            return
        if gesture is None or gesture != self._gesture:
            self.past.append(self.draft)
        self.draft, self.future, self._gesture = draft, [], gesture

    def select(self, index: int) -> None:
        """Selecting is not a step that Undo takes back."""
        self.draft.scene.object(index)
        self.draft, self._gesture = replace(self.draft, selected=index), None

    def undo(self) -> None:
        if self.past:
            self.future.append(self.draft)
            self.draft, self._gesture = self.past.pop(), None

    def redo(self) -> None:
        if self.future:
            self.past.append(self.draft)
            self.draft, self._gesture = self.future.pop(), None
