"""A Griffe extension that completes the docstrings which the site's API reference shows."""

import inspect
from typing import Any

import griffe


class CompleteDocstrings(griffe.Extension):
    """Adds what a static reading of the docstrings would miss."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        """Takes the comment at the end of a field's line as its docstring."""
        if attr.docstring is None and attr.lines:
            comment = attr.lines[-1].partition("  # ")[2]
            if comment and not comment.startswith(("type:", "noqa")):
                attr.docstring = griffe.Docstring(comment.replace("[", r"\["), parent=attr)

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        """Imports a function whose docstring is filled in when its module loads."""
        if func.docstring is not None and "{defaults}" in func.docstring.value:
            func.docstring.value = inspect.getdoc(griffe.dynamic_import(func.path)) or ""
