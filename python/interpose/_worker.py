"""Serves handlers to interpose over a stream of interpose.event.v1 lines."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import json
import os
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from dataclasses import asdict, replace
from typing import IO, Any

from . import _handlers, _pool, _wire
from ._events import JSON, Call, End, Failure, History, Request, Response, Result, Rollout
from ._handlers import Mark

FORMAT = "interpose.event.v1"
MAX_ANSWER = 1 << 20

Handlers = dict[str, tuple[Mark, Callable[..., Any]]]

_VIEWS = {
    "on_response": (Response, "response"),
    "on_tool_call": (Call, "call"),
    "on_tool_result": (Result, "result"),
    "on_error": (Failure, "error"),
    "on_end": (End, "end"),
}


def named(marked: Iterable[tuple[Mark, Callable[..., Any]]]) -> Handlers:
    """Give each handler a name of its own."""
    found: Handlers = {}
    for mark, function in marked:
        names = itertools.chain([mark.name], (f"{mark.name}#{n}" for n in itertools.count(2)))
        name = next(name for name in names if name not in found)
        found[name] = replace(mark, name=name), function
    return found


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


class _Kept:
    """What the worker holds of one rollout until it is released."""

    def __init__(self, data: JSON, worker: Worker) -> None:
        self.worker = worker
        self.rollout = Rollout(data, self._judge)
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


class _Job:
    """One run of one handler."""

    def __init__(self, worker: Worker, envelope: JSON, kept: _Kept) -> None:
        self.worker, self.id, self.rollout = worker, envelope["id"], kept.rollout
        self.mark, self.function = worker.handlers[envelope["handler"]]
        self.lock = threading.Lock()
        self.over = False
        self.children: list[Any] = []
        self.stop: Callable[[], object] | None = None
        self.event: Any = kept.rollout
        if request := envelope.get("request"):
            self.event = Request(request, kept.rollout, functools.partial(kept.history, self.id, request))
        elif self.mark.event == "reward":
            self.event = envelope["reward"]
        elif self.mark.event in _VIEWS:
            view, key = _VIEWS[self.mark.event]
            self.event = view(envelope[key], kept.rollout)

    def run(self) -> bool:
        """Call the handler on this thread, which is of no further use if it may have been interrupted."""
        if not self._stopped_by(functools.partial(self.worker.interrupt, threading.get_ident())):
            return True
        _pool.children.set(self.children)  # an async handler inherits it
        try:
            returned = self._call()
            if returned is not None and inspect.isawaitable(returned):
                if not self._stopped_by(None):
                    return False
                cancel = _pool.loop.start(self._await(returned))
                if not self._stopped_by(cancel):
                    cancel()
                return True
            answer = self._answer(returned)
        except BaseException as error:  # sys.exit() in a handler is one more failure
            answer = self._failure(error)
        if self.finish(answer):
            return True
        _pool.kill(self.children)  # it may have started one while it was being stopped
        return False

    async def _await(self, awaitable: Awaitable[Any]) -> None:
        try:
            answer = self._answer(await awaitable)
        except BaseException as error:
            answer = self._failure(error)
        self.finish(answer)

    def _stopped_by(self, stop: Callable[[], object] | None) -> bool:
        """Say how to stop the handler from now on. False if the job is over."""
        with self.lock:
            self.stop = stop
            return not self.over

    def _call(self) -> Any:
        if self.mark.event != "reward":
            return self.function(self.event)
        rollout = self.rollout
        offered = {**self.event, "workspace": rollout.workspace, "task": rollout.task, "rollout": rollout}
        wanted = inspect.signature(self.function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in wanted.values())
        return self.function(**{name: value for name, value in offered.items() if takes_all or name in wanted})

    def _answer(self, returned: Any) -> JSON:
        if self.mark.event == "reward":
            return _wire.score(returned)
        actions = returned is not None and [
            _wire.encode(a, self.event) for a in _wire.listed(self.mark.event, returned)
        ]
        if self.mark.event == "on_request":
            # The conversation is fetched on first use, which is possible only until the answer. A
            # handler that has kept the event may use it later.
            kept, self.event = weakref.ref(self.event), None
            if request := kept():
                request._history()
        return {"actions": actions} if actions else {}

    def _failure(self, error: BaseException) -> JSON:
        if not self.over:
            show(error)
        return {"error": describe(error, self.function)[:4096]}

    def finish(self, answer: JSON, stop: bool = False) -> bool:
        """Send the job's one answer. False if it has been sent before."""
        with self.lock:
            if self.over:
                return False
            self.over = True
            if stop and self.stop:
                self.stop()
            self.stop = None
        if stop:
            _pool.kill(self.children)
        del self.worker.jobs[self.id]
        rollout = self.rollout
        if not (answer or rollout._state or rollout._metrics):
            self.worker.send(b'{"id":%d}\n' % self.id)  # nearly every answer, and interpose reads it fastest
            return True
        about: JSON = {"id": self.id, "stateful": True} if rollout._state else {"id": self.id}
        if rollout._metrics:
            answer["metrics"], rollout._metrics = rollout._metrics, {}
        try:
            line = _wire.dumps({**about, **answer})
            if len(line) > MAX_ANSWER:
                raise ValueError(f"the answer is {len(line)} bytes, and the limit is 1 MiB")
        except Exception as error:
            line = _wire.dumps({**about, "error": describe(error, self.function)})
        self.worker.send(line)
        return True


