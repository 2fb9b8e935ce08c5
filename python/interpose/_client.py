"""The blocking client of the control API."""

from __future__ import annotations

import os
import ssl
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, Union
from urllib.parse import quote, urlencode

from ._embedded import Embedded, Interceptor
from ._http import ServerError, Transport
from ._tasks import Tasks, path_list, read_tasks, task_options, warn
from .records import Credit, Episode, ModelState, Question, Row, Status, Summary, Trace

Duration = Union[float, str, timedelta]
Turns = Union[int, Iterable[int], Literal["all"]]


class Server:
    """An interpose server, from `Server.start` or `Server.connect`. It is safe for use from many threads."""

    def __init__(self, url: str, admin_key: str, tls: ssl.SSLContext | None, embedded: Embedded | None) -> None:
        self.url = url
        self.admin_key = admin_key
        self.session_key = embedded.session_key if embedded else os.environ.get("INTERPOSE_SESSION_KEY")
        """The API key of the one base URL, `url + "/v1"`, that a server has with `session_header=`."""
        self._http = Transport(url, admin_key, tls)
        self._embedded = embedded

    @staticmethod
    def start(*, interceptors: Iterable[Interceptor] = (), model_key: str | None = None, **settings: Any) -> Server:
        """Start a server that lives until `close`, or until this process ends.

        Each setting is a flag of `interpose serve`: `model_url="http://…"`, `max_turns=20`, `timeout="10m"`.
        An interceptor is a function, which runs in this process, or whatever `--interceptor` takes.
        `environment` is a file, or a list of decorated functions.
        """
        embedded = Embedded(interceptors, model_key, settings)
        return Server(embedded.url, embedded.admin_key, None, embedded)

    @staticmethod
    def connect(url: str, admin_key: str | None = None, *, tls: ssl.SSLContext | None = None) -> Server:
        """Use a server that is already running. The key defaults to $INTERPOSE_ADMIN_KEY."""
        admin_key = admin_key or os.environ.get("INTERPOSE_ADMIN_KEY")
        if not admin_key:
            raise ValueError("no admin key: pass admin_key, or set INTERPOSE_ADMIN_KEY")
        server = Server(url, admin_key, tls, None)
        server.model()  # A wrong URL or key shows here, not at the first rollout.
        return server

    def close(self) -> None:
        """Close the connections. A server that `start` made seals what is open as interrupted, and exits."""
        self._http.close()
        if self._embedded:
            self._embedded.close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def rollout(
        self,
        task: Any = None,
        *,
        harness: str | os.PathLike[str] | None = None,
        fork: tuple[str, int] | None = None,
        replay: str | None = None,
        session: str | None = None,
        group: str | None = None,
        metadata: Any = None,
        enforce: Literal["hook", "withhold"] | None = None,
        max_turns: int | None = None,
        max_tokens_total: int | None = None,
        timeout: Duration | None = None,
        sampling: Mapping[str, Any] | None = None,
        model: str | None = None,
        agent_models: Mapping[str, str] | None = None,
    ) -> Session:
        """Open a rollout for an agent of your own. Use it in a `with` block, which seals it.

        With `fork=(id, k)`, the agent's first k requests get that rollout's recorded replies, then the model's.
        With `replay=id` they all do. `harness` is the profile file that describes the agent. `session` is a value
        of the server's `session_header`, whose requests then go to this rollout.
        """
        opened = self._post(
            "/api/rollouts",
            task=task,
            harness=harness and os.fspath(harness),
            fork=fork and {"id": fork[0], "turn": fork[1]},
            replay=replay,
            session=session,
            group=group,
            metadata=metadata,
            enforce=enforce,
            max_turns=max_turns,
            max_tokens_total=max_tokens_total,
            timeout=timeout,
            sampling=sampling,
            model=model,
            agent_models=agent_models,
        )
        return Session(self, opened)

    def run(
        self,
        tasks: Tasks,
        *,
        harness: str | os.PathLike[str] | None = None,
        n: int | None = None,
        name: str | None = None,
        resume: str | None = None,
        stop_after: int | None = None,
        prompt_field: str | None = None,
        prompt_template: str | None = None,
        id_field: str | None = None,
        system: str | None = None,
        setup: str | None = None,
        check: str | None = None,
        only: str | Iterable[str] | None = None,
        skip: str | Iterable[str] | None = None,
        limit: int | None = None,
        skip_unsupported: bool | None = None,
        hide: Iterable[str | os.PathLike[str]] = (),
        group: str | None = None,
        metadata: Any = None,
        enforce: Literal["hook", "withhold"] | None = None,
        max_turns: int | None = None,
        max_tokens_total: int | None = None,
        timeout: Duration | None = None,
        sampling: Mapping[str, Any] | None = None,
        model: str | None = None,
        agent_models: Mapping[str, str] | None = None,
        traces: bool = False,
    ) -> Run:
        """Have the server run a harness n times on each task. Iterate over the result to get rollouts as they finish.

        A task is a prompt, or a dict like a line of a task file. A `Path` is anything that `interpose run` takes, and
        is hidden from the agents. Each task's rollouts form a group, unless `group` names one for all.

        The arguments from `prompt_field` to `skip_unsupported` are the flags of those names, for a list as for a file.
        An episode's `index` is its task's place among all rows, chosen or not.

        `name` is recorded as each rollout's `run`. With `resume=name`, the rollouts which that run has finished are
        yielded first, and only the rest are run. `n` is 1 by default, or that of the resumed run.
        """
        options = task_options(locals())
        rows = read_tasks(tasks, options)
        return self._submit(
            traces,
            rows.indexes,
            **options,
            tasks=rows.objects,
            task_ids=rows.ids,
            task_file=rows.file,
            hide=hide,
            harness=harness and os.fspath(harness),
            n=n,
            name=name,
            resume=resume,
            stop_after=stop_after,
            group=group,
            metadata=metadata,
            enforce=enforce,
            max_turns=max_turns,
            max_tokens_total=max_tokens_total,
            timeout=timeout,
            sampling=sampling,
            model=model,
            agent_models=agent_models,
        )

    def fork(self, /, rollout_id: str, *, turn: Turns, n: int = 1, traces: bool = False, **options: Any) -> Run:
        """Run n rollouts that replay this many turns of a sealed one, to rebuild its workspace, and then go on live.

        The replayed turns have mask 0 in their rows. The options are those of `run`. The sampling and the limits that
        are not given are the sealed rollout's.

        With a list of turns, or "all", each gets n forks and a group of its own. `credit` then reads their values.
        """
        return self._submit(traces, fork={"id": rollout_id, "turn": turns_json(turn)}, n=n, **options)

    def credit(self, rollout_id: str, *, run: str | None = None) -> Credit:
        """Return a rollout's value after each turn at which it was forked, and the turn that decided its outcome.

        Only forks that were made alike count: those most like the rollout, or like those of the run with this name.
        """
        query = "?" + urlencode({"run": run}) if run else ""
        return Credit.from_json(self._http.call("GET", _path(rollout_id) + "/credit" + query))

    def replay(self, /, rollout_id: str, *, traces: bool = False, **options: Any) -> Run:
        """Run a sealed rollout again on its recorded replies, with no model. The options are those of `run`.

        The episode's metric `replay_differences` counts the tool results that came out otherwise, and its
        `missing_results` those that never came.
        """
        return self._submit(traces, replay=rollout_id, **options)

    def _submit(self, traces: bool, indexes: Sequence[int] | None = None, **fields: Any) -> Run:
        fields["hide"] = [os.path.abspath(path) for path in path_list(fields.get("hide", ()))] or None
        reply = self._post("/api/runs", **fields)
        warn(reply.get("warnings"))
        may_stop = bool(fields.get("stop_after") or fields.get("resume"))
        return Run(self, reply["id"], reply["total"], traces, may_stop, indexes)

    def _post(self, path: str, **fields: Any) -> Any:
        if isinstance(fields.get("timeout"), timedelta):
            fields["timeout"] = fields["timeout"].total_seconds()
        return self._http.call("POST", path, **fields)

    def session(self, value: str) -> Summary:
        """Return the rollout that a value of the server's `session_header` has opened."""
        return Summary.from_json(self._http.call("GET", "/api/sessions/" + quote(value, safe="")))

    def seal(
        self,
        rollout_id: str,
        *,
        reward: float | None = None,
        status: Status | None = None,
        cause: str | None = None,
        reason: str | None = None,
    ) -> Summary:
        """Seal a rollout of an agent of your own by its ID, as `Session.seal` does."""
        fields = {"reward": None if reward is None else float(reward), "status": status, "cause": cause}
        return Summary.from_json(self._http.call("POST", _path(rollout_id) + "/seal", reason=reason, **fields))

    def trace(self, rollout_id: str) -> Trace:
        """Return all that is recorded of a rollout."""
        return Trace.from_json(self._http.call("GET", _path(rollout_id)))

    def rows(self, rollout_id: str, *, all_branches: bool = False, turn_advantages: bool = False) -> list[Row]:
        """Return a rollout's training rows. There are none unless the server captures tokens (`engine=`).

        With `turn_advantages`, they have the changes in value that `credit` reports.
        """
        return list(self.iter_rows(rollout_id, all_branches=all_branches, turn_advantages=turn_advantages))

    def iter_rows(
        self, rollout_id: str, *, all_branches: bool = False, turn_advantages: bool = False
    ) -> Generator[Row, None, None]:
        """Yield the same rows as they arrive, so that only one is in memory."""
        query = "?" + urlencode({"all_branches": bool(all_branches), "turn_advantages": bool(turn_advantages)}).lower()
        with closing(self._http.lines(_path(rollout_id) + "/samples" + query)) as lines:
            yield from map(Row.from_json, lines)

    def summaries(self, /, **filters: str | float | Sequence[str]) -> Generator[Summary, None, None]:
        """Yield the stored rollouts that pass every filter, oldest first: `summaries(run="eval", score="monitor>0.8")`.

        The filters are run, group, task, harness, model_version, interceptor, min_reward, max_reward, status and score.
        The last two may be lists.
        """
        with closing(self._http.lines("/api/rollouts?" + urlencode(filters, doseq=True))) as lines:
            yield from map(Summary.from_json, lines)

    def end(self, rollout_id: str) -> Summary:
        """End one straggler as truncated. Its run scores what it has done so far, yields it, and goes on."""
        return Summary.from_json(self._http.call("POST", _path(rollout_id) + "/end"))

    def score(
        self, rollout_id: str, name: str, value: float, weight: float = 1, *, note: str = "", agent: str = ""
    ) -> Summary:
        """Add a score, before or after the seal. The latest of each name counts. `note` says why.

        With `agent`, it counts toward the reward of that agent's rows, and not toward the rollout's.
        """
        fields = {"name": name, "value": float(value), "weight": float(weight)}
        if note:
            fields["note"] = note
        if agent:
            fields["agent"] = agent
        return Summary.from_json(self._http.call("POST", _path(rollout_id) + "/scores", **fields))

    def score_group(self, rollout_ids: Iterable[str]) -> list[Summary]:
        """Run the `@group_reward` functions on a finished group of your own agents' rollouts. `run` does so itself."""
        reply = self._post("/api/group-rewards", ids=list(rollout_ids))
        return [Summary.from_json(each) for each in reply["rollouts"]]

    def approvals(self) -> list[Question]:
        """Return the calls that wait for a person, oldest first. The server needs `approvals="api"`."""
        return [Question.from_json(each) for each in self._http.call("GET", "/api/approvals")]

    def answer(self, question_id: str, *, allow: bool, reason: str = "") -> None:
        """Allow or deny a call that waits. After a denial the model sees `reason`."""
        self._http.call("POST", "/api/approvals/" + quote(question_id, safe=""), allow=allow, reason=reason)

    def model(self, model: str | None = None) -> ModelState:
        """Return a model's version, whether it is paused, and how many calls are in flight.

        Here and in the next three methods, `model` is one of the server's named models. Without it, it is the default.
        """
        return ModelState.from_json(self._http.call("GET", _model_path(model)))

    def pause(self, *, wait: bool = True, model: str | None = None) -> ModelState:
        """Hold new model calls and, unless `wait` is false, return when none is in flight."""
        state = self._set_model(model, paused=True)
        return self._drained(model) if wait else state

    def resume(self, version: str | int | None = None, *, model: str | None = None) -> ModelState:
        """Let model calls go on, stamped with a new version if one is given."""
        return self._set_model(model, paused=False, version=version)

    def set_version(self, version: str | int, *, model: str | None = None) -> ModelState:
        """Stamp model calls with this version from now on."""
        return self._set_model(model, version=version)

    def _drained(self, model: str | None) -> ModelState:
        while (state := self.model(model)).paused and state.in_flight:
            time.sleep(0.02)
        return state

    def _set_model(self, model: str | None, **fields: Any) -> ModelState:
        return ModelState.from_json(self._http.call("PUT", _model_path(model), **fields))


