package agent

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
)

// IsShell is [Tools.IsShell] for the tools of all built-in profiles.
func IsShell(name string) bool { return Known.IsShell(name) }

// Command is [Tools.Command] for the tools of all built-in profiles.
func Command(name, raw string) string { return Known.Command(name, raw) }

// WithCommand is [Tools.WithCommand] for the tools of all built-in profiles.
func WithCommand(name, raw, command string) (string, error) {
	return Known.WithCommand(name, raw, command)
}

// IsShell reports whether name is a shell tool.
func (t *Tools) IsShell(name string) bool { return t.Shells[name] != "" }

// commandList is the argument of a shell tool that holds several commands, and not the words of one.
const commandList = "commands"

// shellKeys returns the arguments of a call that hold shell text. A known tool has
// only the one that it runs: a model could otherwise show a policy a harmless
// "command" beside the real "cmd".
func (t *Tools) shellKeys(c call) []string {
	own := t.Shells[c.name]
	keys := []string{"command", "cmd"}
	switch {
	case own != "" && c.args[own] != nil:
		keys = []string{own}
	case own == "" && slices.Contains(t.Verbs, c.name):
		return nil
	}
	if own != "" && own != commandList {
		keys = append(keys, commandList) // two tools are named "shell", and one takes this
	}
	return slices.DeleteFunc(keys, func(key string) bool { return c.shellText(key) == "" })
}

func (c call) shellText(key string) string {
	list, isList := c.args[key].([]any)
	if key != commandList || !isList {
		return commandText(c.args[key])
	}
	lines := make([]string, len(list))
	for i, item := range list {
		lines[i] = commandText(item)
	}
	return strings.Join(lines, "\n")
}

// Command returns the shell text of a call, or "". If an unknown tool is given
// both a "command" and a "cmd", either might run, so it returns both, a line each.
func (t *Tools) Command(name, raw string) string {
	var texts []string
	for _, c := range t.layers(name, raw) {
		for _, key := range t.shellKeys(c) {
			texts = append(texts, c.shellText(key))
		}
	}
	return strings.Join(texts, "\n")
}

// WithCommand returns the arguments with command in place of their shell text.
func (t *Tools) WithCommand(name, raw, command string) (string, error) {
	layers := t.layers(name, raw)
	found := false
	for _, c := range layers {
		for _, key := range t.shellKeys(c) {
			found = true
			_, isList := c.args[key].([]any)
			switch {
			case !isList:
				c.args[key] = command
			case key == commandList:
				c.args[key] = []string{command}
			default:
				c.args[key] = []string{"bash", "-c", command}
			}
		}
	}
	if !found {
		return "", errors.New("the call to " + name + " has no command to replace; replace its arguments instead")
	}
	return encode(layers[0].args)
}

// encode writes JSON as a model would, with no escapes for HTML.
func encode(v any) (string, error) {
	var b strings.Builder
	enc := json.NewEncoder(&b)
	enc.SetEscapeHTML(false)
	err := enc.Encode(v)
	return strings.TrimSpace(b.String()), err
}

// commandText reads a command that is a string or an argument vector.
func commandText(v any) string {
	argv, ok := v.([]any)
	if !ok {
		s, _ := v.(string)
		return s
	}
	words := make([]string, len(argv))
	for i, word := range argv {
		words[i], _ = word.(string)
	}
	if len(words) == 3 && strings.HasSuffix(words[0], "sh") && slices.Contains([]string{"-c", "-lc"}, words[1]) {
		return words[2]
	}
	return strings.Join(words, " ")
}
