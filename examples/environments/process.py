"""An environment that speaks the protocol itself, as one in any language would."""

import json
import sys

handlers = [
    {"event": "tool", "name": "refund", "description": "Refund an order.", "parameters": {"type": "object"}},
    {"event": "user"},
    {"event": "reward", "name": "solved", "weight": 1},
]
print(json.dumps({"format": "interpose.event.v1", "handlers": handlers}), flush=True)

for line in sys.stdin:
    event = json.loads(line)
    order, refunded = event["rollout"]["task"]["order"], event["rollout"].get("state")
    if event["event"] == "tool":
        done = {"type": "tool_message", "content": "done"}
        answer = {"actions": [done], "state": event["call"]["arguments"].get("order_id")}
    elif event["event"] == "user":
        answer = {} if refunded else {"actions": [{"type": "continue", "text": f"It is order {order}."}]}
    else:
        answer = {"value": int(refunded == order)}
    print(json.dumps({"id": event["id"], **answer}), flush=True)