class Endpoint:
    """Where an open rollout's agent is to send its requests."""

    def __init__(self, opened: dict[str, Any]) -> None:
        self._opened = opened
        self.id: str = opened["id"]
        self.url: str = opened["url"]
        """The base URL for an Anthropic client, and of /tool."""
        self.base_url = self.url + "/v1"
        """The base URL for an OpenAI client."""
        self.api_key: str = opened["api_key"]
        self.env: dict[str, str] = opened["env"]
        """The variables that point either kind of client here."""


class Session(Endpoint):
    """An open rollout. Leaving its `with` block seals it: as failed after an exception, as interrupted on Ctrl-C."""

    def __init__(self, server: Server, opened: dict[str, Any]) -> None:
        super().__init__(opened)
        self._server = server
        self._sealed = False

    def seal(
        self,
        *,
        reward: float | None = None,
        status: Status | None = None,
        cause: str | None = None,
        reason: str | None = None,
    ) -> Summary:
        """End the rollout, unless it has ended, and return its summary. Repeating this changes nothing."""
        summary = self._server.seal(self.id, reward=reward, status=status, cause=cause, reason=reason)
        self._sealed = True
        return summary

    def score(self, name: str, value: float, weight: float = 1, *, note: str = "", agent: str = "") -> Summary:
        """Add a score, as `Server.score` does."""
        return self._server.score(self.id, name, value, weight, note=note, agent=agent)

    def trace(self) -> Trace:
        """Return all that is recorded of the rollout."""
        return self._server.trace(self.id)

    def rows(self, *, all_branches: bool = False) -> list[Row]:
        """Return the rollout's training rows."""
        return self._server.rows(self.id, all_branches=all_branches)

    def iter_rows(self, *, all_branches: bool = False) -> Generator[Row, None, None]:
        """Yield the same rows as they arrive, so that only one is in memory."""
        return self._server.iter_rows(self.id, all_branches=all_branches)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._sealed:
            return
        if error is None:
            self.seal()
            return
        status: Status = "failed" if isinstance(error, Exception) else "interrupted"
        with suppress(ServerError):  # The caller's own error is the one to see.
            self.seal(status=status, reason=f"{type(error).__name__}: {error}"[:1000].rstrip(": "))


