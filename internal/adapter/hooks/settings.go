package hooks

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/oneshot"
	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

var claudePoints = map[string]point{
	"SessionStart": onSessionStart, "UserPromptSubmit": onPrompt, "PreToolUse": beforeTool,
	"PostToolUse": afterTool(false), "PostToolUseFailure": afterTool(true),
	"SubagentStart": onSubagentStart, "SubagentStop": onStop(trace.Subagent),
	"Stop": onStop(trace.Main), "SessionEnd": onSessionEnd,
}

// unseen lists events of Claude Code that never cross a proxy. Hooks for them
// are skipped; any other name is taken for a typo.
var unseen = []string{
	"ConfigChange", "CwdChanged", "Elicitation", "ElicitationResult", "FileChanged", "InstructionsLoaded", "MessageDisplay",
	"Notification", "PermissionDenied", "PermissionRequest", "PostCompact", "PostToolBatch", "PreCompact", "Setup",
	"StopFailure", "TaskCompleted", "TaskCreated", "TeammateIdle", "UserPromptExpansion", "WorktreeCreate", "WorktreeRemove",
}

// Options is what the hooks of a file are run with.
type Options struct {
	Env []string
	// Header is sent with every HTTP hook.
	Header http.Header
	// Log gets what hooks print, and Warn what in the file may have no effect.
	Log  io.Writer
	Warn func(string)
	// Secret is told each value that a header takes from Env.
	Secret func(string)
}

type handler struct {
	Type           string            `json:"type"`
	Command        string            `json:"command"`
	Args           []string          `json:"args"`
	Shell          string            `json:"shell"`
	URL            string            `json:"url"`
	Headers        map[string]string `json:"headers"`
	AllowedEnvVars []string          `json:"allowedEnvVars"`
	Timeout        float64           `json:"timeout"`
	OnFailure      string            `json:"onFailure"`
	Async          bool              `json:"async"`
	If             string            `json:"if"`
	// These two change nothing here.
	StatusMessage string `json:"statusMessage"`
	Once          bool   `json:"once"`
}

// Claude reads a settings file of Claude Code, or just its "hooks" object, and
// returns an interceptor for each hook.
func Claude(file string, text []byte, opts Options) ([]interception.Interceptor, error) {
	// encoding/json would keep only the last of two lists for one event.
	_, err := rawjson.Parse(text)
	if syntax, ok := errors.AsType[*rawjson.SyntaxError](err); ok {
		return nil, fmt.Errorf("%s:%d: %s", file, 1+bytes.Count(text[:min(len(text), syntax.Offset)], []byte("\n")), syntax.Reason)
	}
	warn := opts.Warn
	opts.Warn = func(text string) { warn(file + ": " + text) }
	var events map[string]json.RawMessage
	if json.Unmarshal(text, &events) != nil {
		return nil, fmt.Errorf(`%s: want a JSON object, such as {"hooks": {"PreToolUse": [...]}}`, file)
	}
	if inner, ok := events["hooks"]; ok {
		for name := range events {
			if claudePoints[name] != nil {
				return nil, fmt.Errorf(`%s: %s stands beside "hooks"; move it inside`, file, name)
			}
		}
		var permissions struct{ Deny, Ask []string }
		if json.Unmarshal(events["permissions"], &permissions) == nil && len(permissions.Deny)+len(permissions.Ask) > 0 {
			opts.Warn(`its "permissions" are not in force, only its hooks; write those rules as a policy file`)
		}
		if events = nil; json.Unmarshal(inner, &events) != nil {
			return nil, fmt.Errorf(`%s: "hooks" must be an object with a key for each event`, file)
		}
	}
	project, err := projectOf(file)
	if err != nil {
		return nil, err
	}
	var all []interception.Interceptor
	for _, event := range slices.Sorted(maps.Keys(events)) {
		if slices.Contains(unseen, event) {
			opts.Warn(fmt.Sprintf("skipping the %s hooks: that event does not cross the proxy", event))
			continue
		}
		found, err := readEvent(event, events[event], project, opts)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		for _, in := range found {
			in.Name = filepath.Base(file) + ":" + event
			all = append(all, in)
		}
	}
	if all == nil {
		return nil, fmt.Errorf("%s: it has no hook that interpose can run", file)
	}
	return all, nil
}

// projectOf returns the folder in which a file's hooks run. It is never the
// workspace, where the policy could rewrite a script that runs outside its sandbox.
func projectOf(file string) (string, error) {
	dir, err := filepath.Abs(filepath.Dir(file))
	if filepath.Base(dir) == ".claude" {
		dir = filepath.Dir(dir)
	}
	return dir, err
}

