package agent

import (
	"strings"
	"testing"
)

func TestPatternsMatchWholeNames(t *testing.T) {
	tools := strings.Fields("Bash exec_command Edit EditX edit Read mcp__git__push")
	for text, want := range map[string]string{
		" * ":                       strings.Join(tools, " "),
		"Edit|Write":                "Edit edit",
		"Write":                     "edit", // which also creates files
		"Bash | mcp__.*":            "Bash exec_command mcp__git__push",
		"Read, mcp__.*__(push|tag)": "Read mcp__git__push",
		"(?i)grep|READ|":            "Read",
		"^Re[a|,]{1,2}d$":           "Read",
	} {
		p, err := CompileTool(text, func(warning string) { t.Errorf("%q: %s", text, warning) })
		var got []string
		for _, name := range tools {
			if p.Match(Known.Names(name, "")...) {
				got = append(got, name)
			}
		}
		if err != nil || strings.Join(got, " ") != want {
			t.Errorf("%q matches %q, with error %v; want %s", text, got, err, want)
		}
	}
}

func TestNoMistypedToolPassesInSilence(t *testing.T) {
	for text, want := range map[string]string{
		"READ":          `error: "READ" matches no tool; write "Read"`,
		"Edit|Bash.":    `error: "Bash." matches no tool; write "Bash"`,
		"Ｂash":          `error: "\uff22ash" matches no tool`,
		"Bash(rm *)":    `error: "Bash(rm *)" matches no tool: it is matched against the name only`,
		"mcp__*|Edit":   `error: "mcp__*" is a regular expression, not a wildcard; write "mcp__.*"`,
		"^mcp__":        `error: "^mcp__" must match a tool's whole name; write "mcp__.*"`,
		"|":             "error: it names nothing",
		"Edit|Wirte":    `warning: "Wirte" matches no known tool`,
		"mcp__git":      `warning: "mcp__git"`,
		"peek":          `warning: "peek"`,
		"Task(?:Abort)": `warning: "Task(?:Abort)"`,
	} {
		got := ""
		if _, err := CompileTool(text, func(warning string) { got = "warning: " + warning }); err != nil {
			got = "error: " + err.Error()
		}
		if !strings.HasPrefix(got, want) {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}
