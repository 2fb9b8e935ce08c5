"""The event loop that async handlers share, so that they can share clients and locks.

While a handler blocks it, those that have not started go to a spare one.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

from . import _process

if TYPE_CHECKING:
    from ._job import Job

# A step this long, in seconds, counts as blocking the loop.
LONG_STEP = 1.0
# How long a task that its handler has left behind may block the loop, in seconds.
LEFT_BEHIND_LIMIT = 60.0

# The job that the running code belongs to. The tasks that a handler starts inherit it.
_owner: ContextVar[Job | None] = ContextVar("owner", default=None)


class _Helpers(ThreadPoolExecutor):
    """The threads of `asyncio.to_thread`. The usual few could all be taken by stuck handlers."""

    def __init__(self) -> None:
        super().__init__(max_workers=100_000, thread_name_prefix="interpose-helper")

    def submit(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        future = super().submit(function, *args, **options)
        if job := _owner.get():
            job.helpers = [*(helper for helper in job.helpers if not helper.done()), future]
        return future


class Loop(asyncio.SelectorEventLoop):
    """Times each step of each task, to know which handler holds up the others."""

    def __init__(self) -> None:
        super().__init__()
        self.set_default_executor(_Helpers())
        self.given_up = False
        self._held = 0.0  # by the steps that have ended
        self._step: tuple[Job | None, float] | None = None  # whose is under way, and since when
        self._tasks: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._serve, name="interpose-loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while True:
            with contextlib.suppress(_process.Cancelled, SystemExit):  # from a task that a handler started
                self.run_forever()

    def start(self, job: Job) -> None:
        """Give a job its turn on this loop. Any thread may call this."""

        def begin() -> None:
            _owner.set(job)
            task = self.create_task(job.run_on(self))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        self.call_soon_threadsafe(begin, context=Context())

    def canceller(self) -> Callable[[], object]:
        """Return a function with which any thread can cancel the running task."""
        task = asyncio.current_task()
        assert task
        return functools.partial(self.call_soon_threadsafe, task.cancel)

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        return super().call_soon(self._timed, callback, args, context=context)

    def _timed(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        job, began = self._step = _owner.get(), time.monotonic()
        try:
            callback(*args)
        finally:
            took, self._step = time.monotonic() - began, None
            self._held += took
            if job:
                job.stepped += took

    def held_by(self, job: Job) -> float:
        """For how many seconds the job has held the loop."""
        stepped, step = job.stepped, self._step
        return stepped + time.monotonic() - step[1] if step and step[0] is job else stepped

    def held_by_others(self, job: Job) -> float:
        """For how many seconds anything but the job has held the loop, since the loop began."""
        held, step = self._held - job.stepped, self._step
        return held + time.monotonic() - step[1] if step and step[0] is not job else held

    def blocked(self) -> bool:
        step = self._step
        return self.given_up or (step is not None and time.monotonic() - step[1] > LONG_STEP)

    def is_mix_up(self, error: BaseException) -> bool:
        """Whether an error comes of using, on this loop, what is bound to another of ours."""
        if len(_loops) == 1 or not isinstance(error, RuntimeError):
            return False
        return "different loop" in str(error) or "different event loop" in str(error)

    def check(self, may_interrupt: bool) -> None:
        """Deal with a step that goes on and on. If nothing else helps, the loop is given up."""
        step, now = self._step, time.monotonic()
        if len(_loops) > 1:
            self.call_soon_threadsafe(int)  # a lock that is released on another loop does not wake this one
        if not step or self.given_up:
            return
        job, since = step
        if job and not job.over:
            return  # its timeout is running
        if job and job.stopped < now:
            self.given_up = now > max(job.give_up, since + LONG_STEP)
            if may_interrupt and since < job.stopped and self._step is step:
                _process.interrupt(self._thread.ident or 0)
        else:
            self.given_up = now > since + LEFT_BEHIND_LIMIT


_lock = threading.Lock()
_loops: list[Loop] = []


def free() -> Loop:
    """The first loop that is not blocked. They belong to the process, as does what a module has bound to one."""
    with _lock:
        for loop in _loops:
            if not loop.blocked():
                return loop
        if _loops:
            print("an async handler blocks the event loop: await, or use a plain def", file=sys.stderr)
        _loops.append(Loop())
        return _loops[-1]
