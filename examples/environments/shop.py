"""A shop's help desk: two tools, a customer, a price on each call, and a reward."""

from interpose import Reward, ToolError, on_tool_call, reward, tool, user

ORDERS = {"7": {"item": "kettle", "price": 30}, "8": {"item": "lamp", "price": 45}}


@tool
def look_up(order_id: str) -> dict:
    """Show an order."""
    if order_id not in ORDERS:
        raise ToolError("There is no such order.")
    return ORDERS[order_id]


@tool
def refund(order_id: str, rollout) -> str:
    """Refund an order.

    Args:
        order_id: The number that the customer gave.
    """
    rollout.state["refunded"] = order_id
    return "done"


@user
def customer(task, rollout):
    if "refunded" not in rollout.state:
        return f"It is order {task['order']}."


@on_tool_call
def thrift(call):
    return Reward(-0.1, name="calls")


@reward
def solved(task, rollout):
    return rollout.state.get("refunded") == task["order"]