func readEvent(event string, raw json.RawMessage, project string, opts Options) (all []interception.Interceptor, _ error) {
	if claudePoints[event] == nil {
		return nil, fmt.Errorf("unknown event %q; the events are %s", event, strings.Join(slices.Sorted(maps.Keys(claudePoints)), ", "))
	}
	var groups []struct {
		Matcher     string            `json:"matcher"`
		Hooks       []json.RawMessage `json:"hooks"`
		Description string            `json:"description"`
	}
	if err := strict(raw, &groups); err != nil {
		return nil, fmt.Errorf(`%s: %w; want [{"matcher": ..., "hooks": [...]}]`, event, err)
	}
	for i, group := range groups {
		matcher, err := readMatcher(event, group.Matcher, func(doubt string) { opts.Warn(fmt.Sprintf("%s[%d].matcher: %s", event, i, doubt)) })
		if err != nil {
			return nil, fmt.Errorf("%s[%d].matcher: %w", event, i, err)
		}
		if group.Hooks == nil {
			return nil, fmt.Errorf(`%s[%d]: it has no "hooks"`, event, i)
		}
		for j, raw := range group.Hooks {
			in, err := readHandler(claudeHook{event: event, matcher: matcher, project: project, log: opts.Log}, raw, opts)
			if err != nil {
				return nil, fmt.Errorf("%s[%d].hooks[%d]: %w", event, i, j, err)
			}
			all = append(all, in)
		}
	}
	return all, nil
}

// occasions has all that a matcher is ever put to, for the events where that is fixed.
var occasions = map[string][]string{"SessionStart": {"startup", "compact"}, "SessionEnd": {"other"}}

func readMatcher(event, text string, warn func(string)) (agent.Pattern, error) {
	if strings.Contains(event, "ToolUse") {
		return agent.CompileTool(text, warn)
	}
	matcher, err := agent.CompilePattern(text)
	if names := occasions[event]; err == nil && names != nil && !matcher.Match(names...) {
		warn(fmt.Sprintf("%q never matches: in a rollout there is only %s", text, strings.Join(names, " or ")))
	}
	return matcher, err
}

func strict(raw []byte, v any) error {
	dec := json.NewDecoder(bytes.NewReader(raw))
	dec.DisallowUnknownFields()
	err := dec.Decode(v)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return errors.New(strings.TrimSpace(wrong.Field + " cannot be a JSON " + wrong.Value))
	} else if err != nil {
		return errors.New(strings.TrimPrefix(err.Error(), "json: "))
	}
	return nil
}

func readHandler(c claudeHook, raw []byte, opts Options) (in interception.Interceptor, _ error) {
	var h handler
	err := strict(raw, &h)
	switch {
	case h.Type != "command" && h.Type != "http" && (err == nil || h.Type != ""):
		return in, fmt.Errorf(`the type %q is not supported; use "command" or "http"`, h.Type)
	case err != nil:
		return in, err
	case h.If != "":
		return in, errors.New(`"if" is not supported; test the input in the hook itself`)
	case h.Timeout < 0 || h.Timeout > 1e9:
		return in, errors.New("timeout must be a number of seconds above 0")
	case h.Type == "http":
		c.call, err = oneshot.HTTP(h.URL, h.header(opts))
	default:
		c.call, err = h.command(c.project, opts)
	}
	if err != nil {
		return in, err
	}
	c.plainText, c.async = h.Type == "command", h.Async
	var once sync.Once
	c.warn = func(err error) {
		once.Do(func() { opts.Warn(fmt.Sprintf("a %s hook's answer is ignored in part: %v", c.event, err)) })
	}
	in = claudePoints[c.event](c.run)
	in.Timeout = time.Duration(h.Timeout * float64(time.Second))
	switch {
	case h.Async || h.OnFailure == "continue":
		in.OnFailure = interception.Ignore
	case h.OnFailure == "block":
		in.OnFailure = interception.Block
	case h.OnFailure != "":
		return in, fmt.Errorf(`onFailure is %q; use "block" or "continue", or leave it out to fail the rollout`, h.OnFailure)
	}
	return in, nil
}

func (h handler) command(project string, opts Options) (oneshot.Func, error) {
	if strings.TrimSpace(h.Command) == "" {
		return nil, errors.New(`a command hook needs a "command"`)
	}
	if h.Shell != "" && h.Shell != "bash" {
		return nil, fmt.Errorf("the shell %q is not supported", h.Shell)
	}
	plugin := project
	if filepath.Base(project) == "hooks" {
		plugin = filepath.Dir(project)
	}
	argv := []string{"bash", "-c", h.Command}
	if h.Args != nil {
		argv = append([]string{h.Command}, h.Args...)
		for i := range argv {
			argv[i] = strings.NewReplacer("${CLAUDE_PROJECT_DIR}", project, "${CLAUDE_PLUGIN_ROOT}", plugin).Replace(argv[i])
		}
	} else if _, err := exec.LookPath("bash"); err != nil {
		argv[0] = "sh"
	}
	env := append(slices.Clip(opts.Env), "CLAUDE_PROJECT_DIR="+project, "CLAUDE_PLUGIN_ROOT="+plugin)
	return oneshot.Command(argv, project, env, opts.Log), nil
}

// header fills in the variables that the hook lists; any other is empty.
func (h handler) header(opts Options) http.Header {
	header := http.Header{}
	maps.Copy(header, opts.Header)
	for name, value := range h.Headers {
		header.Set(name, os.Expand(value, func(variable string) string {
			for _, entry := range opts.Env {
				if value, ok := strings.CutPrefix(entry, variable+"="); ok && slices.Contains(h.AllowedEnvVars, variable) {
					opts.Secret(value)
					return value
				}
			}
			return ""
		}))
	}
	return header
}
