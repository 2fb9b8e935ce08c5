package agent

import (
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// Codex is OpenAI's Codex CLI.
var Codex = &Profile{
	Name:    "codex",
	Headers: []string{"X-Codex-Turn-Metadata", "X-Codex-Window-Id", "X-Codex-Parent-Thread-Id", "X-Openai-Subagent"},
	start:   startCodex,
	takes:   []option{ownProgram, mcpServers, contextWindow},

	TakesSkills: true,
	FreshShell:  "exec_command",

	Enforce:  "hook-once-seen",
	Hook:     &Hook{Name: "codex", toolCall: codexCall, input: codexInput},
	unhooked: []string{"write_stdin", "tool_search", "exec", "wait", "list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"},
	refusal:  codexRefusal,

	tools: Tools{
		Shells: map[string]string{
			"exec_command": "cmd", "write_stdin": "chars", "shell": "command", "shell_command": "command", "local_shell": "command",
		},
		Writes: []FileTool{{Tool: "apply_patch", Patch: "input"}},
		Others: []string{"exec", "spawn_agent", "tool_search", "update_plan", "view_image", "web_search"},
	},

	label:          codexLabel,
	summaryPrompts: []string{"You are performing a CONTEXT CHECKPOINT"},

	History: conversation.Habits{SendsResults: true},

	givenNames: []givenName{
		{given: regexp.MustCompile(`(?m)^\{"agent_id":"([0-9a-f-]{16,})`)},
		// A command that is still running is named by a small number.
		{given: regexp.MustCompile(`(?m)^Process running with session ID (\d+)$`), after: `"session_id"\s*:\s*|running with session ID `},
	},
	incidental: regexp.MustCompile(`(?m)^(Chunk ID|Wall time):.*$|,"nickname":"[^"]*"\}$`),
}

// A command's output comes after a header of Codex's, so it cannot start with these.
var codexRefusals = []string{
	"unsupported call: ", "unsupported custom tool call: ", "failed to parse function arguments: ",
	"apply_patch verification failed: ", "unknown turn environment id `",
}

func codexRefusal(text string, _ bool) bool {
	return slices.ContainsFunc(codexRefusals, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}

func codexLabel(h http.Header) conversation.Label {
	var label conversation.Label
	if h.Get("X-Codex-Parent-Thread-Id") != "" {
		label.Agent = h.Get("Thread-Id")
	}
	metadata, _ := rawjson.Parse([]byte(h.Get("X-Codex-Turn-Metadata"))) // only a hint
	kind := h.Get("X-Openai-Subagent")
	switch {
	case metadata.Get("request_kind").Text() == "compaction", kind == "compact":
		label.Declared = trace.Compaction
	case kind != "" && label.Agent == "":
		label.Declared = trace.Subagent
	}
	return label
}