class Worker:
    """One connection. Only the thread in `run` reads it, and that thread runs no handler."""

    def __init__(self, found: Handlers, out: IO[bytes], interrupt: Callable[[int], object] = lambda _: None) -> None:
        self.handlers, self.interrupt = found, interrupt
        self.jobs: dict[int, _Job] = {}
        self._out, self._writing = out, threading.Lock()
        self._kept: dict[int, _Kept] = {}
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
        listed = [asdict(mark) for mark, _ in self.handlers.values()]
        self.send(_wire.dumps({"format": FORMAT, "incremental": True, "handlers": listed}))
        threads, parse = _pool.Threads(), json.JSONDecoder().raw_decode
        try:
            for line in lines:
                self._receive(parse(line.decode("utf-8", "replace"))[0], threads)
        finally:
            threads.close()
            while self._asked:
                _pool.settle(self._asked.popitem()[1][0], None, RuntimeError("interpose has gone"))

    def _receive(self, message: JSON, threads: _pool.Threads) -> None:
        if "event" in message:
            slot = message["slot"]
            if slot not in self._kept:
                self._kept[slot] = _Kept(message["rollout"], self)
            kept = self._kept[slot]
            kept.event_id = message["id"]
            self.jobs[kept.event_id] = job = _Job(self, message, kept)
            threads.run(job.run)
        elif "release" in message:
            if released := self._kept.pop(message["release"], None):
                released.rollout._state.clear()
                released.conversations.clear()
        elif "cancel" in message:
            if cancelled := self.jobs.get(message["cancel"]):
                cancelled.finish({"error": "cancelled"}, stop=True)
        elif "question" in message:
            future, read = self._asked.pop(message["question"])
            if "error" in message:
                _pool.settle(future, None, RuntimeError(message["error"]))
            else:
                _pool.settle(future, read(message), None)

    def ask(self, question: JSON, read: Callable[[JSON], Any]) -> Future[Any]:
        """Put a question to interpose. Replies are given to `read` in the order in which they come."""
        number = next(self._questions)
        line = _wire.dumps({**question, "question": number})
        if len(line) > MAX_ANSWER:
            raise ValueError(f"the question is {len(line)} bytes, and the limit is 1 MiB")
        future: Future[Any] = Future()
        self._asked[number] = future, read
        self.send(line)
        return future


def show(error: BaseException) -> None:
    """Print a traceback from the first frame that is not ours."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(("<", os.path.dirname(_OURS))):
        frames = frames.tb_next
    sys.stderr.write("".join(traceback.format_exception(type(error), error, frames)))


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


def main(path: str, source: str, lines: IO[bytes], out: IO[bytes]) -> None:
    try:
        found = load(path, source)
    except BaseException as error:
        show(error)
        out.write(_wire.dumps({"format": FORMAT, "error": describe(error)}))
        out.flush()
        return
    _pool.track_children()
    Worker(found, out, _pool.interrupt).run(lines)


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
                Worker(self._handlers, out).run(lines)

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
