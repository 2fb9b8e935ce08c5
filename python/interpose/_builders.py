"""The hand-made events of `interpose.testing`."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from os import PathLike
from typing import Any

from . import _handlers, _wire
from ._actions import Action, Content
from ._events import JSON, Call, End, Failure, Message, Request, Response, Result, Rollout

_ids = itertools.count(1)
_EVENTS = dict(zip((Rollout, Request, Response, Call, Result, Failure, End), _handlers.EVENTS))


def run(
    handler: Callable[[Any], object], event: Rollout | Request | Response | Call | Result | Failure | End
) -> list[Action]:
    """Call a handler, async or not, and return its actions as a list.

    A return value that does not fit the event raises, as it would fail a rollout.
    """
    name = _EVENTS[type(event)]
    handled = [mark.event for mark in _handlers.marks(handler)]
    if handled and name not in handled:
        raise TypeError(f"the handler is for {', '.join(handled)}, and the event for {name}")
    actions = _wire.listed(name, awaited(handler(event)))
    for action in actions:
        encoded = _wire.encode(action, event)
        _wire.dumps(encoded)
        if "id" in encoded:
            calls = event.tool_calls if isinstance(event, Response) else (event,)
            if not any(isinstance(c, Call) and c.id == encoded["id"] for c in calls):
                raise ValueError(f"the event has no call with the id {encoded['id']!r}")
    return actions


def awaited(returned: Any) -> Any:
    return asyncio.run(_wait(returned)) if inspect.isawaitable(returned) else returned


async def _wait(awaitable: Awaitable[object]) -> object:
    return await awaitable


def rollout(
    task: Mapping[str, Any] | None = None,
    *,
    state: Mapping[Any, Any] | None = None,
    judge: Callable[[str], str] | None = None,
    id: str = "test",
    workspace: str | PathLike[str] | None = None,
) -> Rollout:
    """`judge` stands in for the judge model: it is given the text of the question's last message."""

    def ask(question: JSON) -> Future[str]:
        if judge is None:
            raise RuntimeError("the handler asked the judge; pass rollout=testing.rollout(judge=...)")
        answer: Future[str] = Future()
        answer.set_result(judge(question["messages"][-1]["content"]))
        return answer

    made = Rollout({"id": id, "task": dict(task or {}), **({"workspace": workspace} if workspace else {})}, ask)
    made.state.update(state or {})
    return made


_new_rollout = rollout


def metrics(rollout: Rollout) -> dict[str, float]:
    """What handlers have recorded with `rollout.metric`."""
    return dict(rollout._metrics)


def call(
    command: str | None = None,
    *,
    name: str = "bash",
    arguments: Mapping[str, Any] | str | None = None,
    writes: Mapping[str, str] | None = None,
    id: str | None = None,
    rollout: Rollout | None = None,
) -> Call:
    """A shell call, or with `name` and `arguments` any other. Arguments given as a str are the raw text.

    `writes` has the new content of each file that the call writes, by its absolute path.
    """
    if arguments is None:
        arguments = {} if command is None else {"command": command}
    raw = arguments if isinstance(arguments, str) else json.dumps(dict(arguments), ensure_ascii=False)
    data: JSON = {"id": id or f"call_{next(_ids)}", "name": name, "raw_arguments": raw}
    if writes:
        data["writes"] = [{"path": path, "kind": "write", "text": text, "old": ""} for path, text in writes.items()]
    made = Call(data, rollout or _new_rollout())
    data["command"] = command or made.arguments.get("command") or made.arguments.get("cmd") or ""
    return made


_new_call = call


def _content(content: Content) -> JSON:
    if isinstance(content, str):
        return {"text": content}
    parts = _wire.content(content)
    return {"text": "\n".join(part["text"] for part in parts if part["type"] == "text"), "parts": parts}


def message(content: Content, *, role: str = "user", calls: Iterable[Call] = (), tool_call_id: str = "") -> Message:
    data = {"role": role, **_content(content), "tool_calls": [c._data for c in calls], "tool_call_id": tool_call_id}
    return Message(data, _new_rollout())


def request(
    *new: Message | str,
    seen: Iterable[Message | str] = (),
    tools: Iterable[Mapping[str, Any]] = (),
    branch: str = "main",
    rollout: Rollout | None = None,
) -> Request:
    """A request with these new messages after those that the model has `seen`. A str is a user message."""
    old, fresh = ([(message(m) if isinstance(m, str) else m)._data for m in group] for group in (seen, new))
    history = old + fresh, len(old + fresh), json.dumps(list(tools))
    return Request({"branch": branch, "new": fresh}, rollout or _new_rollout(), lambda: history)


def response(
    text: str = "",
    *,
    calls: Iterable[Call] = (),
    reasoning: str = "",
    continued: int = 0,
    branch: str = "main",
    rollout: Rollout | None = None,
) -> Response:
    made = list(calls)
    data = {
        "branch": branch,
        "text": text,
        "reasoning": reasoning,
        "tool_calls": [c._data for c in made],
        "stopping": not made,
        "continued": continued,
        "finish_reason": "tool_calls" if made else "stop",
        "usage": {"prompt_tokens": 0, "completion_tokens": 0},
    }
    return Response(data, rollout or (made[0].rollout if made else _new_rollout()))


def result(
    content: Content,
    *,
    call: Call | None = None,
    is_error: bool = False,
    changes: Mapping[str, str] | None = None,
    touched: Iterable[str] | None = None,
    rollout: Rollout | None = None,
) -> Result:
    """`changes` has the kind of each change by its path. Reading it, or `touched`, raises if it is not given."""
    call = call or _new_call("true")
    data = {"call": call._data, **_content(content), "is_error": is_error}
    if changes is not None or touched is not None:
        data["changes"] = [{"path": path, "kind": kind} for path, kind in sorted((changes or {}).items())]
    if touched is not None:
        data["touched"] = sorted(touched)
    return Result(data, rollout or call.rollout)


def failure(message: str, *, cause: str = "model", rollout: Rollout | None = None) -> Failure:
    return Failure({"cause": cause, "message": message}, rollout or _new_rollout())


def end(status: str = "completed", *, reason: str = "", cause: str = "", rollout: Rollout | None = None) -> End:
    return End({"status": status, "reason": reason, "cause": cause}, rollout or _new_rollout())
