"""The Ray actor that keeps one node's server, for a Cluster."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Generator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ._client import Run, Server, _path
from ._http import ServerError
from .records import Credit, Episode, ModelState, Question, Summary


class _Model(NamedTuple):
    """The driver's wish. It goes with every call, so that a node that is new or was restarted never runs without it."""

    serial: int
    changes: Mapping[str | None, Mapping[str, Any]]
    """The version and the pause that were asked for, by the model's name or None."""


@contextmanager
def _unless_unknown() -> Generator[None, None, None]:
    """Leave the block quietly if the server has no such rollout or run."""
    try:
        yield
    except ServerError as error:
        if error.status != 404:
            raise


class _Node:
    """The actor that keeps one node's server."""

    def __init__(self, db: str, settings: dict[str, Any]) -> None:
        self._db = os.path.abspath(os.path.expanduser(db))
        self._lock = threading.Lock()
        self._serial = 0
        self._runs: dict[Run, str] = {}
        self._cancelled: set[str] = set()
        self._closing = False
        self._settings = settings
        self._server: Server | None = None

    def _serve(self, model: _Model) -> Server:
        """Return the server, set to the newest model state. Ray would take an error in __init__ for a lost node."""
        with self._lock:
            if self._server is None:
                os.makedirs(os.path.dirname(self._db), exist_ok=True)
                self._server = Server.start(db=self._db, **self._settings)
            if model.serial > self._serial:
                for name, change in model.changes.items():
                    self._server._set_model(name, **change)
                self._serial = model.serial
            return self._server

    def _restart_if_dead(self) -> None:
        if self._server and self._server._embedded and not self._closing:
            with suppress(subprocess.TimeoutExpired):
                self._server._embedded.process.wait(timeout=10)
                os._exit(1)  # Ray restarts the actor, and the driver sends its rollouts again.

    def store(self, model: _Model) -> str:
        self._serve(model)
        return self._db

    def set_model(self, model: _Model, name: str | None, wait: bool) -> ModelState:
        try:
            server = self._serve(model)
            return server._drained(name) if wait else server.model(name)
        except ServerError:
            self._restart_if_dead()
            raise

    def has(self, model: _Model, rollout_id: str) -> bool:
        with _unless_unknown():
            self._serve(model).trace(rollout_id)
            return True
        return False

    def credit(self, model: _Model, rollout_id: str, run: str | None) -> Credit:
        return self._serve(model).credit(rollout_id, run=run)

    def summaries(self, model: _Model, filters: dict[str, Any]) -> list[Summary]:
        return list(self._serve(model).summaries(**filters))

    def end(self, model: _Model, rollout_id: str) -> Summary | None:
        with _unless_unknown():
            return self._serve(model).end(rollout_id)
        return None

    def traces(self, model: _Model, rollout_ids: list[str]) -> dict[str, Any]:
        """Return the traces that this node has of these, without their token ids."""
        found = {}
        for rollout_id in rollout_ids:
            with _unless_unknown():
                found[rollout_id] = self._serve(model)._http.call("GET", _path(rollout_id))
                for node in found[rollout_id]["nodes"]:
                    node.pop("tokens", None)
        return found

    def group_scores(self, model: _Model, traces: list[Any]) -> Any:
        """Return the scores for each of a group's traces, or None if there are no group rewards."""
        with _unless_unknown():
            return self._serve(model)._post("/api/group-rewards", traces=traces)["scores"]
        return None

    def add_scores(self, model: _Model, scores: dict[str, list[dict[str, Any]]]) -> dict[str, Summary]:
        """Store the scores of those rollouts that this node has."""
        server, summaries = self._serve(model), {}
        for rollout_id, given in scores.items():
            with _unless_unknown():
                for score in given:
                    outcome = {"error": score["error"]} if "error" in score else {"value": score["value"]}
                    counts = "error" in score and score.get("fault") != "metric"
                    fields = {"name": score["name"], "weight": 1 if counts else score["weight"], **outcome}
                    reply = server._post(_path(rollout_id) + "/scores", note=score.get("note"), **fields)
                    summaries[rollout_id] = Summary.from_json(reply)
        return summaries

    def approvals(self, model: _Model) -> list[Question]:
        return self._serve(model).approvals()

    def answer(self, model: _Model, question_id: str, allow: bool, reason: str) -> bool:
        with _unless_unknown():
            self._serve(model).answer(question_id, allow=allow, reason=reason)
            return True
        return False

    def dry_run(self, model: _Model, request: dict[str, Any]) -> Any:
        return self._serve(model)._post("/api/runs", **request, dry_run=True)

    def finished(self, model: _Model, request: dict[str, Any]) -> list[Episode] | None:
        """Return what this node has finished of the run that the request resumes, or None if it had no part in it."""
        with _unless_unknown():
            return list(self._serve(model)._submit(**request, dry_run=True))
        return None

    def rollout(self, model: _Model, batch: str, request: dict[str, Any]) -> Episode | None:
        """Run the one rollout of a request. None means that it has to be run again."""
        try:
            server = self._serve(model)
            run = server._submit(**request)
            with self._lock:
                self._runs[run] = batch
                if batch in self._cancelled:
                    run.cancel()
            try:
                episodes = list(run)
            finally:
                with self._lock:
                    del self._runs[run]
            if episodes and episodes[0].reward is None:
                server._http.call("GET", "/healthz")  # A server that is stopping has cut the scoring short.
        except ServerError as error:
            if error.status in (None, 503):
                self._restart_if_dead()
            raise
        if episodes and episodes[0].status != "interrupted":
            return episodes[0]
        if batch not in self._cancelled:
            self._restart_if_dead()  # It was told to stop, as when its machine shuts down.
        return None

    def cancel(self, batch: str) -> None:
        with self._lock:
            self._cancelled.add(batch)
            for run in [run for run, its in self._runs.items() if its == batch]:
                with suppress(ServerError):  # A dead server has nothing left to cancel.
                    run.cancel()

    def close(self) -> None:
        self._closing = True
        if self._server:
            self._server.close()
