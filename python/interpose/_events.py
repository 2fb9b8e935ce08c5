"""What a handler is given. Each event is a read-only view of its interpose.event.v1 JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Union

from ._actions import Arguments, Content, Drop, Image, Part, Replace

JSON = dict[str, Any]
# Messages, how many of them count (later requests append to the same list), and the JSON text of the tools.
History = tuple[list[JSON], int, str]
Prompt = Union[str, Sequence[Mapping[str, Any]]]


class _View:
    __slots__ = ("_data", "_rollout")
    _shown: tuple[str, ...] = ()

    def __init__(self, data: JSON, rollout: Rollout) -> None:
        self._data = data
        self._rollout = rollout

    @property
    def rollout(self) -> Rollout:
        return self._rollout

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._data == other._data

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._shown)})"

    def _text(self, key: str) -> str:
        return str(self._data.get(key, ""))


class Rollout(_View):
    """The rollout that an event belongs to. It is also the event of `on_start`."""

    __slots__ = ("_ask", "_metrics", "_state")
    _shown = ("id",)

    def __init__(self, data: JSON, ask: Callable[[JSON], Future[str]]) -> None:
        self._data = data
        self._ask = ask
        self._state: dict[Any, Any] = {}
        self._metrics: dict[str, float] = {}

    @property
    def rollout(self) -> Rollout:
        return self

    @property
    def id(self) -> str:
        return self._text("id")

    @property
    def task(self) -> Any:
        """The task's whole object, or an empty dict if the rollout has none."""
        return self._data.get("task", {})

    @property
    def group(self) -> str:
        return self._text("group")

    @property
    def metadata(self) -> Any:
        return self._data.get("metadata", {})

    @property
    def harness(self) -> str:
        return self._text("harness")

    @property
    def workspace(self) -> Path | None:
        """The harness's folder, if interpose started the harness."""
        return Path(self._data["workspace"]) if "workspace" in self._data else None

    @property
    def state(self) -> dict[Any, Any]:
        """Shared by the handlers of one file, and freed at the seal, or once an environment has given its rewards."""
        return self._state

    def metric(self, name: str, value: float) -> None:
        """Record a number in the trace. The last value of a name stands; NaN and infinity are left out."""
        if math.isfinite(value):
            self._metrics[str(name)] = float(value)

    def judge(self, prompt: Prompt, **settings: Any) -> str:
        """Ask the judge model, off the trace's graph. `prompt` is text or a list of chat messages."""
        return self._judge(prompt, settings).result()

    async def ajudge(self, prompt: Prompt, **settings: Any) -> str:
        """`judge` for an async handler."""
        import asyncio

        return await asyncio.wrap_future(self._judge(prompt, settings))

    def _judge(self, prompt: Prompt, settings: JSON) -> Future[str]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        return self._ask({**settings, "messages": messages})


class Write(_View):
    """One change that a call would make to a file."""

    __slots__ = ()
    _shown = ("path", "kind", "text", "old")

    @property
    def path(self) -> str:
        """Absolute, as the agent sees it. Links are not followed."""
        return self._text("path")

    @property
    def kind(self) -> str:
        """`write` for a whole file, `edit` for a part of one, or `delete`."""
        return self._text("kind")

    @property
    def text(self) -> str:
        """The new text: all of the file, or the part."""
        return self._text("text")

    @property
    def old(self) -> str:
        """The text that an edit replaces."""
        return self._text("old")


class Call(_View):
    """A tool call, and the event of `on_tool_call`."""

    __slots__ = ("_arguments",)
    _shown = ("id", "name", "raw_arguments")
    _arguments: JSON

    @property
    def id(self) -> str:
        return self._text("id")

    @property
    def name(self) -> str:
        return self._text("name")

    @property
    def raw_arguments(self) -> str:
        """The text of the arguments, which need not be valid JSON."""
        return self._text("raw_arguments")

    @property
    def arguments(self) -> JSON:
        """The parsed arguments; empty if they are not a JSON object."""
        if not hasattr(self, "_arguments"):
            try:
                parsed = json.loads(self.raw_arguments)
            except json.JSONDecodeError:
                parsed = None
            self._arguments = parsed if isinstance(parsed, dict) else {}
        return self._arguments

    @property
    def command(self) -> str:
        """The shell text of any harness's shell tool, or of a `command` or `cmd` argument; else empty."""
        return self._text("command")

    @property
    def writes(self) -> tuple[Write, ...]:
        """What a call to any known agent's file tools would change. What a shell command writes is not seen."""
        return tuple(Write(data, self._rollout) for data in self._data.get("writes", ()))

    def replace(self, *, arguments: Mapping[str, Any] | None = None, command: str | None = None) -> Arguments:
        """Run the call with these arguments, or this command. The model still sees the call as it wrote it."""
        if (arguments is None) == (command is None):
            raise TypeError("replace() takes either arguments= or command=")
        return Arguments(self.id, arguments, command)


class _HasContent(_View):
    __slots__ = ()

    @property
    def text(self) -> str:
        return self._text("text")

    @property
    def parts(self) -> tuple[Part, ...]:
        """The content piece by piece: each a str, an Image, or another content part as a dict."""
        return tuple(map(_part, self._data["parts"])) if "parts" in self._data else (self.text,)

    @property
    def is_error(self) -> bool:
        return bool(self._data.get("is_error"))


