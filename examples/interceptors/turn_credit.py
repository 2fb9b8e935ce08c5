"""Charge for each call, and do not train on a turn that bad luck has spoilt."""

from interpose import Mask, Reward, on_tool_call, on_tool_result


@on_tool_call
def thrift(call):
    return Reward(-0.1, name="calls")


@on_tool_result
def not_its_fault(result):
    if "Temporary failure in name resolution" in result.text:
        return Mask("the network was down")
