"""Rollouts on a Ray cluster: one interpose process and one store on each node."""

from __future__ import annotations

import logging
import os
import queue
import secrets
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorUnschedulableError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ._client import Turns, turns_json
from ._groups import Groups
from ._http import ServerError
from ._node import _Model, _Node
from ._streaks import Streaks
from ._tasks import CHOOSING, SHAPING, Tasks, path_list, read_tasks, task_options, warn
from .records import Credit, Episode, ModelState, Question, Summary

__all__ = ["Cluster"]

_log = logging.getLogger(__name__)

_LOST = (RayActorError, ActorUnschedulableError)
_MAX_RESTARTS = 10
_NEW_NODES_EVERY = 5


class _Job(NamedTuple):
    """One rollout to run. `task` is its task's place among those submitted, and `request` is for POST /api/runs."""

    task: int
    request: dict[str, Any]


def _rescored(episode: Episode, summary: Summary) -> Episode:
    """The episode with the reward and the scores that it has now."""
    rows = [
        replace(row, reward=summary.agent_rewards.get(row.agent, summary.reward), scores=summary.scores)
        for row in episode.rows
    ]
    scored = {name: getattr(summary, name) for name in ("reward", "agent_rewards", "scores", "score_errors")}
    return replace(episode, rows=rows, trace=episode.trace and replace(episode.trace, **scored), **scored)


