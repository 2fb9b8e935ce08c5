"""Tasks, as the control API takes them."""

from __future__ import annotations

import glob
import json
import os
import subprocess
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Union

from ._embedded import binary
from ._http import ServerError

Task = Union[str, Mapping[str, Any]]
Tasks = Union[Iterable[Task], "os.PathLike[str]"]

SHAPING = ("prompt_field", "prompt_template", "id_field", "system", "setup", "check")
CHOOSING = ("only", "skip", "limit", "skip_unsupported")


class BadTaskFile(ServerError, ValueError):
    """A task file cannot be read, or holds a task that a server would refuse."""


class Rows(NamedTuple):
    """The rows to send to a server. From a file, they are only those that the options may choose."""

    objects: list[dict[str, Any]]
    indexes: Sequence[int]
    """The place of each in the list or the file."""
    ids: list[str] | None = None
    file: str | None = None
    hidden: Sequence[str] = ()
    """The paths that hold the file's content."""


def task_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a run's options that make tasks of rows, and choose among them."""
    given = {name: options[name] for name in (*SHAPING, *CHOOSING) if options.get(name) is not None}
    for name in given.keys() & {"only", "skip"}:
        given[name] = [given[name]] if isinstance(given[name], str) else list(map(str, given[name]))
    return given


def read_tasks(tasks: Tasks, options: Mapping[str, Any]) -> Rows:
    if isinstance(tasks, os.PathLike):
        return _read_file(os.path.abspath(tasks), options)
    objects = list(_objects(tasks))
    return Rows(objects, range(len(objects)))


def apart(tasks: Tasks, options: Mapping[str, Any]) -> tuple[Iterator[dict[str, Any]], dict[str, Any]]:
    """Make tasks ready to be run one at a time: each with the ID that it has among all, and the options of its run."""
    of_run = {name: value for name, value in options.items() if name not in CHOOSING}
    if isinstance(tasks, os.PathLike):
        rows = read_tasks(tasks, task_options(options))
        of_run["hide"] = [*path_list(options.get("hide", ())), *rows.hidden]
        return ({"id": id, **task} for id, task in zip(rows.ids or (), rows.objects)), of_run
    if choosing := [name for name in CHOOSING if options.get(name) is not None]:
        raise TypeError(f"{choosing[0]} chooses among the tasks of a file: leave the others out of your list yourself")
    return ({"id": str(place), **task} for place, task in enumerate(_objects(tasks), start=1)), of_run


def _objects(tasks: Iterable[Task]) -> Iterator[dict[str, Any]]:
    if isinstance(tasks, (str, Mapping)):
        raise TypeError("tasks must be a list of prompts or dicts, or the pathlib.Path of a task file")
    return ({"prompt": task} if isinstance(task, str) else dict(task) for task in tasks)


def _read_file(path: str, options: Mapping[str, Any]) -> Rows:
    """Have the program read the file here, since a server on another machine could not."""
    if not glob.glob(path):
        os.stat(path)  # A missing file raises FileNotFoundError.
    command = [binary(), "read-tasks", "--", path]
    done = subprocess.run(command, input=json.dumps(options).encode(), capture_output=True, check=False)
    if done.returncode:
        raise BadTaskFile(done.stderr.decode(errors="replace").strip().removeprefix("interpose: "), 400)
    *rows, end = map(json.loads, done.stdout.splitlines())
    warn(end["warnings"])
    objects, indexes, ids = ([row[key] for row in rows] for key in ("object", "index", "id"))
    return Rows(objects, indexes, ids, path, end["files"])


def warn(lines: Iterable[str] | None) -> None:
    """Say which tasks were skipped, and what those that run will lack."""
    for line in lines or ():
        warnings.warn(line, stacklevel=4)


def path_list(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Refuse a single path, which would be taken for a list of its letters."""
    if isinstance(paths, (str, os.PathLike)):
        raise TypeError("hide must be a list of paths")
    return [os.fspath(path) for path in paths]
