package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// defaultContextWindow is what a profile's agent is told, in tokens, without --context-window.
const defaultContextWindow = 128_000

// references lists the variables that a profile's env and files can hold, as ${NAME}.
var references = []string{
	"INTERPOSE_URL", "INTERPOSE_API_KEY", "INTERPOSE_MODEL", "INTERPOSE_HOME", "INTERPOSE_CONTEXT_WINDOW", "INTERPOSE_SYSTEM_FILE",
	"OPENAI_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY",
}

// reference matches what is meant as one. Any other ${NAME} is the file's own affair.
var reference = regexp.MustCompile(`\$\{((?:INTERPOSE|OPENAI|ANTHROPIC)_\w*)\}`)

func checkReferences(text string) error {
	for _, found := range reference.FindAllStringSubmatch(text, -1) {
		if !slices.Contains(references, found[1]) {
			return fmt.Errorf("%s cannot be filled in; use one of %s", found[0], strings.Join(references, ", "))
		}
	}
	return nil
}

// fill replaces each reference by its value in env. In JSON that is escaped for a string.
func fill(text string, env []string, isJSON bool) string {
	return reference.ReplaceAllStringFunc(text, func(found string) string {
		value := ""
		for _, pair := range env {
			if rest, ok := strings.CutPrefix(pair, found[2:len(found)-1]+"="); ok {
				value = rest
			}
		}
		if !isJSON {
			return value
		}
		quoted, _ := json.Marshal(value) // Strings always encode.
		return string(quoted[1 : len(quoted)-1])
	})
}

// fileAgent runs the agent of a profile file, one process for each user turn.
type fileAgent struct {
	*file
	opts Options
	// program is what the shell function "agent" runs.
	program []string
}

func (f *file) start(ctx context.Context, opts Options) (Program, error) {
	if f.Command == "" {
		return Program{}, fmt.Errorf("%s: command: is missing, so only serve can use this profile; give the shell text that starts the agent", f.name)
	}
	h := fileAgent{file: f, opts: opts}
	name := cmp.Or(opts.Bin, f.Program)
	if name == "" {
		return Program{Processes: h.processes}, nil
	}
	found, err := locate(name)
	if err != nil {
		return Program{}, fmt.Errorf("%s: program: %w; %s", f.name, err, f.cure())
	}
	h.program = found.args
	program := Program{Mounts: found.mounts, Processes: h.processes}
	if f.Version == "" && len(f.Broken) == 0 {
		return program, nil
	}
	releases := releases{tested: f.Version, broken: f.Broken, cure: f.cure()}
	program.Warning, err = releases.check(ctx, found.args...)
	return program, err
}

func (f *file) cure() string {
	if f.Install == "" {
		return "put it on PATH, or give --harness-bin"
	}
	return "install it with: " + f.Install
}

// refusal says what the agent cannot be given of a task, which would otherwise be lost in silence.
func (h fileAgent) refusal(r Rollout) error {
	getsMessages := h.mentions("INTERPOSE_MESSAGES")
	switch {
	case len(r.Turns) > 1 && h.Resume == "":
		return fmt.Errorf("the task has further user turns, and %s does not say how to go on: give it the key resume", h.name)
	case r.System != "" && !getsMessages && !h.mentions("INTERPOSE_SYSTEM"):
		return fmt.Errorf("the task has a system prompt, and %s does not pass it on: use $INTERPOSE_SYSTEM_FILE there", h.name)
	}
	for _, content := range r.Turns {
		if !content.IsText() && !getsMessages {
			return fmt.Errorf("the %s harness takes only text: an image reaches a profile as $INTERPOSE_MESSAGES", h.name)
		}
	}
	return nil
}

func (h fileAgent) processes(r Rollout) ([]Process, error) {
	if err := h.refusal(r); err != nil {
		return nil, err
	}
	processes, err := command{mentions: h.mentions}.processes(r)
	if err != nil {
		return nil, err
	}
	const systemFile = "interpose-system.md"
	given := []string{"INTERPOSE_HOME=" + r.Home, "INTERPOSE_CONTEXT_WINDOW=" + strconv.Itoa(cmp.Or(h.opts.ContextWindow, defaultContextWindow))}
	if r.System != "" {
		given = append(given, "INTERPOSE_SYSTEM_FILE="+path.Join(r.Home, systemFile))
	}
	for n := range processes {
		p := &processes[n]
		p.Args = h.shell(h.Command)
		if n > 0 {
			p.Args = h.shell(h.Resume)
		}
		ours := slices.Concat(p.Env, given)
		var own []string
		for _, name := range slices.Sorted(maps.Keys(h.Env)) {
			own = append(own, name+"="+fill(h.Env[name], ours, false))
		}
		p.Env = slices.Concat(own, h.opts.Env, ours)

		maps.Copy(p.Files, h.copies)
		for name, content := range h.Files {
			p.Files[path.Clean(name)] = []byte(fill(content, ours, path.Ext(name) == ".json"))
		}
		if r.System != "" {
			p.Files[systemFile] = []byte(r.System)
		}
	}
	return processes, nil
}

// shell returns the arguments that run a profile's shell text. The program's paths are
// arguments of their own, since a sandbox may show them at another place.
func (h fileAgent) shell(text string) []string {
	define := []string{
		"",
		`agent_program=$1; shift; agent() { "$agent_program" "$@"; }; `,
		`agent_program=$1 agent_script=$2; shift 2; agent() { "$agent_program" "$agent_script" "$@"; }; `,
	}
	return slices.Concat([]string{"/bin/sh", "-c", define[len(h.program)] + text, "sh"}, h.program, h.opts.Args)
}