class Cluster:
    """An interpose server on every node of the Ray cluster, including nodes that join later.

    `concurrency` is rollouts at once on each node. Each node keeps its store in `db_dir`, which should be on its own
    disk. With `resource`, only nodes that have that Ray resource are used. The other arguments are those of
    `Server.start`; functions among the interceptors are sent to the nodes, and paths must exist there.
    """

    def __init__(
        self, *, concurrency: int = 32, db_dir: str = "interpose-stores", resource: str | None = None, **settings: Any
    ) -> None:
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        if "db" in settings:
            raise TypeError("each node has a store of its own: pass db_dir, not db")
        if not ray.is_initialized():
            ray.init()
        self._concurrency, self._db_dir, self._resource = concurrency, db_dir, resource
        self._settings = {**settings, "concurrency": concurrency}
        self._lock = threading.Lock()
        self._model = _Model(0, {})
        self._actors: dict[str, Any] = {}
        self._lost: set[str] = set()
        self._closed = False
        self.stores: dict[str, str] = {}
        """The path of each node's store, by Ray's node ID. `interpose merge` joins them."""
        try:
            self._add_nodes()
            self.stores.update(self._on_all("store", self._model))
        except BaseException:
            self.close()
            raise

    def run(self, tasks: Tasks, *, n: int = 1, **options: Any) -> Generator[Episode, None, None]:
        """Run each task n times, as `Server.run` does, and yield the rollouts as they finish.

        A rollout whose node is lost is run again elsewhere, so each task yields exactly n. Rollouts start only while
        the loop is being driven; leaving it cancels those that are running.
        """
        of_tasks = task_options(options)
        rows = read_tasks(tasks, of_tasks)
        choosing = {name: of_tasks[name] for name in CHOOSING if name in of_tasks}
        options = {name: value for name, value in options.items() if name not in CHOOSING}
        if options.get("harness"):
            options["harness"] = os.fspath(options["harness"])
        if isinstance(tasks, os.PathLike):
            # A node may have a copy of the driver's folder elsewhere, in which only the path as given finds the file.
            as_given = () if os.path.isabs(tasks) else map(os.path.relpath, rows.hidden)
            options["hide"] = [*path_list(options.get("hide", ())), *rows.hidden, *as_given]

        whole = {"tasks": rows.objects, "task_ids": rows.ids, **choosing}
        places = self._choose({**options, **whole}) if choosing else range(len(rows.objects))
        parts = {i: {"tasks": [rows.objects[i]], "task_ids": rows.ids and [rows.ids[i]]} for i in places}
        with closing(self._run(parts, n, options, resumed=whole)) as episodes:
            for episode in episodes:
                yield replace(episode, index=rows.indexes[episode.index])

    def _choose(self, request: dict[str, Any]) -> Sequence[int]:
        """Ask a node which of a request's tasks are to run: only a server knows what its harness and sandbox can."""
        asked = {name: request.get(name) for name in ("tasks", "task_ids", "harness", "enforce", *SHAPING, *CHOOSING)}
        while True:
            node = min(self._add_nodes())
            try:
                reply = ray.get(self._call(node, "dry_run", self._model, asked))
            except _LOST:
                self._lose(node)
                continue
            warn(reply.get("warnings"))
            return list(reply["chosen"])

    def fork(self, /, rollout_id: str, *, turn: Turns, n: int = 1, **options: Any) -> Generator[Episode, None, None]:
        """Fork a rollout as `Server.fork` does. The forks run on the node whose store has it."""
        node, turns = self._node_with(rollout_id), turns_json(turn)
        whole = {"fork": {"id": rollout_id, "turn": turns}}
        if isinstance(turns, str) or turns == []:  # The node knows how many turns there are, and what to refuse.
            asked = {**whole, "harness": options.get("harness")}
            turns = ray.get(self._call(node, "dry_run", self._model, asked))["chosen"]
        each = turns if isinstance(turns, list) else [turns]
        parts = {index: {"fork": {"id": rollout_id, "turn": one}} for index, one in enumerate(each)}
        yield from self._run(parts, n, options, resumed=whole, only_on=node)

    def credit(self, rollout_id: str, *, run: str | None = None) -> Credit:
        """Return what `Server.credit` does, from the node whose store has the rollout."""
        credit: Credit = ray.get(self._call(self._node_with(rollout_id), "credit", self._model, rollout_id, run))
        return credit

    def replay(self, /, rollout_id: str, *, n: int = 1, **options: Any) -> Generator[Episode, None, None]:
        """Replay a rollout as `Server.replay` does, on the node whose store has it."""
        what = {"replay": rollout_id}
        yield from self._run({0: what}, n, options, resumed=what, only_on=self._node_with(rollout_id))

    def _node_with(self, rollout_id: str) -> str:
        self._add_nodes()
        for node, has in self._on_all("has", self._model, rollout_id).items():
            if has:
                return node
        raise ServerError(f"no node has rollout {rollout_id!r} in its store", 404)

    def _run(
        self,
        tasks: dict[int, dict[str, Any]],
        n: int,
        options: dict[str, Any],
        resumed: dict[str, Any],
        only_on: str | None = None,
    ) -> Generator[Episode, None, None]:
        """Split a run into its rollouts. Each of tasks is the part of a request that names one; resumed names all."""
        if n < 1:
            raise ValueError("n must be at least 1")
        batch = uuid.uuid4().hex
        shared = {"traces": False, **options}
        stop_after, resume = shared.pop("stop_after", None), shared.pop("resume", None)
        finished = self._finished({**shared, **resumed, "resume": resume, "n": n}) if resume else {}
        shared["name"] = resume or shared.get("name") or batch

        jobs: list[_Job] = []
        sizes: Counter[str] = Counter()
        for index, task in tasks.items():
            done = finished.get(index, [])
            group = done[0].group if done else shared.get("group") or f"{batch}/{index}"
            sizes[group] += n
            for number in range(n - len(done)):
                request = {**shared, **task, "group": group}
                if n * len(tasks) > 1:
                    # This gives each its own seed. A resumed run goes past the numbers that the finished ones may have.
                    request["position"] = [index, n * len(done) + number]
                jobs.append(_Job(index, request))

        streaks = Streaks([job.task for job in jobs], stop_after)
        numbers: dict[str, int] = {}  # of the jobs whose rollouts have not been yielded
        left = len(jobs)
        with closing(Groups(sizes, self._score_group)) as groups:
            # A group that gains a rollout is scored anew, so its earlier ones wait too.
            hold = bool(finished) and self._on_one("group_scores", self._model, []) is not None
            for index in tasks:
                for episode in finished.get(index, []):
                    yield from groups.add(episode, hold=hold)
            with closing(self._dispatch(batch, jobs, only_on)) as results:
                for number, result in results:
                    numbers[result.id] = number
                    left -= 1
                    for episode in groups.add(replace(result, index=jobs[number].task)):
                        yield episode
                        if left and episode.id in numbers:
                            streaks.add(numbers.pop(episode.id), episode)
            yield from groups.rest()

    def _score_group(self, group: list[Episode]) -> list[Episode]:
        """Have one node judge a group, and each store its own rollouts' scores. One whose node is lost gets none."""
        ids = [episode.id for episode in group if episode.status not in ("failed", "interrupted")]
        traces = self._gather("traces", ids)
        scores = self._on_one("group_scores", self._model, list(traces.values()))
        stored = self._gather("add_scores", dict(zip(traces, scores)))
        return [_rescored(episode, stored[episode.id]) if episode.id in stored else episode for episode in group]

    def _gather(self, method: str, argument: Any) -> dict[str, Any]:
        """Join what the nodes answer, each for its own rollouts, by their IDs."""
        parts = self._on_all(method, self._model, argument).values()
        return {rollout_id: item for part in parts for rollout_id, item in part.items()}

    def _on_one(self, method: str, *args: Any) -> Any:
        """Make a call that may take long on any node, where it does not keep `pause` or `resume` waiting."""
        while True:
            node = secrets.choice(sorted(self._add_nodes()))
            try:
                return ray.get(self._call(node, method, *args, lane="judging"))
            except _LOST:
                self._lose(node)

    def _finished(self, request: dict[str, Any]) -> dict[int, list[Episode]]:
        """Return, by task, the rollouts that count toward a resumed run: at most n, all of one group."""
        self._add_nodes()
        parts = [part for part in self._on_all("finished", self._model, request).values() if part is not None]
        if not parts:
            raise ServerError(f"no node has run {request['resume']!r} in its store", 404)
        by_task: dict[int, list[Episode]] = {}
        # Stores that were merged have rollouts in common.
        for episode in {episode.id: episode for part in parts for episode in part}.values():
            done = by_task.setdefault(episode.index, [])
            if len(done) < request["n"] and all(other.group == episode.group for other in done):
                done.append(episode)
        return by_task

    def _dispatch(
        self, batch: str, jobs: list[_Job], only_on: str | None
    ) -> Generator[tuple[int, Episode], None, None]:
        """Run the jobs on whichever nodes have room, and yield each one's number and result."""
        waiting = deque(range(len(jobs)))
        left = len(waiting)
        # Finished calls, as (node, the job's number or None for a node that is starting, future).
        events: queue.SimpleQueue[tuple[str, int | None, Any]] = queue.SimpleQueue()
        running: dict[str, int] = {}
        ready: set[str] = set()

        def watch(node: str, job: int | None, ref: Any) -> None:
            # The callback holds ref, which keeps Ray from dropping the result.
            ref.future().add_done_callback(lambda future, ref=ref: events.put((node, job, future)))

        def await_start(node: str) -> None:
            watch(node, None, self._call(node, "store", self._model))

        def fill(node: str) -> None:
            while waiting and node in ready and running[node] < self._concurrency:
                job = waiting.popleft()
                running[node] += 1
                watch(node, job, self._actors[node].rollout.remote(self._model, batch, jobs[job].request))

        look_at = 0.0
        try:
            while left:
                if time.monotonic() >= look_at:
                    look_at = time.monotonic() + _NEW_NODES_EVERY
                    for node in self._usable(only_on) - running.keys():
                        running[node] = 0
                        await_start(node)
                try:
                    node, job, future = events.get(timeout=_NEW_NODES_EVERY)
                except queue.Empty:
                    continue
                try:
                    result = future.result()
                except _LOST:
                    result = None
                except RayTaskError as error:
                    if not isinstance(error.cause, ServerError) or job is None:
                        raise
                    # The node was given this task alone.
                    message = str(error.cause).replace("tasks[0]", f"tasks[{jobs[job].task}]", 1)
                    raise ServerError(message, error.cause.status) from error

                if job is None:
                    if result is None:
                        self._lose(node)
                    else:
                        self.stores[node] = result
                        ready.add(node)
                        fill(node)
                    continue
                running[node] -= 1
                if result is None:
                    waiting.appendleft(job)
                    if node in ready:
                        ready.remove(node)
                        await_start(node)
                    for other in ready:
                        fill(other)
                    continue
                left -= 1
                fill(node)
                yield job, result
        finally:
            if left:
                self._on_all("cancel", batch)

    def summaries(self, /, **filters: str | float | Sequence[str]) -> list[Summary]:
        """Return what `Server.summaries` yields on each node, such as `summaries(run="step-7", status="open")`."""
        return [summary for found in self._on_all("summaries", self._model, filters).values() for summary in found]

    def end(self, rollout_id: str) -> Summary:
        """End one straggler as `Server.end` does, on the node that has it."""
        found: Summary | None = next(filter(None, self._on_all("end", self._model, rollout_id).values()), None)
        if found is None:
            raise ServerError(f"no node has rollout {rollout_id!r} in its store", 404)
        return found

    def pause(self, *, wait: bool = True, model: str | None = None) -> ModelState:
        """Hold new model calls on every node and, unless `wait` is false, return when none is in flight."""
        return self._set_model(model, None, True, wait)

    def resume(self, version: str | int | None = None, *, model: str | None = None) -> ModelState:
        """Let model calls go on, stamped with a new version if one is given."""
        return self._set_model(model, version, False, False)

    def set_version(self, version: str | int, *, model: str | None = None) -> ModelState:
        """Stamp model calls on every node with this version from now on."""
        return self._set_model(model, version, None, False)

    def approvals(self) -> list[Question]:
        """Return the calls that wait for a person, node by node. The cluster needs `approvals="api"`."""
        return [question for waiting in self._on_all("approvals", self._model).values() for question in waiting]

    def answer(self, question_id: str, *, allow: bool, reason: str = "") -> None:
        """Allow or deny a call that waits. After a denial the model sees `reason`."""
        if not any(self._on_all("answer", self._model, question_id, allow, reason).values()):
            raise ServerError(f"no question {question_id!r} waits: it was answered, or it expired", 404)

    def close(self) -> None:
        """Stop the servers. What is still open is sealed as interrupted."""
        with self._lock:
            self._closed = True
        self._on_all("close")
        self._lost.update(self._actors)
        for actor in self._actors.values():
            ray.kill(actor)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set_model(self, name: str | None, version: str | int | None, paused: bool | None, wait: bool) -> ModelState:
        if name == self._settings.get("model"):
            name = None  # One model must have one entry.
        if name is not None and name not in self._model.changes:
            # A name that no node knows must not get into the wish, where it would fail every later call.
            self._on_all("set_model", self._model, name, False)
        with self._lock:
            change = dict(self._model.changes.get(name, {}))
            if version is not None:
                change["version"] = str(version)
            if paused is not None:
                change["paused"] = paused
            self._model = model = _Model(self._model.serial + 1, {**self._model.changes, name: change})
        states = self._on_all("set_model", model, name, wait).values()
        in_flight, waiting = sum(s.in_flight for s in states), sum(s.waiting for s in states)
        return ModelState(change.get("version", ""), change.get("paused", False), in_flight, waiting)

    def _usable(self, only_on: str | None) -> set[str]:
        nodes = self._add_nodes()
        if only_on is None:
            return nodes
        if only_on not in nodes:
            raise ServerError(f"node {only_on} was lost, and with it the store of the rollout to start from")
        return {only_on}

    def _add_nodes(self) -> set[str]:
        """Give each new node its actor, and return the nodes that are in use."""
        with self._lock:
            if self._closed:
                raise ServerError("the cluster is closed")
            for info in ray.nodes():
                node = info["NodeID"]
                wanted = info["Alive"] and (not self._resource or self._resource in info["Resources"])
                if wanted and node not in self._actors:
                    actor_class: Any = ray.remote(
                        num_cpus=0,
                        max_restarts=_MAX_RESTARTS,
                        max_concurrency=self._concurrency,
                        concurrency_groups={"control": 8, "judging": 8},  # so that resume queues behind neither
                        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                    )(_Node)
                    self._actors[node] = actor_class.remote(f"{self._db_dir}/{node}.db", self._settings)
            if nodes := self._actors.keys() - self._lost:
                return nodes
        having = f" with the resource {self._resource!r}" if self._resource else ""
        raise ServerError(f"the Ray cluster has no working node{having}")

    def _call(self, node: str, method: str, *args: Any, lane: str = "control") -> Any:
        """Make a call that may be repeated, and so outlasts a restart of the actor."""
        options = {"concurrency_group": lane, "max_task_retries": -1}
        return getattr(self._actors[node], method).options(**options).remote(*args)

    def _on_all(self, method: str, *args: Any) -> Mapping[str, Any]:
        with self._lock:
            refs = {node: self._call(node, method, *args) for node in self._actors.keys() - self._lost}
        results = {}
        for node, ref in refs.items():
            try:
                results[node] = ray.get(ref)
            except _LOST:
                self._lose(node)
        return results

    def _lose(self, node: str) -> None:
        if node not in self._lost:
            self._lost.add(node)
            _log.warning("lost node %s; its unfinished rollouts are run elsewhere", node)
