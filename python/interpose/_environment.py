"""An environment's tools and user: how they are marked and called, and what their results mean."""

from __future__ import annotations

import inspect
import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, overload

from . import _schema
from ._actions import Action, Continue, Image, Mask, Reward, Terminate, ToolMessage
from ._events import Call, Response
from ._handlers import F, Mark, _mark, call_with, check_parameters

USER_PARAMETERS = ("reply", "response", "task", "rollout")


class ToolError(Exception):
    """Raise it in a tool to give the model an error as the result. Any other exception fails the rollout."""


@overload
def tool(function: F, /) -> F: ...


@overload
def tool(
    *,
    name: str | None = ...,
    description: str | None = ...,
    parameters: Mapping[str, Any] | None = ...,
    timeout: float | None = ...,
) -> Callable[[F], F]: ...


def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> Any:
    """Mark a function as a tool that the model is offered beside the agent's own.

    Its description and its JSON Schema come from its docstring and signature, unless they are given. The model does
    not see a parameter named `rollout` or `task`. It returns text, an Image, or anything that JSON can hold.
    """

    def decorate(function: F) -> F:
        if not callable(function):
            raise TypeError("@tool takes a function; give options by keyword, as in @tool(name='refund')")
        hints = _schema.hints(function) if parameters is None else {}
        schema = _schema.parameters(function, hints) if parameters is None else dict(parameters)
        text = _schema.docstring(function)[0] if description is None else description
        return _mark(function, "tool", name, timeout=timeout, description=text, parameters=schema, hints=hints)

    return decorate if function is None else decorate(function)


@overload
def user(function: F, /) -> F: ...


@overload
def user(*, name: str | None = ..., timeout: float | None = ...) -> Callable[[F], F]: ...


def user(function: Any = None, /, *, name: str | None = None, timeout: float | None = None) -> Any:
    """Mark the function that answers the agent each time it stops: with the user's next message, or None to end.

    It takes, by name, any of: reply (the text that the agent wrote), response (all of that event), task and rollout.
    """

    def decorate(function: F) -> F:
        _mark(function, "user", name, timeout=timeout)
        check_parameters(function, "user", USER_PARAMETERS)
        return function

    return decorate if function is None else decorate(function)


def call_tool(mark: Mark, function: Callable[..., Any], call: Call) -> Any:
    """Call a tool with arguments that fit its schema. Whatever else is wrong with them is the model's to hear of."""
    signature = inspect.signature(function)
    declared = (mark.parameters or {}).get("properties", ())  # a schema that is given may use one of our names
    offered = {"rollout": call.rollout, "task": call.rollout.task}
    ours = {name: value for name, value in offered.items() if name in signature.parameters and name not in declared}
    try:
        given = json.loads(call.raw_arguments)
        given = {name: _schema.convert(mark.hints.get(name), value) for name, value in given.items()}
        if taken := given.keys() & ours.keys():
            raise TypeError(f"got an unexpected keyword argument {min(taken)!r}")
        bound = signature.bind(**given, **ours)
    except (TypeError, ValueError, RecursionError) as error:
        raise ToolError(f"Invalid arguments for {call.name}: {error}") from None
    return function(*bound.args, **bound.kwargs)


def call_user(function: Callable[..., Any], response: Response) -> Any:
    rollout = response.rollout
    return call_with(function, {"reply": response.text, "response": response, "task": rollout.task, "rollout": rollout})


def tool_actions(returned: Any, call: Call) -> list[Action]:
    """What a tool's return value, or its ToolError, comes to."""
    if isinstance(returned, ToolError):
        return [ToolMessage(call.id, str(returned), is_error=True)]
    value, actions = _split(returned, "a tool")
    if value is None and any(isinstance(action, Terminate) for action in actions):
        return actions
    if isinstance(value, Image):
        value = [value]
    has_image = isinstance(value, (list, tuple)) and any(isinstance(part, Image) for part in value)
    if not (has_image or isinstance(value, str)):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return [ToolMessage(call.id, value), *actions]


def user_actions(returned: Any) -> list[Action]:
    value, actions = _split(returned, "a user")
    if value is None:
        return actions
    if not isinstance(value, str) or not value.strip():
        raise TypeError(f"returned {reprlib.repr(value)}; a user returns the text of a message, or None to end")
    return [Continue(value), *actions]


def _split(returned: Any, who: str) -> tuple[Any, list[Action]]:
    """Tell a value from the actions that come with it, as in `return "done", Reward(1)`."""
    items = returned if isinstance(returned, (list, tuple)) else [returned]
    actions = [item for item in items if isinstance(item, Action)]
    if not actions:
        return returned, []
    values = [item for item in items if item is not None and not isinstance(item, Action)]
    if len(values) > 1 or not all(isinstance(action, (Reward, Mask, Terminate)) for action in actions):
        raise TypeError(f"returned {reprlib.repr(returned)}; {who} returns one value, and Reward, Mask or Terminate")
    return values[0] if values else None, actions
