// Package policy makes interceptors of a TOML file: one for each rule, and a
// last one for its lists of tools and arguments. docs/interceptors-policy.md
// describes the file.
package policy

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/trace"
)

// Parse reads the text of a policy file. An error, like what warn is told, starts
// with the file and the line.
func Parse(file string, text []byte, warn func(string)) ([]interception.Interceptor, error) {
	t, err := parse(file, text, warn)
	if err != nil {
		return nil, err
	}
	listKeys := []string{"allowed_tools", "blocked_tools", "allowed_arguments", "blocked_arguments"}
	t.allow(append(listKeys, "rule")...)
	var all []interception.Interceptor
	for _, entry := range t.tables("rule") {
		if i := slices.IndexFunc(listKeys, entry.has); i >= 0 {
			entry.fail(listKeys[i], "%s must stand above the first [[rule]]", listKeys[i])
		}
		in := readRule(entry)
		if slices.ContainsFunc(all, func(other interception.Interceptor) bool { return other.Name == in.Name }) {
			entry.fail("name", "another rule is named %q", in.Name)
		}
		all = append(all, in)
	}
	l := lists{
		t.names("allowed_tools", t.tool), t.names("blocked_tools", t.tool),
		argumentLists(t, "allowed_arguments"), argumentLists(t, "blocked_arguments"),
	}
	if l.allowed != nil || len(l.blocked)+len(l.allowedArguments)+len(l.blockedArguments) > 0 {
		all = append(all, interception.Interceptor{Name: filepath.Base(file), OnToolCall: l.judge})
	}
	if all == nil {
		t.fail("", "the policy is empty; add a [[rule]], or a list such as blocked_tools")
	}
	return all, t.err
}

type lists struct {
	// allowed is nil if all tools are.
	allowed, blocked                   []agent.Pattern
	allowedArguments, blockedArguments []argumentList
}

type argumentList struct {
	tool  agent.Pattern
	names []agent.Pattern
}

// argumentLists reads a list for all tools, or a table of lists by tool.
func argumentLists(t table, key string) (all []argumentList) {
	if _, byTool := t.values[key].(map[string]any); !byTool {
		if names := t.names(key, t.argument); names != nil {
			all = append(all, argumentList{names: names})
		}
		return all
	}
	t = t.table(key)
	for _, tool := range t.keys() {
		all = append(all, argumentList{t.tool(tool, tool), t.names(tool, t.argument)})
	}
	return all
}

func (l lists) judge(_ context.Context, c *interception.Call) ([]interception.Action, error) {
	refuse := func(format string, args ...any) ([]interception.Action, error) {
		return []interception.Action{interception.ToolMessage{ID: c.ID, Content: trace.Text(fmt.Sprintf(format, args...)), IsError: true}}, nil
	}
	names := c.Names()
	isTool := func(p agent.Pattern) bool { return p.Match(names...) }
	if l.allowed != nil && !slices.ContainsFunc(l.allowed, isTool) || slices.ContainsFunc(l.blocked, isTool) {
		return refuse("The tool %s is not allowed.", c.Name)
	}
	for _, name := range slices.Sorted(maps.Keys(c.Arguments())) {
		applies := func(list argumentList) bool { return isTool(list.tool) }
		holds := func(list argumentList) bool {
			return applies(list) && slices.ContainsFunc(list.names, func(p agent.Pattern) bool { return p.Match(name) })
		}
		unlisted := slices.ContainsFunc(l.allowedArguments, applies) && !slices.ContainsFunc(l.allowedArguments, holds)
		if unlisted || slices.ContainsFunc(l.blockedArguments, holds) {
			return refuse("The argument %s of %s is not allowed.", name, c.Name)
		}
	}
	return nil, nil
}
