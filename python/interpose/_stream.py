"""`GroupStream`: rollouts for a trainer that does not wait for them."""

from __future__ import annotations

import queue
import threading
from collections import Counter
from contextlib import suppress
from typing import Any

from . import _rows
from ._client import Run, Server
from ._http import ServerError
from ._tasks import Tasks, apart
from .records import Episode


class GroupStream:
    """Keeps `in_flight` groups of `n` rollouts running or waiting, and yields each as a list when it has finished.

    `tasks` and the options are those of `Server.run`, and `tasks` may be endless. A group is dropped if none of its
    rollouts has both a reward and rows, or if it has a token from more than `max_staleness` versions before the one
    that you last set on the server. Versions must be whole numbers for that.
    """

    def __init__(
        self,
        server: Server,
        tasks: Tasks,
        *,
        n: int,
        in_flight: int,
        max_staleness: int | None = None,
        **options: Any,
    ) -> None:
        if in_flight < 1 or (max_staleness or 0) < 0:
            raise ValueError("in_flight must be at least 1, and max_staleness at least 0")
        if max_staleness is not None and not server.model(options.get("model")).version.isdecimal():
            raise ValueError("max_staleness needs versions that are whole numbers: call server.set_version(0) first")
        self.dropped: Counter[str] = Counter()
        """How many groups were dropped as "stale", and as "untrainable"."""
        self._server = server
        self._tasks, self._options = apart(tasks, {**options, "n": n})
        self._in_flight, self._max_staleness = in_flight, max_staleness
        self._runs: set[Run] = set()
        self._finished: queue.SimpleQueue[tuple[Run, list[Episode] | Exception]] = queue.SimpleQueue()

    def __iter__(self) -> GroupStream:
        return self

    def __next__(self) -> list[Episode]:
        self._top_up()
        while self._runs:
            run, group = self._finished.get()
            self._runs.remove(run)
            if isinstance(group, Exception):
                raise group
            self._top_up()
            if why := self._reason_to_drop(group):
                self.dropped[why] += 1
                _rows.warn_once(f"a group was dropped as {why}; GroupStream.dropped counts them")
            else:
                return group
        raise StopIteration

    def _top_up(self) -> None:
        while len(self._runs) < self._in_flight and (task := next(self._tasks, None)) is not None:
            run = self._server.run([task], **self._options)
            self._runs.add(run)
            threading.Thread(target=self._follow, args=[run], name="interpose-group", daemon=True).start()

    def _follow(self, run: Run) -> None:
        try:
            self._finished.put((run, list(run)))
        except Exception as error:
            self._finished.put((run, error))

    def _reason_to_drop(self, group: list[Episode]) -> str | None:
        rows = [row for episode in group for row in episode.rows if row.reward is not None]
        if not rows:
            return "untrainable"
        if self._max_staleness is None:
            return None
        oldest = min(int(version) for row in rows for version in _rows.versions(row))
        now = int(self._server.model(self._options.get("model")).version)
        return "stale" if now - oldest > self._max_staleness else None

    def close(self) -> None:
        """Cancel the groups that are running, and start no more."""
        self._tasks = iter(())
        while self._runs:
            with suppress(ServerError):
                self._runs.pop().cancel()

    def __enter__(self) -> GroupStream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
