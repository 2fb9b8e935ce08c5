"""verl and slime ask for a group's rollouts one by one. interpose runs them together, so that it can compare them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class _Group(Generic[T]):
    playing: asyncio.Future[list[T]] = field(init=False)
    joined: int = 0
    waiting: int = 0


class Groups(Generic[T]):
    """The groups that still have rollouts to hand out."""

    def __init__(self) -> None:
        self._open: dict[Hashable, _Group[T]] = {}

    async def member(self, key: Hashable, size: int | None, play: Callable[[int], Awaitable[list[T]]]) -> T:
        """Return one rollout of the group with this key. The first to ask has `play` run them all.

        With no `size`, the group is those that ask in the same turn of the event loop. If all who wait are cancelled,
        so are the rollouts.
        """
        group = self._open.get(key)
        if not group:
            group = self._open[key] = _Group()
            group.playing = asyncio.ensure_future(self._play(key, group, size, play))
        place = group.joined
        group.joined += 1
        if group.joined == size:
            del self._open[key]
        group.waiting += 1
        try:
            return (await asyncio.shield(group.playing))[place]
        finally:
            group.waiting -= 1
            if not group.waiting and group.playing.cancel() and self._open.get(key) is group:
                del self._open[key]

    async def _play(
        self, key: Hashable, group: _Group[T], size: int | None, play: Callable[[int], Awaitable[list[T]]]
    ) -> list[T]:
        if size is None:
            del self._open[key]
        return await play(size or group.joined)

    def forget(self) -> None:
        """Drop the rollouts that nobody has asked for yet."""
        self._open.clear()
