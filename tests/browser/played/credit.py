from interpose import Mask, Reward, on_tool_result


@on_tool_result
def peeking(result):
    if result.touched:
        return [Reward(-0.05), Mask("<b>looked at the key</b>")]
