"""Finds the handlers of a file."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from . import _handlers
from ._handlers import Mark

Handlers = dict[str, tuple[Mark, Callable[..., Any]]]


def named(marked: Iterable[tuple[Mark, Callable[..., Any]]]) -> Handlers:
    """Give each handler a name of its own. A tool keeps the one that it has, since the model calls it by that."""
    found: Handlers = {}
    for mark, function in sorted(marked, key=lambda handler: handler[0].event != "tool"):
        if mark.event == "tool" and mark.name in found:
            raise ValueError(f"two tools are named {mark.name!r}; rename one")
        names = itertools.chain([mark.name], (f"{mark.name}#{n}" for n in itertools.count(2)))
        name = next(name for name in names if name not in found)
        found[name] = replace(mark, name=name), function
    return found


def load(path: str, source: str) -> Handlers:
    """Run a file as a module, and return the handlers that it defines or imports by name."""
    name = os.path.splitext(os.path.basename(path))[0]
    module = types.ModuleType(f"{name}_handlers" if name in sys.modules else name)
    module.__file__ = path
    sys.modules[module.__name__] = module
    sys.path.insert(0, os.path.dirname(path))
    decorated: list[Callable[..., Any]] = []
    _handlers._decorated = decorated
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    finally:
        _handlers._decorated = None

    # What another decorator made of a handler stands in for it. Another module's own handlers
    # count only where this file imports them.
    bound = [value for value in vars(module).values() if callable(value) and not isinstance(value, type)]
    outer = {id(_handlers.marks(value)[0]): value for value in reversed(bound) if _handlers.marks(value)}
    found: dict[int, Callable[..., Any]] = {}
    for function in decorated:
        first = id(_handlers.marks(function)[0])
        home = sys.modules.get(getattr(function, "__module__", ""), module)
        elsewhere = home is not module and getattr(home, getattr(function, "__name__", ""), None) is function
        if first in outer or not elsewhere:
            found[first] = outer.get(first, function)
        else:
            print(f"{home.__name__}.{function.__name__} is not in force; import it by name if it should be")
    for event in _handlers.EVENTS:
        plain = vars(module).get(event)
        if inspect.isfunction(plain) and plain.__module__ == module.__name__ and not _handlers.marks(plain):
            print(f"{event} is not in force; decorate it with @interpose.{event} if it should be")
    return named((mark, function) for function in found.values() for mark in _handlers.marks(function))
