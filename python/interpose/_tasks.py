"""Tasks, as the control API takes them."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterable, Mapping
from typing import Any, Union

from ._embedded import binary
from ._http import ServerError

Task = Union[str, Mapping[str, Any]]
Tasks = Union[Iterable[Task], "os.PathLike[str]"]


class BadTaskFile(ServerError, ValueError):
    """A task file cannot be read, or holds a task that a server would refuse."""


def read_tasks(tasks: Tasks, prompt_field: str | None) -> tuple[list[dict[str, Any]], str | None]:
    """Return the task objects, and the absolute path of the file or folder that they are from, if any."""
    if isinstance(tasks, os.PathLike):
        path = os.path.abspath(tasks)
        return _read_file(path, prompt_field or "prompt"), path
    if isinstance(tasks, (str, Mapping)):
        raise TypeError("tasks must be a list of prompts or dicts, or the pathlib.Path of a task file")
    if prompt_field:
        raise TypeError("prompt_field is for a task file; give each dict a prompt")
    return [{"prompt": task} if isinstance(task, str) else dict(task) for task in tasks], None


def _read_file(path: str, prompt_field: str) -> list[dict[str, Any]]:
    """Have the program read the file here, since a server on another machine could not."""
    os.stat(path)  # A missing file raises FileNotFoundError.
    done = subprocess.run([binary(), "read-tasks", "--", path, prompt_field], capture_output=True, check=False)
    if done.returncode:
        raise BadTaskFile(done.stderr.decode(errors="replace").strip().removeprefix("interpose: "), 400)
    return [json.loads(line) for line in done.stdout.splitlines()]


def path_list(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Refuse a single path, which would be taken for a list of its letters."""
    if isinstance(paths, (str, os.PathLike)):
        raise TypeError("hide must be a list of paths")
    return [os.fspath(path) for path in paths]
