"""Tells the user of an error in terms of their own code."""

from __future__ import annotations

import inspect
import os
import sys
import traceback


def describe(error: BaseException, function: object = None) -> str:
    """An error on one line, after the place in the user's code where it arose."""
    code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
    frames = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    frames = [(file, line) for file, line in frames if not file.startswith(("<", os.path.dirname(_OURS)))]
    own = [(file, line) for file, line in frames if file == (code.co_filename if code else frames[0][0])]
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename and not error.filename.startswith("<"):
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    for file, line in own[-1:] or frames[-1:] or ([(code.co_filename, code.co_firstlineno)] if code else []):
        return f"{file}:{line}: {text}"
    return text


_OURS = describe.__code__.co_filename


def show(error: BaseException) -> None:
    """Print a traceback from the first frame that is not ours."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(("<", os.path.dirname(_OURS))):
        frames = frames.tb_next
    sys.stderr.write("".join(traceback.format_exception(type(error), error, frames)))
