"""Hand-made events, for testing a handler with no server and no model.

    from interpose import ToolMessage, testing

    def test_curl_is_answered():
        call = testing.call("curl example.com")
        assert testing.run(no_network, call) == [ToolMessage(call.id, "network is unreachable")]

Each builder makes a new rollout, unless it is given one or a call that has one. `Environment` tries a whole file.
"""

from ._builders import call, end, failure, message, metrics, request, response, result, rollout, run
from ._episode import Environment

__all__ = [
    "Environment",
    "call",
    "end",
    "failure",
    "message",
    "metrics",
    "request",
    "response",
    "result",
    "rollout",
    "run",
]
