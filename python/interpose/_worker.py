"""Serves handlers to interpose over a stream of interpose.event.v1 lines.

Each event becomes a job (_job.py), which waits for its turn and is timed in the pool (_pool.py).
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import IO, Any

from . import _handlers, _wire
from ._errors import describe, show
from ._events import JSON, History, Rollout
from ._handlers import Mark
from ._job import Job
from ._load import Handlers, load, named
from ._pool import Pool
from ._state import State

FORMAT = "interpose.event.v1"


class Kept:
    """What the worker holds of one rollout until it is released."""

    def __init__(self, data: JSON, worker: Worker) -> None:
        self.worker = worker
        self.rollout = Rollout(data, self._judge)
        self.state = State(self.rollout.state, data.get("state"))
        self.conversations: dict[tuple[str, str], tuple[list[JSON], str]] = {}
        self.event_id = 0

    def _judge(self, request: JSON) -> Future[str]:
        return self.worker.ask({"id": self.event_id, "judge": request}, lambda reply: reply["text"])

    def history(self, event_id: int, request: JSON) -> History:
        def read(reply: JSON) -> History:
            key, change = (request["branch"], request.get("agent", "")), reply["history"]
            messages, tools = self.conversations.get(key, ([], ""))
            if change["keep"] < len(messages):
                messages = messages[: change["keep"]]  # a copy: earlier events still hold the list
            messages.extend(request["new"][m] if isinstance(m, int) else m for m in change["add"])
            tools = sys.intern(change.get("tools", tools))
            self.conversations[key] = messages, tools
            return messages, len(messages), tools

        fetched: History = self.worker.ask({"id": event_id, "history": True}, read).result()
        return fetched


class Worker:
    """One connection. Only the thread in `run` reads it, and that thread runs no handler.

    `own_process` is False in the user's own program, whose threads are not ours to interrupt and which
    cannot be replaced.
    """

    def __init__(self, found: Handlers, out: IO[bytes], own_process: bool) -> None:
        self.handlers, self.own_process = found, own_process
        self.pool = Pool(self.send, own_process)
        self._out, self._writing = out, threading.Lock()
        self._kept: dict[int, Kept] = {}
        self._asked: dict[int, tuple[Future[Any], Callable[[JSON], Any]]] = {}
        self._questions = itertools.count(1)

    def send(self, line: bytes) -> None:
        try:
            with self._writing:
                self._out.write(line)
                self._out.flush()
        except (OSError, ValueError):
            pass  # `run` notices a closed connection

    def run(self, lines: Iterable[bytes]) -> None:
        listed = [mark.greeting() for mark, _ in self.handlers.values()]
        self.send(_wire.dumps({"format": FORMAT, "incremental": True, "queues": True, "handlers": listed}))
        parse = json.JSONDecoder().raw_decode
        try:
            for line in lines:
                self._receive(parse(line.decode("utf-8", "replace"))[0])
        finally:
            self.pool.close()
            while self._asked:
                _settle(self._asked.popitem()[1][0], None, RuntimeError("interpose has gone"))

    def _receive(self, message: JSON) -> None:
        if "event" in message:
            slot = message["slot"]
            if slot not in self._kept:
                self._kept[slot] = Kept(message["rollout"], self)
            kept = self._kept[slot]
            kept.event_id = message["id"]
            self.pool.add(Job(self, message, kept))
        elif "release" in message:
            if released := self._kept.pop(message["release"], None):
                released.rollout._state.clear()
                released.conversations.clear()
        elif "cancel" in message:
            self.pool.cancel(message["cancel"], message["left"])
        elif "question" in message:
            future, read = self._asked.pop(message["question"])
            if "error" in message:
                _settle(future, None, RuntimeError(message["error"]))
            else:
                _settle(future, read(message), None)

    def ask(self, question: JSON, read: Callable[[JSON], Any]) -> Future[Any]:
        """Put a question to interpose. Replies are given to `read` in the order in which they come."""
        number = next(self._questions)
        line = _wire.line({**question, "question": number})
        future: Future[Any] = Future()
        self._asked[number] = future, read
        self.send(line)
        return future


def _settle(future: Future[Any], result: Any, error: BaseException | None) -> None:
    """Complete a future unless its waiter has cancelled it."""
    if future.set_running_or_notify_cancel():
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)


def main(path: str, source: str, lines: IO[bytes], out: IO[bytes]) -> None:
    try:
        found = load(path, source)
    except BaseException as error:
        show(error)
        out.write(_wire.dumps({"format": FORMAT, "error": describe(error)}))
        out.flush()
        return
    Worker(found, out, own_process=True).run(lines)


class Served:
    """Handlers that this process serves on a socket. Pass `spec` to --interceptor."""

    def __init__(self, found: Handlers) -> None:
        import socket
        import tempfile

        # A socket's path holds about 100 bytes, which a long TMPDIR can exceed.
        self._folder = tempfile.TemporaryDirectory(dir=None if len(tempfile.gettempdir()) < 64 else "/tmp")
        self._path = os.path.join(self._folder.name, "handlers")
        self.spec = f"unix:{self._path}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._path)
        self._listener.listen()
        self._handlers, self._closed = found, False
        threading.Thread(target=self._accept, name="interpose-accept", daemon=True).start()

    def _accept(self) -> None:
        with self._listener:
            while True:
                connection, _ = self._listener.accept()
                if self._closed:
                    connection.close()
                    return
                threading.Thread(target=self._serve, args=(connection,), name="interpose-read", daemon=True).start()

    def _serve(self, connection: Any) -> None:
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as lines:  # noqa: SIM117
            with connection.makefile("wb") as out:
                Worker(self._handlers, out, own_process=False).run(lines)

    def close(self) -> None:
        """Accept no more connections. One that is open ends when interpose closes it."""
        import socket

        self._closed = True
        # Closing a listener does not wake the thread in accept() on every system.
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as wake:
            wake.connect(self._path)
        self._folder.cleanup()

    def __enter__(self) -> Served:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(functions: Iterable[Callable[..., Any]]) -> Served:
    """Serve functions that are decorated, or named after their event, from threads of this process."""
    marked: list[tuple[Mark, Callable[..., Any]]] = []
    for function in functions:
        name = getattr(function, "__name__", repr(function))
        marks = _handlers.marks(function) or ((Mark(name, name),) if name in _handlers.EVENTS else ())
        if not marks:
            raise TypeError(f"{name} handles no event: decorate it, as with @interpose.on_tool_call")
        marked.extend((mark, function) for mark in marks)
    return Served(named(marked))
