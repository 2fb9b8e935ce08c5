"""The client for asyncio. Each method is the blocking client's, with the same signature, run on a thread."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ._client import Endpoint, Run, Server, Session
from ._http import ServerError
from .records import Episode

if TYPE_CHECKING:
    from typing_extensions import Concatenate, ParamSpec

    P = ParamSpec("P")

T = TypeVar("T")
Opened = TypeVar("Opened", "AsyncServer", "AsyncSession")

# Threads are made as they are needed. A small pool could fill up with followed runs, and then resume() would wait
# for rollouts that wait for it.
_threads = ThreadPoolExecutor(max_workers=100_000, thread_name_prefix="interpose")


async def _in_thread(call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """Await a blocking call. It runs to its end even if the caller is cancelled; its result then goes to undo."""
    future = _threads.submit(call)
    try:
        return await asyncio.shield(asyncio.wrap_future(future))
    except asyncio.CancelledError:

        def unwanted(done: Future[T]) -> None:
            if undo and not done.exception():
                _threads.submit(undo, done.result())

        future.add_done_callback(unwanted)
        raise


def _awaitable(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await _in_thread(lambda: method(self._blocking, *args, **kwargs))

    return call


class Opening(Generic[Opened]):
    """Something about to be opened: either await it, or use it in `async with`."""

    def __init__(self, make: Callable[[], Opened]) -> None:
        self._make: Callable[[], Opened] = make

    def __await__(self) -> Generator[Any, None, Opened]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Opened:
        self._opened: Opened = await _in_thread(
            self._make, undo=lambda opened: opened._blocking.__exit__(None, asyncio.CancelledError(), None)
        )
        return self._opened

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await _in_thread(lambda: self._opened._blocking.__exit__(kind, error, traceback))


def _opens_server(function: Callable[P, Server]) -> Callable[P, Opening[AsyncServer]]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Opening[AsyncServer]:
        return Opening(lambda: AsyncServer(function(*args, **kwargs)))

    return call


def _opens_session(
    method: Callable[Concatenate[Any, P], Session],
) -> Callable[Concatenate[Any, P], Opening[AsyncSession]]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Opening[AsyncSession]:
        return Opening(lambda: AsyncSession(method(self._blocking, *args, **kwargs)))

    return call


def _streams(
    method: Callable[Concatenate[Any, P], Run],
) -> Callable[Concatenate[Any, P], AsyncGenerator[Episode, None]]:
    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[Episode, None]:
        run = await _in_thread(lambda: method(self._blocking, *args, **kwargs), undo=Run.cancel)
        episodes = iter(run)
        try:
            while episode := await _in_thread(lambda: next(episodes, None)):
                yield episode
        except BaseException:
            with suppress(ServerError):
                await _in_thread(run.cancel)
            raise

    return call


def _iterates(
    method: Callable[Concatenate[Any, P], Generator[T, None, None]],
) -> Callable[Concatenate[Any, P], AsyncGenerator[T, None]]:
    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T, None]:
        items = method(self._blocking, *args, **kwargs)  # Its connection closes when it is dropped.
        while (item := await _in_thread(lambda: next(items, None))) is not None:
            yield item

    return call


class AsyncServer:
    """`Server` for asyncio. `run` is an async generator; closing or cancelling it cancels the run."""

    def __init__(self, blocking: Server) -> None:
        self._blocking = blocking
        self.url = blocking.url
        self.admin_key = blocking.admin_key
        self.session_key = blocking.session_key

    start = staticmethod(_opens_server(Server.start))
    connect = staticmethod(_opens_server(Server.connect))
    rollout = _opens_session(Server.rollout)
    run = _streams(Server.run)
    fork = _streams(Server.fork)
    replay = _streams(Server.replay)
    close = _awaitable(Server.close)
    session = _awaitable(Server.session)
    seal = _awaitable(Server.seal)
    end = _awaitable(Server.end)
    trace = _awaitable(Server.trace)
    credit = _awaitable(Server.credit)
    rows = _awaitable(Server.rows)
    iter_rows = _iterates(Server.iter_rows)
    summaries = _iterates(Server.summaries)
    score = _awaitable(Server.score)
    score_group = _awaitable(Server.score_group)
    approvals = _awaitable(Server.approvals)
    answer = _awaitable(Server.answer)
    model = _awaitable(Server.model)
    pause = _awaitable(Server.pause)
    resume = _awaitable(Server.resume)
    set_version = _awaitable(Server.set_version)


class AsyncSession(Endpoint):
    """`Session` for asyncio. A task that is cancelled inside the block leaves the rollout sealed as interrupted."""

    def __init__(self, blocking: Session) -> None:
        super().__init__(blocking._opened)
        self._blocking = blocking

    seal = _awaitable(Session.seal)
    score = _awaitable(Session.score)
    trace = _awaitable(Session.trace)
    rows = _awaitable(Session.rows)
    iter_rows = _iterates(Session.iter_rows)
