package agent

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"

	"github.com/interpose/interpose/internal/mcpsse"
)

var codexCLI = product{
	name: "codex", npm: "@openai/codex", tested: "0.177.3", history: "sessions",
	broken: func() map[string]string {
		versions := map[string]string{}
		for minor := 140; minor <= 147; minor++ {
			versions[fmt.Sprint("0.", minor)] = "it cannot read the catalog of models that it is given"
		}
		return versions
	}(),
	// Codex chooses the thread's ID, and "--last" may mean a subagent. The main
	// thread's file, rollout-TIME-ID.jsonl, is the oldest.
	resume: `for f in "$history"/*/*/*/rollout-*.jsonl; do break; done; f=${f%.jsonl}; exec "$@" "${f##*T??-??-??-}" -`,
}

// codex runs Codex, one process for each user turn.
type codex struct {
	opts Options
	// models is the catalog that the program carries.
	models []codexModel
}

type codexModel struct {
	Slug         string `json:"slug"`
	ToolMode     string `json:"tool_mode"`
	Instructions string `json:"base_instructions"`
}

func startCodex(ctx context.Context, opts Options) (Program, error) {
	bin, err := codexCLI.find(opts.Bin)
	if err != nil {
		return Program{}, err
	}
	native, mount := codexNative(bin)
	program, err := codexCLI.describe(ctx, native, mount)
	if err != nil {
		return Program{}, err
	}
	h := codex{opts: opts}
	h.opts.Bin = native
	// Without the catalog, Codex treats the model as unknown and still works.
	var catalog struct{ Models []codexModel }
	if out, err := query(ctx, h.opts.Bin, "debug", "models", "--bundled"); err == nil && json.Unmarshal(out, &catalog) == nil {
		h.models = catalog.Models
	}
	program.Processes = h.processes
	return program, nil
}

// codexNative returns the program behind npm's launcher, which spares each
// rollout a Node.js process, and the path that holds all that the program needs.
func codexNative(bin string) (native, mount string) {
	if filepath.Base(bin) == "codex.js" {
		for _, folder := range []string{"../../node_modules/@openai/codex-*", "../../../codex-*", "../.."} {
			if found, _ := filepath.Glob(filepath.Join(bin, folder, "vendor/*/bin/codex")); len(found) == 1 {
				bin = found[0]
				break
			}
		}
	}
	if _, err := os.Stat(filepath.Join(bin, "../../codex-package.json")); err == nil {
		return bin, filepath.Join(bin, "../..")
	}
	return bin, bin
}

func (h codex) processes(r Rollout) ([]Process, error) {
	var processes []Process
	for n, content := range r.Turns {
		t := codexCLI.newTurn(r, n)
		config, err := toml.Marshal(h.config(r, t))
		if err != nil {
			return nil, err
		}
		t.file("config.toml", config)

		if r.Skills != "" {
			t.copySkills(r.Skills, "skills")
		}
		t.arg(h.opts.Bin, "exec")
		t.arg(h.opts.Args...)
		if n > 0 {
			t.arg("resume")
		}
		for i, part := range content {
			if part.IsText() {
				continue
			}
			_, data, err := codexCLI.image(part)
			if err != nil {
				return nil, err
			}
			t.arg("--image=" + t.file(fmt.Sprintf("image-%d", i), data))
		}
		// Codex's own sandbox and approvals are off: interpose has those jobs.
		t.arg("--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox")
		t.Stdin = []byte(content.Text())
		t.Env = slices.Concat([]string{fmt.Sprint("INTERPOSE_HOOK_TIMEOUT=", hold-time.Minute)}, h.opts.Env, r.access(), []string{"CODEX_HOME=" + t.path("")})
		processes = append(processes, t.Process)
	}
	return processes, nil
}

// codexFeaturesOff lists what calls out, runs a daemon or adds messages of its
// own. Two matter more: with a terminal, write_stdin could start commands that no
// hook sees, and a shell snapshot is a file that every command runs first.
var codexFeaturesOff = []string{
	"plugins", "remote_plugin", "apps", "daemon_auto_start", "daemon_updates", "goals", "model_catalog_lookup",
	"command_sessions_world_state", "unbounded_connection_retries", "unified_exec_tty", "shell_snapshot",
	"skill_mcp_dependency_install",
}

