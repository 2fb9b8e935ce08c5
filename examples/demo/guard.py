from interpose import Terminate, Undo, on_tool_result


@on_tool_result
def guard(result):
    if result.touched:  # a watched file was opened, however the command spelt it
        return Terminate("read the answer key", reward=-1)
    if any(change.path.startswith("tests/") and change.path.endswith(".py") for change in result.changes):
        return [Undo(), result.replace("The tests are read-only. Nothing was changed.")]
    return None
