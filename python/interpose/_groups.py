"""Group rewards for a run that spans several servers, none of which has a whole group."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

from .records import Episode

# The error of a score that the group has yet to give. It is that of internal/ending.
WAITING = "waiting for the rest of its group"


def waits(episode: Episode) -> bool:
    return WAITING in episode.score_errors.values()


class Groups:
    """Holds rollouts back until their group has finished and been scored, as internal/run/groups.go does."""

    def __init__(self, sizes: Mapping[str, int], score: Callable[[list[Episode]], list[Episode]]) -> None:
        self._left, self._score = dict(sizes), score
        self._held: dict[str, list[Episode]] = {}
        self._scoring: set[Future[list[Episode]]] = set()
        self._threads = ThreadPoolExecutor(8, thread_name_prefix="interpose-group")

    def add(self, episode: Episode, *, hold: bool = False) -> list[Episode]:
        """Take in a rollout, and return those that are ready. With `hold`, it is kept for its group in any case."""
        ready = []
        if hold or waits(episode):
            self._held.setdefault(episode.group, []).append(episode)
        else:
            ready.append(episode)
        self._left[episode.group] -= 1
        if not self._left[episode.group]:
            group = self._held.pop(episode.group, [])
            if any(map(waits, group)):
                self._scoring.add(self._threads.submit(self._score, group))
            else:
                ready += group
        for scored in [future for future in self._scoring if future.done()]:
            self._scoring.remove(scored)
            ready += scored.result()
        return ready

    def rest(self) -> Generator[Episode, None, None]:
        """Yield the groups that are still being scored."""
        for scored in as_completed(self._scoring):
            yield from scored.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