def _part(part: Any) -> Part:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and "text" in part:
        return str(part["text"])
    if kind == "image_url" and isinstance(part.get("image_url"), dict):
        return Image(part["image_url"].get("url", ""), part["image_url"].get("detail", ""))
    return dict(part)


class _HasReply(_View):
    __slots__ = ()

    @property
    def reasoning(self) -> str:
        return self._text("reasoning")

    @property
    def tool_calls(self) -> tuple[Call, ...]:
        return tuple(Call(call, self._rollout) for call in self._data.get("tool_calls", ()))


class _OnBranch(_View):
    __slots__ = ()

    @property
    def branch(self) -> str:
        """main, subagent, compaction or side, as far as the request declares it."""
        return self._text("branch")

    @property
    def agent(self) -> str:
        """Tells subagents apart, where the harness names them."""
        return self._text("agent")


class Message(_HasContent, _HasReply):
    """One message of a conversation."""

    __slots__ = ()
    _shown = ("role", "text")

    @property
    def role(self) -> str:
        """system, user, assistant or tool."""
        return self._text("role")

    @property
    def tool_call_id(self) -> str:
        return self._text("tool_call_id")

    def replace(self, content: Content, *, is_error: bool | None = None) -> Replace:
        """Show the model this in place of a new message, now and on every later turn."""
        return Replace(content, is_error, self)

    def drop(self, reason: str = "") -> Drop:
        """Keep a new user message from the model, now and on every later turn."""
        return Drop(reason, self)


class Request(_OnBranch):
    """A model call that is about to be made."""

    __slots__ = ("__weakref__", "_fetch", "_fetched")
    _shown = ("branch", "new")

    def __init__(self, data: JSON, rollout: Rollout, fetch: Callable[[], History]) -> None:
        self._data, self._rollout, self._fetch = data, rollout, fetch
        self._fetched: History | None = None

    def _history(self) -> History:
        if self._fetched is None:
            self._fetched = self._fetch()
        return self._fetched

    @property
    def new(self) -> tuple[Message, ...]:
        """The harness's messages that the model has not seen, tool results included."""
        return tuple(Message(m, self._rollout) for m in self._data["new"])

    @property
    def messages(self) -> tuple[Message, ...]:
        """The whole conversation as the model would see it."""
        messages, length, _ = self._history()
        return tuple(Message(m, self._rollout) for m in messages[:length])

    @property
    def tools(self) -> tuple[JSON, ...]:
        """The tools on offer, in Chat Completions form."""
        return tuple(json.loads(self._history()[2] or "null") or ())


class Response(_HasReply, _OnBranch):
    """A reply that the harness has not seen. `tool_calls` lacks those that an earlier handler answered."""

    __slots__ = ()
    _shown = ("text", "tool_calls")

    @property
    def text(self) -> str:
        return self._text("text")

    @property
    def stopping(self) -> bool:
        """The reply has no calls at all: the model wants to stop, and a Continue applies."""
        return bool(self._data["stopping"])

    @property
    def continued(self) -> int:
        """How many Continues in a row led to this reply."""
        return int(self._data["continued"])

    @property
    def finish_reason(self) -> str:
        return self._text("finish_reason")

    @property
    def usage(self) -> dict[str, int]:
        return dict(self._data["usage"])


class Change(_View):
    """One file that a call added, modified or deleted."""

    __slots__ = ()
    _shown = ("path", "kind")

    @property
    def path(self) -> str:
        """Relative if the file is in the workspace, and otherwise absolute."""
        return self._text("path")

    @property
    def kind(self) -> str:
        """`added`, `modified` or `deleted`."""
        return self._text("kind")


class Result(_HasContent):
    """What a tool that really ran gave back, as the model would see it."""

    __slots__ = ()
    _shown = ("call", "text", "is_error")

    @property
    def call(self) -> Call:
        return Call(self._data["call"], self._rollout)

    @property
    def changes(self) -> list[Change]:
        """What the call did to files, and what a background process has done since the last result."""
        if "changes" not in self._data:
            raise RuntimeError("the rollout's files are not tracked; run it with --track-files")
        return [Change(data, self._rollout) for data in self._data["changes"]]

    @property
    def touched(self) -> list[str]:
        """The watched files that the call opened, linked, moved or changed, under whatever name."""
        if "touched" not in self._data:
            raise RuntimeError("no file of the rollout is watched; run it with --watch GLOB")
        return list(self._data["touched"])

    @property
    def late(self) -> bool:
        """This is one more event after the agent has gone, with no text, for effects that no result has had."""
        return bool(self._data.get("late"))

    def replace(self, content: Content | None = None, *, is_error: bool | None = None) -> Replace:
        """Show the model this in place of the result. What is not given stays."""
        return Replace(self.parts if content is None else content, is_error)


class Failure(_View):
    """A failed model call or a failed interceptor: the event of `on_error`."""

    __slots__ = ()
    _shown = ("cause", "message")

    @property
    def cause(self) -> str:
        """model, interceptor or environment."""
        return self._text("cause")

    @property
    def interceptor(self) -> str:
        return self._text("interceptor")

    @property
    def event(self) -> str:
        return self._text("event")

    @property
    def message(self) -> str:
        return self._text("message")


class End(_View):
    """How a rollout ended: the event of `on_end`."""

    __slots__ = ()
    _shown = ("status", "reason")

    @property
    def status(self) -> str:
        return self._text("status")

    @property
    def cause(self) -> str:
        return self._text("cause")

    @property
    def reason(self) -> str:
        return self._text("reason")
