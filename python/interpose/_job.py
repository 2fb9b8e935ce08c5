"""One run of one handler, from its event to its answer."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from . import _environment, _process, _wire
from ._errors import describe, show
from ._events import JSON, Call, End, Failure, Request, Response, Result
from ._handlers import call_with

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ._loop import Loop
    from ._worker import Kept, Worker

_VIEWS = {
    "on_response": (Response, "response"),
    "on_tool_call": (Call, "call"),
    "on_tool_result": (Result, "result"),
    "on_error": (Failure, "error"),
    "on_end": (End, "end"),
    "tool": (Call, "call"),
    "user": (Response, "response"),
}


class Job:
    """It is answered once: when the handler returns, or earlier if it is stopped."""

    over = False
    _stop: Callable[[], object] | None = None
    # Where it runs: on a thread, or on an event loop and in the threads that it has asked that for.
    thread: int | None = None
    loop: Loop | None = None
    _awaitable: Awaitable[Any] | None = None  # until the loop starts it
    awaiting = False
    helpers: Sequence[Future[Any]] = ()
    # When it began, when it was stopped, and by when it then has to be gone.
    began = stopped = give_up = math.inf
    # Seconds: its thread's CPU time at the start, its steps on the loop, and what interpose has been told.
    cpu_before = stepped = reported = 0.0
    # The time, and how long others had held the loop, when its time was last counted.
    counted = others_counted = 0.0

    def __init__(self, worker: Worker, envelope: JSON, kept: Kept) -> None:
        self.worker, self.id, self.kept = worker, envelope["id"], kept
        self.mark, self.function = worker.handlers[envelope["handler"]]
        self.lock = threading.Lock()
        self.event: Any = kept.rollout
        if request := envelope.get("request"):
            self.event = Request(request, kept.rollout, functools.partial(kept.history, self.id, request))
        elif self.mark.event == "reward":
            self.event = envelope["reward"]
        elif self.mark.event == "group_reward":
            self.event = envelope["group"]
        elif self.mark.event in _VIEWS:
            view, key = _VIEWS[self.mark.event]
            self.event = view(envelope[key], kept.rollout)

    def run(self) -> bool:
        """Call the handler on this thread, which is of no further use if it may have been interrupted."""
        self.thread = threading.get_ident()
        try:
            if not self._stopped_by(self._interrupt):
                return True
            if self.kept.state.lost:
                return self.finish({"error": self.kept.state.lost, "bystander": True})
            try:
                returned = self._call()
                if returned is not None and inspect.isawaitable(returned):
                    return self._hand_to_loop(returned)
                answer = self._answer(returned)
            except BaseException as error:  # sys.exit() in a handler is one more failure
                answer = self._failure(error)
            return self.finish(answer)
        finally:
            self.thread = None

    def _interrupt(self) -> None:
        if self.thread and self.worker.own_process:
            _process.interrupt(self.thread)

    def _hand_to_loop(self, awaitable: Awaitable[Any]) -> bool:
        if not self._stopped_by(None):
            return False
        self._awaitable = awaitable
        self.find_loop()
        return True

    def find_loop(self) -> None:
        """Queue an async handler that has not started on a loop that is not blocked."""
        from . import _loop  # asyncio takes long to import, and most files have no use for it

        with self.lock:
            if self._awaitable is not None:
                loop = _loop.free()
                self.others_counted, self.loop = loop.held_by_others(self), loop
                loop.start(self)

    async def run_on(self, loop: Loop) -> None:
        """Run an async handler, unless it has moved to another loop."""
        with self.lock:
            if self._awaitable is None or self.loop is not loop:
                return
            awaitable, self._awaitable = self._awaitable, None
            self.awaiting = True
        try:
            if self._stopped_by(loop.canceller()):
                self.finish(self._answer(await awaitable))
            elif inspect.iscoroutine(awaitable):
                awaitable.close()
        except BaseException as error:
            blame = {"bystander": True} if loop.is_mix_up(error) else {}
            self.finish({**self._failure(error), **blame})
        finally:
            self.awaiting = False

    def _stopped_by(self, stop: Callable[[], object] | None) -> bool:
        """Say how to stop the handler from now on. False if the job is over."""
        with self.lock:
            self._stop = stop
            return not self.over

    def alive(self) -> bool:
        """Whether any of the handler's code is still running or waiting."""
        return self.thread is not None or self.awaiting or not all(helper.done() for helper in self.helpers)

    def own_time(self) -> float:
        """The seconds that are the handler's own for certain, whatever else has run."""
        if self.loop:
            return self.loop.held_by(self)
        thread = self.thread
        if thread and hasattr(time, "pthread_getcpuclockid"):
            with contextlib.suppress(OSError):
                return time.clock_gettime(time.pthread_getcpuclockid(thread)) - self.cpu_before
        return 0

    def _call(self) -> Any:
        if self.mark.event == "tool":
            return _environment.call_tool(self.mark, self.function, self.event)
        if self.mark.event == "user":
            return _environment.call_user(self.function, self.event)
        if self.mark.event not in ("reward", "group_reward"):
            return self.function(self.event)
        rollout = self.kept.rollout
        offered = {**self.event, "workspace": rollout.workspace, "task": rollout.task, "rollout": rollout}
        return call_with(self.function, offered)

    def _answer(self, returned: Any) -> JSON:
        if self.mark.event == "reward":
            return _wire.score(returned)
        if self.mark.event == "group_reward":
            return _wire.group_scores(returned)
        if self.mark.event == "tool":
            return {"actions": [_wire.encode(a, self.event) for a in _environment.tool_actions(returned, self.event)]}
        if self.mark.event == "user":
            return {"actions": [_wire.encode(a, self.event) for a in _environment.user_actions(returned)]}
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
        if isinstance(error, _environment.ToolError) and self.mark.event == "tool":
            return self._answer(error)
        if not self.over:
            show(error)
        return {"error": describe(error, self.function)[:4096]}

    def finish(self, answer: JSON, stop: bool = False) -> bool:
        """Send the job's one answer. False if it has been sent before."""
        with self.lock:
            if self.over:
                return False
            self.over = True
            if stop and self._stop:
                self._stop()
            self._stop = None
        self.worker.send(self._line(answer))
        self.worker.pool.remove(self)
        return True

    def _line(self, answer: JSON) -> bytes:
        if "again" in answer:
            return _wire.dumps({"id": self.id, **answer})
        rollout = self.kept.rollout
        about = self.kept.state.save()
        if not (answer or about or rollout._metrics):
            return b'{"id":%d}\n' % self.id  # nearly every answer, and interpose reads it fastest
        if rollout._metrics:
            answer["metrics"], rollout._metrics = rollout._metrics, {}
        try:
            return _wire.line({"id": self.id, **about, **answer})
        except Exception as error:
            return _wire.dumps({"id": self.id, **about, "error": describe(error, self.function)})
