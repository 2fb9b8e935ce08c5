package agent

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/dialect"
)

// IsShell reports whether name is a known agent's shell tool.
func IsShell(name string) bool { return everyAgent.shells[name] != "" }

// shellKeys returns the arguments of a call that hold shell text. A known tool has
// only the one that it runs: a model could otherwise show a policy a harmless
// "command" beside the real "cmd".
func shellKeys(name string, args map[string]any) []string {
	candidates := []string{"command", "cmd"}
	if key := everyAgent.shells[name]; args[key] != nil {
		candidates = []string{key}
	}
	return slices.DeleteFunc(candidates, func(key string) bool { return commandText(args[key]) == "" })
}

// Command returns the shell text of a call, or "". If an unknown tool is given
// both a "command" and a "cmd", either might run, so it returns both, a line each.
func Command(name, raw string) string {
	args := dialect.Arguments(raw)
	var texts []string
	for _, key := range shellKeys(name, args) {
		texts = append(texts, commandText(args[key]))
	}
	return strings.Join(texts, "\n")
}

// WithCommand returns the arguments with command in place of their shell text.
func WithCommand(name, raw, command string) (string, error) {
	args := dialect.Arguments(raw)
	found := shellKeys(name, args)
	if len(found) == 0 {
		return "", errors.New("the call to " + name + " has no command to replace; replace its arguments instead")
	}
	for _, key := range found {
		if _, argv := args[key].([]any); argv {
			args[key] = []string{"bash", "-c", command}
		} else {
			args[key] = command
		}
	}
	var b strings.Builder
	enc := json.NewEncoder(&b)
	enc.SetEscapeHTML(false)
	err := enc.Encode(args)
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