func (h codex) config(r Rollout, t *turn) object {
	features := object{}
	for _, name := range codexFeaturesOff {
		features[name] = false
	}
	config := object{
		"model": r.model(), "model_provider": "interpose",
		"model_providers": object{"interpose": object{
			"name": "interpose", "base_url": r.URL + "/v1", "env_key": "INTERPOSE_API_KEY", "wire_api": "responses",
			"supports_websockets": false, "stream_idle_timeout_ms": hold.Milliseconds(),
			// Codex does not mark a retry, so it would be sampled again. The server retries for it.
			"request_max_retries": 0, "stream_max_retries": 0,
		}},
		// Nothing in the workspace's .codex folder is read.
		"projects":                 object{r.Workspace: object{"trust_level": "untrusted"}},
		"shell_environment_policy": object{"exclude": []string{"INTERPOSE_URL", "INTERPOSE_API_KEY", "INTERPOSE_HOOK_TIMEOUT"}},
		"allow_login_shell":        false,

		"features": features, "web_search": "disabled", "check_for_update_on_startup": false,
		"analytics": object{"enabled": false}, "feedback": object{"enabled": false},
		"include_permissions_instructions": false,
		"skills":                           object{"include_instructions": r.Skills != "", "bundled": object{"enabled": false}},
		"tools":                            object{"experimental_request_user_input": object{"enabled": false}},
	}
	if catalog := h.catalog(r.model()); catalog != nil {
		config["model_catalog_json"] = t.file("catalog.json", catalog)
	}
	if r.System != "" {
		config["model_instructions_file"] = t.file("system.md", []byte(r.System))
	}
	if h.opts.ContextWindow > 0 {
		config["model_context_window"] = h.opts.ContextWindow
	}
	if servers := r.servers(h.opts); len(servers) > 0 {
		config["mcp_servers"] = codexMCP(servers, r.Self)
	}
	if r.Hooks {
		config["hooks"] = codexHooks(r.Self, t.path("config.toml"))
	}
	return config
}

// codexHooks returns the hooks for a settings file, each with the hash by which
// Codex trusts it. The flag that trusts all hooks will not do: a subagent would
// also run those that a tool has put into hooks.json, and they can change a call.
func codexHooks(self, file string) object {
	command := fmt.Sprintf("'%s' hook", strings.ReplaceAll(self, "'", `'\''`))
	trusted := object{}
	hooks := object{"state": trusted}
	for event, name := range map[string]string{"PreToolUse": "pre_tool_use", "PostToolUse": "post_tool_use"} {
		var groups []object
		// add installs a handler, which Codex trusts if it hashes the same as hashed.
		add := func(handler, hashed object) {
			trusted[fmt.Sprintf("%s:%s:%d:0", file, name, len(groups))] = object{"trusted_hash": codexHash(name, hashed)}
			groups = append(groups, object{"hooks": []object{handler}})
		}
		plain := object{"type": "command", "command": command, "timeout": int(hold.Seconds()), "async": false}
		if event == "PostToolUse" { // onFailure would only swap the result, which is judged anyway, for an error
			add(plain, plain)
		} else {
			add(withKey(plain, "onFailure", "block"), withKey(plain, "onFailure", "block"))
			// A Codex that does not know onFailure leaves it out of the hash. So each version trusts one of
			// the two, and skips the other. In this one the shell turns a failure into a denial.
			older := withKey(plain, "command", command+` || { echo 'The call could not be checked.' >&2; exit 2; }`)
			add(withKey(older, "onFailure", "block"), older)
		}
		hooks[event] = groups
	}
	return hooks
}

func withKey(o object, key string, value any) object { return merged(o, object{key: value}) }

func codexHash(event string, handler object) string {
	canonical, _ := encode(object{"event_name": event, "hooks": []object{handler}}) // Plain values always encode.
	return fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(canonical)))
}

// catalog describes a model that Codex does not know, which it would otherwise
// offer no apply_patch. The instructions are Codex's own, for ordinary tool calls.
func (h codex) catalog(model string) []byte {
	like := slices.IndexFunc(h.models, func(m codexModel) bool { return m.ToolMode == "" && m.Instructions != "" })
	if like < 0 || slices.ContainsFunc(h.models, func(m codexModel) bool { return m.Slug == model }) {
		return nil
	}
	data, _ := json.Marshal(object{"models": []object{{ // Plain values always encode.
		"slug": model, "display_name": model, "base_instructions": h.models[like].Instructions,
		"shell_type": "unified_exec", "apply_patch_tool_type": "freeform", "input_modalities": []string{"text", "image"},
		"context_window": 272_000, "truncation_policy": object{"mode": "tokens", "limit": 10_000},
		"visibility": "list", "supported_in_api": true, "priority": 1, "support_verbosity": false,
		"supported_reasoning_levels": []string{}, "experimental_supported_tools": []string{},
	}}})
	return data
}

func codexMCP(servers map[string]MCPServer, self string) object {
	type entry struct {
		Command string            `toml:"command,omitempty"`
		Args    []string          `toml:"args,omitempty"`
		Env     map[string]string `toml:"env,omitempty"`
		Passed  []string          `toml:"env_vars,omitempty"`
		URL     string            `toml:"url,omitempty"`
		Headers map[string]string `toml:"http_headers,omitempty"`
		// Required makes a server that does not start a failure, and not a rollout without its tools.
		Required bool `toml:"required"`
		Timeout  int  `toml:"startup_timeout_sec"`
	}
	entries := object{}
	for name, s := range servers {
		e := entry{Command: s.Command, Args: s.Args, Env: s.Env, URL: s.URL, Headers: s.Headers}
		if s.Type == "sse" { // Codex does not speak it, so it gets a bridge
			headers, _ := json.Marshal(s.Headers) // Strings always encode.
			e = entry{
				Command: self, Args: []string{"mcp-sse", s.URL}, Env: map[string]string{mcpsse.HeadersVariable: string(headers)},
				Passed: []string{"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"},
			}
		}
		e.Required, e.Timeout = true, 120
		entries[name] = e
	}
	return entries
}
