package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/interpose/interpose/trace"
)

var claudeCode = product{name: "claude", npm: "@anthropic-ai/claude-code", tested: "2.1.358", history: "projects", resume: `exec "$@"`}

// claude runs Claude Code, one process for each user turn.
type claude struct{ opts Options }

func startClaude(ctx context.Context, opts Options) (Program, error) {
	bin, err := claudeCode.find(opts.Bin)
	if err != nil {
		return Program{}, err
	}
	opts.Bin = bin
	program, err := claudeCode.describe(ctx, bin, bin)
	program.Processes = claude{opts}.processes
	return program, err
}

// claudeEnv holds defaults that the user may override. Some are undocumented, so
// none is needed for an exact trace or for a block to hold.
var claudeEnv = []string{
	"IS_SANDBOX=1", // Without it, root may not skip permission prompts.
	"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1", "DISABLE_TELEMETRY=1", "DISABLE_AUTOUPDATER=1", "DISABLE_ERROR_REPORTING=1",
	"CLAUDE_CODE_DISABLE_AUTO_MEMORY=1", "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS=1",

	// These keep the prompt's prefix, and the list of tools, the same on each turn.
	"CLAUDE_CODE_ATTRIBUTION_HEADER=0", "CLAUDE_CODE_TOTAL_TOKENS_REMINDER=off", "ENABLE_TOOL_SEARCH=false",
	// A command that timed out would go on, and keep the agent from exiting.
	"CLAUDE_CODE_DISABLE_BACKGROUND_TASKS=1",
	// These mark subagents, compaction and retries, and make a retry the same request.
	"CLAUDE_CODE_GATEWAY_HINT_HEADERS=1", "CLAUDE_CODE_RETRY_GROUP_HEADER=1", "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK=1",

	"API_FORCE_IDLE_TIMEOUT=0",
	fmt.Sprint("API_TIMEOUT_MS=", hold.Milliseconds()),
	fmt.Sprint("CLAUDE_STREAM_IDLE_TIMEOUT_MS=", hold.Milliseconds()),
	fmt.Sprint("CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS=", hold.Milliseconds()),
	fmt.Sprint("CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS=", hold.Milliseconds()),
}

// claudeTools leaves out those that need a person, a clock or Anthropic's servers.
const claudeTools = "Agent,Bash,Edit,Read,Write"

func (h claude) processes(r Rollout) ([]Process, error) {
	session := uuid.NewString()
	var processes []Process
	for n, content := range r.Turns {
		t := claudeCode.newTurn(r, n)
		var err error
		if t.Stdin, err = claudeMessage(content); err != nil {
			return nil, err
		}
		// Settings are given inline and no others are read, so no file can change them.
		t.arg(h.opts.Bin, "--print", "--input-format", "stream-json", "--output-format", "stream-json", "--verbose",
			"--model", r.model(), "--permission-mode", "bypassPermissions",
			"--setting-sources", "", "--settings", string(claudeSettings(r)), "--strict-mcp-config")
		if n == 0 {
			t.arg("--session-id", session)
		} else {
			t.arg("--resume", session)
		}
		tools := claudeTools
		if r.Skills == "" {
			t.arg("--disable-slash-commands")
		} else { // As a plugin, since the user's own skills come only with the user's settings file.
			t.copySkills(r.Skills, "task/skills")
			t.arg("--plugin-dir", t.path("task"))
			tools += ",Skill"
		}
		if !slices.ContainsFunc(h.opts.Args, func(arg string) bool { return strings.HasPrefix(arg, "--tools") }) {
			t.arg("--tools=" + tools)
		}
		if r.System != "" {
			t.arg("--system-prompt-file", t.file("system.md", []byte(r.System)))
		}
		if servers := r.servers(h.opts); len(servers) > 0 {
			t.arg("--mcp-config=" + t.file("mcp.json", claudeMCP(servers)))
		}
		t.arg(h.opts.Args...)

		t.Env = slices.Clone(claudeEnv)
		if h.opts.ContextWindow > 0 {
			t.Env = append(t.Env, fmt.Sprint("CLAUDE_CODE_MAX_CONTEXT_TOKENS=", h.opts.ContextWindow))
		}
		t.Env = slices.Concat(t.Env, h.opts.Env, r.access(), []string{
			"ANTHROPIC_BASE_URL=" + r.URL, "ANTHROPIC_API_KEY=" + r.Key, "CLAUDE_CONFIG_DIR=" + t.path(""),
			// This runs before each command, so that a plain "env" puts no key in the trace.
			"CLAUDE_ENV_FILE=" + t.file("env.sh", []byte("unset ANTHROPIC_BASE_URL ANTHROPIC_API_KEY INTERPOSE_URL INTERPOSE_API_KEY\n")),
		})
		processes = append(processes, t.Process)
	}
	return processes, nil
}

func claudeMessage(content trace.Content) ([]byte, error) {
	var blocks []object
	for _, part := range content {
		if part.IsText() {
			blocks = append(blocks, object{"type": "text", "text": part.Text})
			continue
		}
		mediaType, data, err := claudeCode.image(part)
		if err != nil {
			return nil, err
		}
		blocks = append(blocks, object{"type": "image", "source": object{"type": "base64", "media_type": mediaType, "data": data}})
	}
	// client_composed keeps the text as text: "@path" attaches no file, and "/word" is no command.
	line, err := json.Marshal(object{"type": "user", "client_composed": true, "message": object{"role": "user", "content": blocks}})
	return append(line, '\n'), err
}

func claudeSettings(r Rollout) []byte {
	settings := object{"disableAllHooks": false, "attribution": object{"commit": "", "pr": ""}}
	if r.Skills != "" {
		settings["disableBundledSkills"] = true
	}
	if r.Hooks {
		// An HTTP hook, because a command that prints nonsense lets the tool run
		// even under "block". One wrong value here would drop the hook in silence.
		hook := []object{{"hooks": []object{{
			"type": "http", "url": r.URL + "/tool/" + claudeHook.Name,
			"headers": object{"Authorization": "Bearer $INTERPOSE_API_KEY"}, "allowedEnvVars": []string{"INTERPOSE_API_KEY"},
			"onFailure": "block", "timeout": int(hold.Seconds()),
		}}}}
		settings["hooks"] = object{"PreToolUse": hook, "PostToolUse": hook, "PostToolUseFailure": hook}
	}
	data, _ := json.Marshal(settings) // Plain values always encode.
	return data
}

func claudeMCP(servers map[string]MCPServer) []byte {
	entries := map[string]MCPServer{}
	for name, server := range servers {
		if server.URL == "" {
			server.Type = "stdio"
		} else if server.Type != "sse" {
			server.Type = "http"
		}
		entries[name] = server
	}
	data, _ := json.Marshal(object{"mcpServers": entries}) // Plain values always encode.
	return data
}
