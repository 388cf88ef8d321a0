"""The open draft, with Undo and Redo."""

from collections import deque
from dataclasses import replace

from diffpillars.studio.draft import Draft

MAX_STEPS = 1000


class History:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.past = deque[Draft](maxlen=MAX_STEPS)
        self.future = list[Draft]()
        self.revision = 0  # counts the changes, with those of Undo and Redo
        self._gesture: str | None = None
        self._displaced = list[Draft]()  # the future that the last step put an end to

    def change(self, draft: Draft, gesture: str | None = None, subject: int | None = None) -> None:
        """Consecutive changes by one `gesture`, such as a drag, are undone together.

        Undo then selects the `subject`, which is the number of the object that was edited.
        """
        if replace(draft, selected=self.draft.selected) == self.draft:
            return
        if gesture is None or gesture != self._gesture:
            before = self.draft if subject is None else replace(self.draft, selected=subject)
            self.past.append(before)
            self._displaced = self.future
            self.future = []
        self._show(draft, gesture)

    def cancel(self, gesture: str) -> None:
        """If the last step is this gesture's, it is as though it had never been made."""
        if gesture == self._gesture:
            self.future = self._displaced
            self._show(self.past.pop())

    def undo(self) -> None:
        if self.past:
            self.future.append(self.draft)
            self._show(self.past.pop())

    def redo(self) -> None:
        if self.future:
            self.past.append(self.draft)
            self._show(self.future.pop())

    def _show(self, draft: Draft, gesture: str | None = None) -> None:
        self.draft = draft
        self._gesture = gesture
        self.revision += 1
