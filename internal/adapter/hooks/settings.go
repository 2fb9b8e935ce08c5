package hooks

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"strings"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

var claudePoints = map[string]point{
	"SessionStart": onSessionStart, "UserPromptSubmit": onPrompt, "PreToolUse": beforeTool,
	"PostToolUse": afterTool(false), "PostToolUseFailure": afterTool(true),
	"SubagentStart": onSubagentStart, "SubagentStop": onStop(trace.Subagent),
	"Stop": onStop(trace.Main), "SessionEnd": onSessionEnd,
	"PostToolBatch": afterBatch, "PreCompact": beforeCompaction, "PostCompact": afterCompaction,
}

// cannotBlock lists those of claudePoints whose hooks guard nothing.
var cannotBlock = []string{"SessionStart", "SessionEnd", "SubagentStart", "PostCompact"}

// unseen lists the other events of Claude Code, which never cross a proxy. Hooks for
// them are skipped; any other name is taken for a typo.
var unseen = []string{
	"ConfigChange", "CwdChanged", "DirectoryAdded", "Elicitation", "ElicitationResult", "FileChanged", "InstructionsLoaded",
	"Interrupt", "MessageDisplay", "Notification", "PermissionDenied", "PermissionRequest", "PostModelSwitch", "PreModelSwitch",
	"PreSkillShellCommand", "Setup", "StopFailure", "TaskCompleted", "TaskCreated", "TeammateIdle", "UserPromptExpansion",
	"WorktreeCreate", "WorktreeRemove",
}

func isAboutCall(event string) bool { return strings.Contains(event, "ToolUse") }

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
		opts.Env = applySettings(text, opts)
		if events = nil; json.Unmarshal(inner, &events) != nil {
			return nil, fmt.Errorf(`%s: "hooks" must be an object with a key for each event`, file)
		}
	}
	project, err := projectOf(file)
	if err != nil {
		return nil, err
	}
	var all []interception.Interceptor
	listed := 0
	for _, event := range slices.Sorted(maps.Keys(events)) {
		var groups []json.RawMessage
		_ = json.Unmarshal(events[event], &groups) // readEvent reports what is wrong with it
		listed += len(groups)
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
	if listed == 0 {
		return nil, fmt.Errorf("%s: it has no hook that interpose can run", file)
	}
	if all == nil {
		opts.Warn("none of its hooks can run here, so it guards nothing")
	}
	return all, nil
}

// applySettings reads the settings that bear on hooks, and returns their environment.
func applySettings(text []byte, opts Options) (env []string) {
	var settings struct {
		Permissions     struct{ Deny, Ask []string }
		DisableAllHooks bool
		Env             map[string]any
	}
	_ = json.Unmarshal(text, &settings) // what has another form is not for us
	if len(settings.Permissions.Deny)+len(settings.Permissions.Ask) > 0 {
		opts.Warn(`its "permissions" are not in force, only its hooks; write those rules as a policy file`)
	}
	if settings.DisableAllHooks {
		opts.Warn(`its hooks are in force in spite of "disableAllHooks", since it was named as an interceptor`)
	}
	env = slices.Clone(opts.Env)
	for name, value := range settings.Env {
		env = append(env, fmt.Sprint(name, "=", value))
	}
	return env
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
	const want = `want [{"matcher": ..., "hooks": [...]}]`
	var groups []json.RawMessage
	if json.Unmarshal(raw, &groups) != nil {
		return nil, fmt.Errorf("%s: it is no list; %s", event, want)
	}
	for i, raw := range groups {
		at := fmt.Sprintf("%s[%d]", event, i)
		var group struct {
			Matcher     string            `json:"matcher"`
			Hooks       []json.RawMessage `json:"hooks"`
			Description string            `json:"description"`
		}
		if err := strict(raw, &group); err != nil && group.Hooks == nil {
			return nil, fmt.Errorf("%s: %w; %s", event, err, want)
		}
		if err := decode(raw, &group, opts.at(at).Warn); err != nil {
			return nil, fmt.Errorf("%s: %w; %s", event, err, want)
		}
		matcher, err := readMatcher(event, group.Matcher, opts.at(at+".matcher").Warn)
		if err != nil {
			return nil, fmt.Errorf("%s.matcher: %w", at, err)
		}
		if group.Hooks == nil {
			return nil, fmt.Errorf(`%s: it has no "hooks"`, at)
		}
		for j, raw := range group.Hooks {
			at := fmt.Sprintf("%s.hooks[%d]", at, j)
			in, err := readHandler(claudeHook{event: event, matcher: matcher, project: project, log: opts.Log}, raw, opts.at(at))
			switch {
			case err == nil:
				all = append(all, in)
			case maySkip(event, raw, err):
				opts.Warn(fmt.Sprintf("skipping %s, which blocks nothing: %v", at, err))
			default:
				return nil, fmt.Errorf("%s: %w", at, err)
			}
		}
	}
	return all, nil
}

// maySkip reports whether a hook that cannot be run is a sound one that could not have blocked anything.
func maySkip(event string, raw json.RawMessage, err error) bool {
	var hook struct{ Async bool }
	_ = json.Unmarshal(raw, &hook) // if it is no object, it is not sound
	_, isSound := errors.AsType[unsupported](err)
	return errors.Is(err, errNeverRuns) || isSound && (hook.Async || slices.Contains(cannotBlock, event))
}

// at returns options whose warnings name this place in the file.
func (o Options) at(place string) Options {
	warn := o.Warn
	o.Warn = func(text string) { warn(place + ": " + text) }
	return o
}

// occasions has all that a matcher is ever put to, for the events where that is fixed.
var occasions = map[string][]string{"SessionStart": {"startup", "compact"}, "SessionEnd": {"other"}, "PreCompact": {"auto"}, "PostCompact": {"auto"}}

func readMatcher(event, text string, warn func(string)) (agent.Pattern, error) {
	if isAboutCall(event) {
		return agent.CompileTool(text, warn)
	}
	matcher, err := agent.CompilePattern(text)
	if names := occasions[event]; err == nil && names != nil && !matcher.Match(names...) {
		warn(fmt.Sprintf("%q never matches: in a rollout there is only %s", text, strings.Join(names, " or ")))
	}
	return matcher, err
}

// decode reads an object into v. A key that v lacks is only a warning, as Claude Code ignores it.
func decode(raw json.RawMessage, v any, warn func(string)) error {
	var members map[string]json.RawMessage
	if json.Unmarshal(raw, &members) != nil {
		return errors.New("it is not a JSON object")
	}
	for _, key := range slices.Sorted(maps.Keys(members)) {
		one, _ := json.Marshal(map[string]json.RawMessage{key: members[key]}) // it was just parsed
		err := strict(one, v)
		if err != nil && !strings.HasPrefix(err.Error(), "unknown field") {
			return err
		}
		if err != nil {
			warn(fmt.Sprintf("the key %q is not one of Claude Code's, and has no effect", key))
		}
	}
	return nil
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
