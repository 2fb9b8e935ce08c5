"""The decorators that mark a function as a handler. Each returns the function itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, overload

F = TypeVar("F", bound=Callable[..., Any])
OnFailure = Literal["fail", "block", "ignore"]

EVENTS = ("on_start", "on_request", "on_response", "on_tool_call", "on_tool_result", "on_error", "on_end")
REWARD_PARAMETERS = ("trace", "workspace", "task", "answer", "rollout")
GROUP_PARAMETERS = ("traces", "answers", "task", "rollout")


@dataclass(frozen=True)
class Mark:
    """What a decorator says of a function, in the form of a handler of the greeting."""

    event: str
    name: str
    priority: int = 0
    timeout: float | None = None
    on_failure: str = "fail"
    weight: float = 1
    agent: str = ""
    # These are a tool's. `hints` has the type of each parameter, if the schema was made from those.
    description: str | None = None
    parameters: dict[str, Any] | None = None
    hints: dict[str, Any] = field(default_factory=dict)

    def greeting(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "hints" and value is not None}


# While the worker loads a file, this collects each function that is decorated.
_decorated: list[Callable[..., Any]] | None = None


def marks(function: object) -> tuple[Mark, ...]:
    found = inspect.getattr_static(getattr(function, "__func__", function), "_interpose", ())
    return found if isinstance(found, tuple) else ()


def _mark(function: F, event: str, name: str | None, **options: Any) -> F:
    if not callable(function):
        raise TypeError(f"@{event} takes a function; give options by keyword, as in @{event}(name='guard')")
    mark = Mark(event, str(name or getattr(function, "__name__", type(function).__name__)), **options)
    if mark.on_failure not in ("fail", "block", "ignore"):
        raise ValueError(f"on_failure is {mark.on_failure!r}; use 'fail', 'block' or 'ignore'")
    if not isinstance(mark.priority, int):
        raise TypeError(f"priority is {mark.priority!r}; use a whole number")
    if mark.timeout is not None and not (isinstance(mark.timeout, (int, float)) and 0 < mark.timeout < 1e9):
        raise ValueError(f"timeout is {mark.timeout!r}; use a number of seconds above 0")
    target = getattr(function, "__func__", function)
    target._interpose = (*marks(function), mark)  # type: ignore[union-attr]
    if _decorated is not None:
        _decorated.append(function)
    return function


def check_parameters(function: Callable[..., Any], event: str, offered: tuple[str, ...]) -> None:
    for p in inspect.signature(function).parameters.values():
        if p.name not in (*offered, "self") and p.default is p.empty and p.kind is not p.VAR_KEYWORD:
            raise TypeError(f"a @{event} function cannot take {p.name!r}; use {', '.join(offered)}")


def call_with(function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    """Call a function with those of the values that it has a parameter for."""
    wanted = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in wanted.values())
    return function(**{name: value for name, value in offered.items() if takes_all or name in wanted})


class _Decorator:
    """Used bare, or with options.

    name: identifies the handler in receipts; the function's name by default.
    priority: lower runs first.
    timeout: seconds for one run; 60 by default.
    on_failure: "fail" the rollout, "block" the call or message, or "ignore".
    """

    def __init__(self, event: str) -> None:
        self._event = event

    @overload
    def __call__(self, function: F, /) -> F: ...

    @overload
    def __call__(
        self,
        /,
        *,
        name: str | None = ...,
        priority: int = ...,
        timeout: float | None = ...,
        on_failure: OnFailure = ...,
    ) -> Callable[[F], F]: ...

    def __call__(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        priority: int = 0,
        timeout: float | None = None,
        on_failure: OnFailure = "fail",
    ) -> Any:
        def decorate(function: F) -> F:
            return _mark(function, self._event, name, priority=priority, timeout=timeout, on_failure=on_failure)

        return decorate if function is None else decorate(function)


on_start = _Decorator("on_start")
on_request = _Decorator("on_request")
on_response = _Decorator("on_response")
on_tool_call = _Decorator("on_tool_call")
on_tool_result = _Decorator("on_tool_result")
on_error = _Decorator("on_error")
on_end = _Decorator("on_end")


@overload
def reward(function: F, /) -> F: ...


@overload
def reward(
    *, name: str | None = ..., weight: float = ..., timeout: float | None = ..., agent: str = ...
) -> Callable[[F], F]: ...


def reward(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    weight: float = 1,
    timeout: float | None = None,
    agent: str = "",
) -> Any:
    """Mark a function that scores a sealed rollout with a number, or with `(number, "why")`.

    It takes, by name, any of: trace (a dict), workspace (a Path or None), task, answer (the text of
    the last reply of the main conversation) and rollout (for `metric`, `judge` and an environment's `state`).
    With `agent`, it is the reward of that agent's rows, and no part of the rollout's.
    """

    def decorate(function: F) -> F:
        _mark(function, "reward", name, weight=float(weight), timeout=timeout, agent=str(agent))
        check_parameters(function, "reward", REWARD_PARAMETERS)
        return function

    return decorate if function is None else decorate(function)


@overload
def group_reward(function: F, /) -> F: ...


@overload
def group_reward(*, name: str | None = ..., weight: float = ..., timeout: float | None = ...) -> Callable[[F], F]: ...


def group_reward(
    function: Any = None, /, *, name: str | None = None, weight: float = 1, timeout: float | None = None
) -> Any:
    """Mark a function that scores a finished group: with a number, or `(number, "why")`, for each of its rollouts.

    It takes, by name, any of: traces (dicts, without the rollouts that failed), answers (their final answers), and
    the task and the rollout (for `judge`) of the first.
    """

    def decorate(function: F) -> F:
        _mark(function, "group_reward", name, weight=float(weight), timeout=timeout)
        check_parameters(function, "group_reward", GROUP_PARAMETERS)
        return function

    return decorate if function is None else decorate(function)
