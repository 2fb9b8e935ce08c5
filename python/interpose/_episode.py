"""`interpose.testing.Environment`: plays the model's part against an environment's file."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from . import _builders, _environment, _schema, _wire
from ._actions import Action, Arguments, AssistantMessage, Continue, Replace, Reward, Terminate, ToolMessage
from ._events import JSON, Call, Result
from ._handlers import Mark, call_with
from ._load import load

A = TypeVar("A", bound=Action)


class Environment:
    """One rollout of an environment, in which the test is the model.

        shop = testing.Environment("shop.py", {"order": "7"})
        assert shop.say("Which order?") == "It is order 7."
        assert shop.call("refund", order_id="7").text == "done"
        assert shop.reward() == 1

    The file's handlers run as in a rollout, but for `on_request` and `on_error`. An exception in one is raised here.
    """

    def __init__(
        self,
        file: str | os.PathLike[str],
        task: Mapping[str, Any] | None = None,
        *,
        judge: Callable[[str], str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
    ) -> None:
        found = load(os.path.abspath(file), Path(file).read_text(encoding="utf-8"))
        self._handlers = sorted(found.values(), key=lambda handler: handler[0].priority)
        self._credit: dict[str, float] = defaultdict(float)
        self._scores: dict[str, float] | None = None
        self._answer = ""
        self.rollout = _builders.rollout(task, judge=judge, workspace=workspace)
        self.terminated: Terminate | None = None
        """What has ended the rollout, if anything has."""
        self._run("on_start", lambda: self.rollout)

    @property
    def tools(self) -> dict[str, JSON]:
        """What the model is told of each tool, by its name: `description` and `parameters`."""
        return {m.name: {"description": m.description, "parameters": m.parameters} for m, _ in self._of("tool")}

    def call(self, name: str, /, **arguments: Any) -> Result:
        """Call a tool, and return the result as the model would see it. It is empty if the call ended the rollout."""
        self._begin_turn("")
        call = _builders.call(name=name, arguments=arguments, rollout=self.rollout)
        answers = _all(ToolMessage, self._run("on_response", lambda: _builders.response(calls=[call])))
        for mark, function in self._of("on_tool_call"):
            if answers or self.terminated:
                break
            actions = self._note(mark, _builders.run(function, call))
            answers = _all(ToolMessage, actions)
            for change in _all(Arguments, actions):
                changed = change.arguments or {**call.arguments, "command": change.command}
                call = _builders.call(name=name, arguments=changed, id=call.id, rollout=self.rollout)
        if answers or self.terminated:
            return _result(answers, call)

        result = _result(self._serve(call), call)
        for mark, function in self._of("on_tool_result"):
            if self.terminated:
                break
            for new in _all(Replace, self._note(mark, _builders.run(function, result))):
                is_error = result.is_error if new.is_error is None else new.is_error
                result = _builders.result(new.content, call=call, is_error=is_error)
        return result

    def say(self, text: str) -> str | None:
        """End a turn with this text, and return what the model is told next, or None if that is the end."""
        self._begin_turn(text)
        actions = self._run("on_response", lambda: _builders.response(text, rollout=self.rollout))
        for replacement in _all(AssistantMessage, actions):
            self._answer = replacement.text
        for mark, function in self._of("user"):
            if not self.terminated and not _all(Continue, actions):
                returned = _environment.call_user(function, _builders.response(self._answer, rollout=self.rollout))
                actions = self._note(mark, _environment.user_actions(_builders.awaited(returned)))
        said = _all(Continue, actions)
        return said[0].text if said and not self.terminated else None

    def scores(self, trace: Mapping[str, Any] | None = None) -> dict[str, float]:
        """End the rollout, and return its scores by name. Give `trace` if a reward function reads that."""
        if self._scores is None:
            status = "terminated" if self.terminated else "completed"
            for _, function in self._of("on_end"):
                _builders.run(function, _builders.end(status, rollout=self.rollout))
            rollout = self.rollout
            offered = {"answer": self._answer, "task": rollout.task, "workspace": rollout.workspace, "rollout": rollout}
            if trace is not None:
                offered["trace"] = trace
            values = {m.name: _builders.awaited(call_with(function, offered)) for m, function in self._of("reward")}
            self._scores = {**self._credit, **{name: _wire.score(value)["value"] for name, value in values.items()}}
        return dict(self._scores)

    def reward(self, trace: Mapping[str, Any] | None = None) -> float | None:
        """End the rollout, and return its reward: that of a Terminate, or else the weighted sum of its scores."""
        scores, weights = self.scores(trace), {mark.name: mark.weight for mark, _ in self._of("reward")}
        weighted = [value * weights.get(name, 1) for name, value in scores.items() if weights.get(name, 1)]
        if self.terminated:
            return self.terminated.reward
        return sum(weighted) if weighted else None

    def _begin_turn(self, answer: str) -> None:
        if self.terminated or self._scores is not None:
            raise RuntimeError("the rollout has ended; make a new Environment")
        self._answer = answer

    def _serve(self, call: Call) -> list[ToolMessage]:
        for mark, function in self._of("tool"):
            if mark.name != call.name:
                continue
            try:
                if why := _schema.problem(mark.parameters, json.loads(call.raw_arguments)):
                    raise _environment.ToolError(f"Invalid arguments for {call.name}: {why}")
                returned = _builders.awaited(_environment.call_tool(mark, function, call))
            except _environment.ToolError as error:
                returned = error
            return _all(ToolMessage, self._note(mark, _environment.tool_actions(returned, call)))
        return [ToolMessage(call.id, f'There is no tool named "{call.name}".', is_error=True)]

    def _of(self, event: str) -> list[tuple[Mark, Callable[..., Any]]]:
        return [handler for handler in self._handlers if handler[0].event == event]

    def _run(self, event: str, make: Callable[[], Any]) -> list[Action]:
        actions = []
        for mark, function in self._of(event):
            if not self.terminated:
                actions += self._note(mark, _builders.run(function, make()))
        return actions

    def _note(self, mark: Mark, actions: list[Action]) -> list[Action]:
        for credit in _all(Reward, actions):
            self._credit[credit.name or mark.name] += _wire.number(credit.value, "a reward")
        self.terminated = next(iter(_all(Terminate, actions)), self.terminated)
        return actions


def _all(kind: type[A], actions: list[Action]) -> list[A]:
    return [action for action in actions if isinstance(action, kind)]


def _result(answers: list[ToolMessage], call: Call) -> Result:
    answer = answers[0] if answers else ToolMessage(call.id, "")
    return _builders.result(answer.content, call=call, is_error=answer.is_error)