class Run:
    """Rollouts that the server is running. Iterating yields each as it finishes; leaving the loop cancels the rest."""

    def __init__(
        self,
        server: Server,
        run_id: str,
        total: int,
        traces: bool,
        may_stop: bool = False,
        _indexes: Sequence[int] | None = None,
    ) -> None:
        self.id = run_id
        self.total = total
        self._server = server
        self._traces = traces
        self._may_stop = may_stop
        self._indexes = _indexes  # of the rows that were sent, in their file
        self._received = 0

    def cancel(self) -> None:
        """Start no more rollouts, and end those that are running. They are still yielded, as interrupted."""
        self._server._http.call("POST", f"/api/runs/{self.id}/cancel")

    def __iter__(self) -> Generator[Episode, None, None]:
        try:
            yield from self._follow()
        finally:
            if self._received < self.total:
                with suppress(ServerError):
                    self.cancel()

    def _episode(self, result: dict[str, Any]) -> Episode:
        episode = Episode.from_json(result)
        if self._indexes:
            episode = replace(episode, index=self._indexes[episode.index])
        if episode.tombstone:
            return episode
        try:
            trace = self._server.trace(episode.id) if self._traces else None
            return replace(episode, rows=self._server.rows(episode.id), trace=trace)
        except ServerError as error:
            if error.status != 404:
                raise
            with closing(self._results()) as lines:  # It may have been pruned since its result was sent.
                again = next(lines)
            if not again.get("tombstone"):
                raise
            return self._episode(again)

    def _results(self) -> Generator[Any, None, None]:
        return self._server._http.lines(f"/api/runs/{self.id}/results?from={self._received}")

    def _follow(self) -> Generator[Episode, None, None]:
        http = self._server._http
        while self._received < self.total:
            try:
                with closing(self._results()) as lines:
                    for line in lines:
                        episode = self._episode(line)
                        self._received += 1
                        yield episode
            except ServerError as error:
                if error.status is not None:
                    raise
                time.sleep(0.1)  # A connection broke. If the server still answers below, the stream is taken up again.
            # A run that stops early has all its rollouts if the last of them were under way, but as interrupted.
            if self._received < self.total or self._may_stop:
                state = http.call("GET", f"/api/runs/{self.id}")
                if state["done"] and self._received == state["finished"]:
                    if state.get("error"):
                        raise ServerError(f"the run stopped after {self._received} rollouts: {state['error']}")
                    return


def turns_json(turn: Turns) -> int | str | list[int]:
    return sorted(set(turn)) if isinstance(turn, Iterable) and not isinstance(turn, str) else turn


def _path(rollout_id: str) -> str:
    return "/api/rollouts/" + quote(rollout_id, safe="")


def _model_path(model: str | None) -> str:
    return "/api/models/" + quote(model, safe="") if model else "/api/model"
