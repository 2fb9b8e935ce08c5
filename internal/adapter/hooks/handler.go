package hooks

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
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
)

// handler is one entry of a group's "hooks".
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
	Rewake         bool              `json:"asyncRewake"`
	RewakeMessage  string            `json:"rewakeMessage"`
	// These are for Claude Code's terminal, or have no effect in its settings files either.
	RewakeSummary string `json:"rewakeSummary"`
	Description   string `json:"description"`
	StatusMessage string `json:"statusMessage"`
	Once          bool   `json:"once"`
}

// unsupported is the error for a hook that Claude Code can run, and interpose cannot.
type unsupported string

func (u unsupported) Error() string { return string(u) }

var errNeverRuns = errors.New(`it has "if", which holds only for a tool call, so Claude Code would never run it either`)

func readHandler(c claudeHook, raw json.RawMessage, opts Options) (in interception.Interceptor, _ error) {
	var kind struct{ Type string }
	_ = json.Unmarshal(raw, &kind) // decode reports what is wrong with it
	if slices.Contains([]string{"prompt", "agent", "mcp_tool"}, kind.Type) {
		return in, unsupported(fmt.Sprintf(`the type %q is not supported; use "command" or "http", or a Python handler, which can ask a judge`, kind.Type))
	}
	var h handler
	err := decode(raw, &h, opts.Warn)
	switch {
	case err != nil:
		return in, err
	case h.Type != "command" && h.Type != "http":
		return in, fmt.Errorf(`the type %q is not supported; use "command" or "http"`, h.Type)
	case h.Timeout < 0 || h.Timeout > 1e9:
		return in, errors.New("timeout must be a number of seconds above 0")
	case h.If != "" && !isAboutCall(c.event):
		return in, errNeverRuns
	case h.Type == "http":
		c.call, err = oneshot.HTTP(h.URL, h.header(opts))
	default:
		c.call, err = h.command(c.project, opts)
		c.source = h.source(c.project)
	}
	if err == nil && h.If != "" {
		c.condition, err = readCondition(h.If)
	}
	if err != nil {
		return in, err
	}
	c.plainText, c.async, c.rewake, c.rewakeMessage = h.Type == "command", h.Async || h.Rewake, h.Rewake, h.RewakeMessage
	var once sync.Once
	c.warn = func(err error) {
		once.Do(func() { opts.Warn(fmt.Sprintf("a %s hook's answer is ignored in part: %v", c.event, err)) })
	}
	in = claudePoints[c.event](c.run)
	in.Timeout = time.Duration(h.Timeout * float64(time.Second))
	switch {
	case c.async || h.OnFailure == "continue":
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
		return nil, unsupported(fmt.Sprintf(`the shell %q is not supported; start it from the "command"`, h.Shell))
	}
	plugin := pluginOf(project)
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

func pluginOf(project string) string {
	if filepath.Base(project) == "hooks" {
		return filepath.Dir(project)
	}
	return project
}

// maxScript is the size of the largest file that is taken for a script.
const maxScript = 1 << 20

// source returns the command, and the text of each script that it names.
func (h handler) source(project string) string {
	folders := map[string]string{"CLAUDE_PROJECT_DIR": project, "CLAUDE_PLUGIN_ROOT": pluginOf(project)}
	words := append(strings.Fields(strings.NewReplacer(`"`, "", "'", "").Replace(h.Command)), h.Args...)
	texts := slices.Clone(words)
	for _, word := range words {
		file := os.Expand(word, func(name string) string { return cmp.Or(folders[name], os.Getenv(name)) })
		if !filepath.IsAbs(file) {
			file = filepath.Join(project, file)
		}
		if info, err := os.Stat(file); err == nil && info.Mode().IsRegular() && info.Size() <= maxScript {
			script, _ := os.ReadFile(file) // the hook itself will say if it cannot be read
			texts = append(texts, string(script))
		}
	}
	return strings.Join(texts, "\n")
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
