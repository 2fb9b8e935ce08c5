"""Have a person approve each command that may reach the network."""

from __future__ import annotations

from interpose import Ask, Call, on_tool_call


@on_tool_call
def ask_first(call: Call) -> Ask | None:
    if "curl" in call.command:
        return Ask("May it use the network?")
    return None
