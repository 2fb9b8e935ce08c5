package agent

import (
	"encoding/json"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// Claude is Claude Code, also as the Claude Agent SDK carries it.
var Claude = &Profile{
	Name:    "claude",
	Headers: []string{"X-Claude-Code-Session-Id", "X-Claude-Code-Agent-Id", "X-Claude-Code-Request-Class"},
	start:   startClaude,
	takes:   []option{ownProgram, mcpServers, contextWindow},

	TakesSkills: true,
	FreshShell:  "Bash",
	OwnFiles:    []string{"/tmp/claude-*"},

	Enforce: "hook-once-seen",
	Hook:    claudeHook,
	// A command can print the tag, but its result is an error only when it
	// fails, and then it starts with the exit code.
	refusal: func(text string, isError bool) bool { return isError && strings.HasPrefix(text, "<tool_use_error>") },

	tools: Tools{
		Shells: map[string]string{"Bash": "command"},
		Writes: []FileTool{
			{Tool: "Write", Path: "file_path", Content: "content"},
			{Tool: "Edit", Path: "file_path", Old: "old_string", New: "new_string"},
			{Tool: "MultiEdit", Path: "file_path", Each: "edits", Old: "old_string", New: "new_string"},
			{Tool: "NotebookEdit", Path: "notebook_path", New: "new_source"},
		},
		Aliases: map[string]string{
			"Write": "Write", "Edit": "Edit", "MultiEdit": "MultiEdit", "NotebookEdit": "NotebookEdit",
			"Monitor": "Bash", "PowerShell": "Bash", "Agent": "Task", "Task": "Agent",
		},
		Others: strings.Fields(`
			AskUserQuestion BashOutput EnterPlanMode ExitPlanMode Glob Grep KillShell LS NotebookRead Read Skill TaskCreate TaskGet
			TaskList TaskOutput TaskStop TaskUpdate TodoWrite ToolSearch WebFetch WebSearch`),
	},

	label:          claudeLabel,
	summaryPrompts: []string{"CRITICAL: Respond with TEXT ONLY"},

	History: conversation.Habits{SendsResults: true, AppendsToSentMessages: true},
	// It takes "path" for "file_path", and runs Agent for a call to Task.
	Wire: dialect.Habits{AltersRefusedRequests: true, TakesAliases: true, FormerTools: []string{"Task"}},

	givenNames: []givenName{{given: regexp.MustCompile(`(?m)^agentId: ([0-9a-f-]{16,})`)}},
	incidental: regexp.MustCompile(`(?m)^<usage>subagent_tokens: [^<]*</usage>$`),
}

// claudeHook shows a call as the model would write it, and takes any change.
var claudeHook = &Hook{
	Name:     "claude-code",
	toolCall: func(name string, input json.RawMessage) (string, json.RawMessage) { return name, input },
	input:    func(_ event, _ string, changed json.RawMessage) (json.RawMessage, error) { return changed, nil },
}

func claudeLabel(h http.Header) conversation.Label {
	label := conversation.Label{Agent: h.Get("X-Claude-Code-Agent-Id")}
	class := trace.Branch(h.Get("X-Claude-Code-Request-Class"))
	if slices.Contains(declarable, class) {
		label.Declared = class
	}
	return label
}
