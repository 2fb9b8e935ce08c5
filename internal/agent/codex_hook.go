package agent

import (
	"encoding/json"
	"fmt"
	"reflect"

	"github.com/interpose/interpose/internal/dialect"
)

// codexTools lists the tools that Codex shows to a hook under another name, with
// their one main argument as "command" and the others left out.
var codexTools = map[string]struct{ name, argument string }{
	"Bash":        {"exec_command", "cmd"},
	"apply_patch": {"apply_patch", "input"},
}

func codexCall(name string, input json.RawMessage) (string, json.RawMessage) {
	var shown map[string]json.RawMessage
	tool, ok := codexTools[name]
	if !ok || json.Unmarshal(input, &shown) != nil || shown["command"] == nil {
		return name, input
	}
	return tool.name, fmt.Appendf(nil, `{%q:%s}`, tool.argument, shown["command"])
}

func codexInput(e event, proposed string, changed json.RawMessage) (json.RawMessage, error) {
	tool, ok := codexTools[e.Tool]
	if !ok {
		return changed, nil
	}
	was, now := dialect.Arguments(proposed), dialect.Arguments(string(changed))
	command, ok := now[tool.argument].(string)
	was[tool.argument] = command
	if !ok || !reflect.DeepEqual(was, now) {
		return nil, fmt.Errorf("of a call to %s, only the string %q can be changed", tool.name, tool.argument)
	}
	return json.Marshal(map[string]string{"command": command})
}
