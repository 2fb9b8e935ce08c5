"""An interception proxy for RL rollouts: write interceptors for it, and get rollouts from it."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._actions import (
    Action,
    Ask,
    AssistantMessage,
    Continue,
    Image,
    Mask,
    Note,
    Reward,
    Sampling,
    Terminate,
    ToolMessage,
    Undo,
)
from ._environment import ToolError, tool, user
from ._events import Call, Change, End, Failure, Message, Request, Response, Result, Rollout, Write
from ._handlers import (
    group_reward,
    on_end,
    on_error,
    on_request,
    on_response,
    on_start,
    on_tool_call,
    on_tool_result,
    reward,
)

if TYPE_CHECKING:
    from ._async import AsyncServer, AsyncSession
    from ._client import Run, Server, Session
    from ._engine import Engine
    from ._generate import Generation, Prompt
    from ._http import ServerError
    from ._stream import GroupStream
    from .records import Episode, Row, Summary, Trace
else:
    # An interceptor's worker has no use for the client, so it is imported on first use.
    def __getattr__(name):
        if name in __all__:
            for module in (".records", "._http", "._client", "._async", "._stream", "._engine"):
                if value := getattr(import_module(module, __name__), name, None):
                    globals()[name] = value
                    return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Action",
    "Ask",
    "AssistantMessage",
    "AsyncServer",
    "AsyncSession",
    "Call",
    "Change",
    "Continue",
    "End",
    "Engine",
    "Episode",
    "Failure",
    "Generation",
    "GroupStream",
    "Image",
    "Mask",
    "Message",
    "Note",
    "Prompt",
    "Request",
    "Response",
    "Result",
    "Reward",
    "Rollout",
    "Row",
    "Run",
    "Sampling",
    "Server",
    "ServerError",
    "Session",
    "Summary",
    "Terminate",
    "ToolError",
    "ToolMessage",
    "Trace",
    "Undo",
    "Write",
    "group_reward",
    "on_end",
    "on_error",
    "on_request",
    "on_response",
    "on_start",
    "on_tool_call",
    "on_tool_result",
    "reward",
    "tool",
    "user",
]
