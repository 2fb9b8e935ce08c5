package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/interpose/interpose/trace"
)

// Generic is any other agent. It gets no repairs, and is started as a command.
var Generic = &Profile{
	Name:         "command",
	start:        startCommand,
	takes:        []option{ownProgram, shellText},
	TakesHistory: true,
	Enforce:      "withhold",

	// These are of agents that have no profile here: OpenHands and Terminus-2.
	tools: Tools{
		Shells: map[string]string{"terminal": "command", "execute_bash": "command"},
		Verbs:  []string{"file_editor", "str_replace_editor", "str_replace_based_edit_tool", "task_tracker"},
		Writes: slices.Concat(
			textEditor("file_editor"), textEditor("str_replace_editor"), textEditor("str_replace_based_edit_tool"),
			[]FileTool{{Tool: "apply_patch", Patch: "patch"}},
		),
	},
	summaryPrompts: []string{
		"You are maintaining a context-aware state summary",
		"You are about to hand off your work", "You are picking up work from a previous", "The next agent has a few questions",
	},
}

// textEditor describes the editor that Anthropic published, and OpenHands has.
func textEditor(name string) []FileTool {
	return []FileTool{
		{Tool: name, Verb: "create", Path: "path", Content: "file_text"},
		{Tool: name, Verb: "str_replace", Path: "path", Old: "old_str", New: "new_str"},
		{Tool: name, Verb: "insert", Path: "path", New: "new_str"},
		{Tool: name, Verb: "insert", Path: "path", New: "insert_text"},
		{Tool: name, Verb: "undo_edit", Path: "path"},
	}
}

// command runs any program, once for each user turn.
type command struct {
	args, env []string
	// mentions reports whether the command's own text names a variable.
	mentions func(name string) bool
}

func newCommand(args, env []string) command {
	return command{args, env, func(name string) bool { return strings.Contains(strings.Join(args, " "), name) }}
}

func startCommand(_ context.Context, opts Options) (Program, error) {
	if (opts.Command == "") == (opts.Bin == "") {
		return Program{}, errors.New("the command harness needs either a program (--harness-bin) or shell text (--harness-command)")
	}
	if opts.Command != "" {
		args := append([]string{"/bin/sh", "-c", opts.Command, "sh"}, opts.Args...)
		return Program{Processes: newCommand(args, opts.Env).processes}, nil
	}
	bin, err := findProgram(opts.Bin)
	if err != nil {
		return Program{}, err
	}
	mount := bin
	if _, err := os.Stat(filepath.Join(bin, "../../pyvenv.cfg")); err == nil {
		mount = filepath.Join(bin, "../..") // A Python program needs its whole environment.
	}
	args := append([]string{bin}, opts.Args...)
	return Program{Mounts: []string{mount}, Processes: newCommand(args, opts.Env).processes}, nil
}

// maxVariable is a little below the size in bytes of Linux's largest variable.
const maxVariable = 130_000

func (h command) processes(r Rollout) ([]Process, error) {
	if len(r.History) > 0 && !h.mentions("INTERPOSE_MESSAGES") {
		return nil, errors.New("a prompt with history reaches the command harness only as $INTERPOSE_MESSAGES: name that in --harness-command")
	}
	var processes []Process
	for n, content := range r.Turns {
		messages := []trace.Message{{Role: trace.User, Content: content}}
		if n == 0 {
			messages = slices.Concat(r.History, messages)
		}
		if r.System != "" {
			messages = slices.Insert(messages, 0, trace.Message{Role: trace.System, Content: trace.Text(r.System)})
		}
		data, err := json.Marshal(messages)
		if err != nil {
			return nil, err
		}
		const file = "interpose-messages.json"
		env := slices.Concat(h.env, r.access(), []string{
			"OPENAI_BASE_URL=" + r.URL + "/v1", "OPENAI_API_BASE=" + r.URL + "/v1", "OPENAI_API_KEY=" + r.Key,
			"ANTHROPIC_BASE_URL=" + r.URL, "ANTHROPIC_API_KEY=" + r.Key,
			"INTERPOSE_MODEL=" + r.model(), fmt.Sprint("INTERPOSE_TURN=", n+1), "INTERPOSE_MESSAGES=" + path.Join(r.Home, file),
		})
		for _, pair := range []string{"INTERPOSE_PROMPT=" + content.Text(), "INTERPOSE_SYSTEM=" + r.System} {
			name, _, _ := strings.Cut(pair, "=")
			switch {
			case len(pair) <= maxVariable && !strings.Contains(pair, "\x00"):
				env = append(env, pair)
			case h.mentions(name):
				return nil, fmt.Errorf("the text for $%s is over %d bytes or holds a NUL; read stdin or $INTERPOSE_MESSAGES instead", name, maxVariable)
			}
		}
		processes = append(processes, Process{Args: h.args, Env: env, Stdin: []byte(content.Text()), Files: map[string][]byte{file: data}})
	}
	return processes, nil
}
