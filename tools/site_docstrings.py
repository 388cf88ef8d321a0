"""A Griffe extension that completes the docstrings which the site's API reference shows."""

import inspect
from typing import Any

import griffe


class CompleteDocstrings(griffe.Extension):
    """Adds what a static reading of the docstrings would miss, and drops what is no interface."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        """Takes the comment at the end of a field's line as its docstring."""
        if attr.docstring is None and attr.lines:
            comment = attr.lines[-1].partition("  # ")[2]
            if comment and not comment.startswith(("type:", "noqa")):
                attr.docstring = griffe.Docstring(comment.replace("[", r"\["), parent=attr)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Leaves out what a constructor stores, unless it is documented."""
        for name, member in list(cls.members.items()):
            if not isinstance(member, griffe.Attribute) or member.docstring is not None:
                continue
            if member.source.startswith("self."):
                cls.del_member(name)

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        """Imports a function whose docstring is filled in when its module loads."""
        if func.docstring is not None and "{defaults}" in func.docstring.value:
            func.docstring.value = inspect.getdoc(griffe.dynamic_import(func.path)) or ""
