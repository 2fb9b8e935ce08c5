package agent

import (
	"maps"
	"slices"

	"github.com/interpose/interpose/internal/dialect"
)

// Tools says what an agent's tools do. The tags are the keys of a profile file.
type Tools struct {
	// Shells names, for each shell tool, the argument that it runs.
	Shells map[string]string `toml:"shells"`
	// Writes describes the tools that change files.
	Writes []FileTool `toml:"writes"`
	// Wrappers describes the tools that call another tool.
	Wrappers map[string]Wrapper `toml:"wrappers"`
	// Verbs lists the tools whose "command" is no shell text.
	Verbs []string `toml:"verbs"`
	// Aliases gives a tool a further name for matchers: that of its counterpart in Claude Code.
	Aliases map[string]string `toml:"aliases"`
	// Others lists the rest, so that a matcher which names one is not taken for a typing error.
	Others []string `toml:"other_tools"`
}

// Wrapper names the two arguments that hold the inner call.
type Wrapper struct {
	Name      string `toml:"name"`
	Arguments string `toml:"arguments"`
}

// with returns the tools of both. Where they differ over a tool, more wins.
func (t Tools) with(more Tools) Tools {
	newWrites := slices.DeleteFunc(slices.Clone(more.Writes), func(tool FileTool) bool { return slices.Contains(t.Writes, tool) })
	return Tools{
		Shells: merged(t.Shells, more.Shells), Wrappers: merged(t.Wrappers, more.Wrappers), Aliases: merged(t.Aliases, more.Aliases),
		Writes: slices.Concat(t.Writes, newWrites), Verbs: slices.Concat(t.Verbs, more.Verbs), Others: slices.Concat(t.Others, more.Others),
	}
}

func merged[V any](first, second map[string]V) map[string]V {
	all := map[string]V{}
	maps.Copy(all, first)
	maps.Copy(all, second)
	return all
}

// all returns the name of every tool.
func (t *Tools) all() []string {
	names := slices.Concat(slices.Sorted(maps.Keys(t.Shells)), t.Others, t.Verbs, slices.Sorted(maps.Keys(t.Wrappers)))
	for _, tool := range t.Writes {
		names = append(names, tool.Tool)
	}
	return slices.Concat(names, slices.Sorted(maps.Keys(t.Aliases)))
}

// call is a tool call with its arguments parsed.
type call struct {
	name string
	args map[string]any
}

// layers returns a call, and then the call that it wraps, if any, and so on.
func (t *Tools) layers(name, raw string) []call {
	layers := []call{{name, dialect.Arguments(raw)}}
	for {
		outer := layers[len(layers)-1]
		wrapper, wraps := t.Wrappers[outer.name]
		innerName, named := outer.args[wrapper.Name].(string)
		if !wraps || !named {
			return layers
		}
		inner, _ := outer.args[wrapper.Arguments].(map[string]any)
		if text, encoded := outer.args[wrapper.Arguments].(string); encoded {
			inner = dialect.Arguments(text)
			outer.args[wrapper.Arguments] = inner
		}
		layers = append(layers, call{innerName, inner})
	}
}

// Names returns the names that a call answers to: its own, that of a call which it
// wraps, and those of their counterparts in Claude Code. That makes one matcher
// serve every agent.
func (t *Tools) Names(name, raw string) []string {
	if _, wraps := t.Wrappers[name]; !wraps {
		raw = "" // no need to parse it
	}
	var names []string
	for _, c := range t.layers(name, raw) {
		names = append(names, c.name)
		alias, hasAlias := t.Aliases[c.name]
		switch {
		case hasAlias:
			names = append(names, alias)
		case t.IsShell(c.name):
			names = append(names, "Bash", "bash")
		case slices.ContainsFunc(t.Writes, func(tool FileTool) bool { return tool.Tool == c.name }):
			names = append(names, "Edit", "Write")
		}
	}
	return names
}
