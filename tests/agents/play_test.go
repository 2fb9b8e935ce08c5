//go:build installed

// Package agents runs one suite over the bash harness and the real Claude Code and
// Codex, and that of every_test.go over eleven agents. The model is scripted; the commands really run.
package agents

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

type (
	step    = scripted.Step
	actions = []interception.Action
)

const (
	hook     = interception.Hook
	withhold = interception.Withhold
	// byDefault leaves the mode to the harness.
	byDefault interception.Enforce = ""

	prompt = "Do the scripted task."
)

var (
	all       = []string{"bash", "claude", "codex"}
	products  = all[1:]
	bothModes = []interception.Enforce{hook, withhold}
)

func installed(parts ...string) string {
	return filepath.Join(os.Getenv("INTERPOSE_TOOLS"), filepath.Join(parts...))
}

// play is one rollout. A test sets it up, calls run, and checks what came of it.
type play struct {
	*testing.T
	agent   string
	enforce interception.Enforce
	// marks is a folder that scripted commands leave files in.
	marks string

	sandbox string
	options harnesses.Options
	task    map[string]any
	config  interception.Config
	// editRollout changes what the harness is told, and editProcess what it would run.
	editRollout func(*harnesses.Rollout)
	editProcess func(*harnesses.Process)
	// nameless keeps the name of the harness from the server.
	nameless bool
	// untested lets the agent have another version than the one that interpose names.
	untested bool
	model    scripted.Model
	stop     context.CancelFunc

	trace    *trace.Trace
	requests []scripted.Request
}

// each runs a test on every agent in every mode.
func each(t *testing.T, agents []string, modes []interception.Enforce, test func(*play)) {
	t.Parallel()
	for _, agent := range agents {
		for _, mode := range modes {
			t.Run(agent+"/"+cmp.Or(string(mode), "default"), func(t *testing.T) {
				t.Parallel()
				test(&play{T: t, agent: agent, enforce: mode, marks: t.TempDir(), task: map[string]any{"prompt": prompt}})
			})
		}
	}
}

// touch returns a command that leaves a mark.
func (p *play) touch(mark string) string { return "touch " + filepath.Join(p.marks, mark) }

func shell(commands ...string) step { return step{Shell: commands} }

func call(name string, arguments map[string]any) step {
	data, _ := json.Marshal(arguments)
	return step{Calls: []scripted.Call{{Name: name, Arguments: string(data)}}}
}

// run plays the steps, unless the test has set a model, and checks that the trace is exact.
func (p *play) run(with interception.Interceptor, steps ...step) {
	p.Helper()
	p.model.Record = true
	if p.model.Next == nil {
		p.model.Next = scripted.New(scripted.Conversation{Steps: steps}).Next
	}
	url, stopModel, err := p.model.Listen("127.0.0.1:0")
	p.must(err)
	defer stopModel()
	store, err := storage.Open(filepath.Join(p.TempDir(), "traces.db"), storage.Options{})
	p.must(err)
	defer store.Close()

	with.Name = "policy"
	p.config.Store, p.config.Model.URLs, p.config.Interceptors = store, []string{url}, []interception.Interceptor{with}
	if p.config.Model.Native {
		defer p.translateUpstream()()
	}
	server, err := interception.NewServer(p.Context(), p.config)
	p.must(err)
	defer server.Close(p.Context())
	runner, err := rollout.NewRunner(p.Context(), rollout.Config{
		Server: server, Store: store, Harness: edited{p.harness(), p}, Binary: testbin.Path(p), Sandbox: rollout.Sandbox{Kind: cmp.Or(p.sandbox, "none")},
	})
	p.must(err)

	data, _ := json.Marshal(p.task)
	task, err := rollout.ParseTask(data)
	p.must(err)
	ctx, stop := context.WithCancel(p.Context())
	defer stop()
	p.stop = stop
	summary, err := runner.Run(ctx, rollout.Job{Task: task, Options: interception.Options{Enforce: p.enforce, MaxTurns: 60, Timeout: 5 * time.Minute}})
	p.must(err)
	p.trace, err = store.Trace(summary.ID)
	p.must(err)
	p.requests = p.model.Requests()
	p.Cleanup(func() {
		if p.Failed() || testing.Verbose() {
			p.Log(p.transcript())
		}
	})
	p.wantExact()
}

// translateUpstream puts a server that speaks every API before the scripted model.
func (p *play) translateUpstream() (stop func()) {
	server, err := interception.NewServer(p.Context(), interception.Config{Store: p.config.Store, Model: interception.Model{URLs: p.config.Model.URLs}})
	p.must(err)
	session, err := server.Open(p.Context(), interception.Options{})
	p.must(err)
	listener := httptest.NewServer(server)
	p.config.Model.URLs, p.config.Model.Key = []string{listener.URL + session.Path()}, session.Key()
	return func() {
		server.Close(p.Context())
		listener.Close()
	}
}

var plainHarnesses sync.Map

// harness makes each agent without options once, since that starts its program.
func (p *play) harness() harnesses.Harness {
	plain := reflect.ValueOf(p.options).IsZero()
	if h, ok := plainHarnesses.Load(p.agent); ok && plain {
		return h.(harnesses.Harness)
	}
	real := realAgents[p.agent]
	if real.bin != "" && p.options.Bin == "" {
		p.options.Bin = installed(real.bin)
	}
	h, err := harnesses.New(p.Context(), cmp.Or(real.file, p.agent), p.options)
	p.must(err)
	if warning := h.Info().Warning; warning != "" && !p.untested {
		p.Fatal(warning)
	}
	if plain {
		plainHarnesses.Store(p.agent, h)
	}
	return h
}

type edited struct {
	harnesses.Harness
	play *play
}

func (h edited) Info() harnesses.Info {
	info := h.Harness.Info()
	if h.play.nameless {
		info.Name = ""
	}
	return info
}

func (h edited) Processes(r harnesses.Rollout) ([]harnesses.Process, error) {
	if h.play.editRollout != nil {
		h.play.editRollout(&r)
	}
	processes, err := h.Harness.Processes(r)
	for i := range processes {
		if h.play.editProcess != nil {
			h.play.editProcess(&processes[i])
		}
	}
	return processes, err
}

func (p *play) must(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

func (p *play) transcript() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s %s %s\n", p.trace.Status, p.trace.Cause, p.trace.Reason)
	for _, n := range p.trace.Nodes {
		fmt.Fprintf(&b, "%d<%d %s %s %s %s %.400q %v\n",
			n.ID, *cmp.Or(n.Parent, new(-1)), n.Branch, n.Fork, n.Origin, n.Message.Role, n.Message.Text(), n.Message.ToolCalls)
	}
	for _, c := range p.trace.ToolCalls {
		fmt.Fprintf(&b, "%s %s %s\n", c.ID, c.Name, c.Outcome)
	}
	return b.String()
}

// onCall returns an interceptor that acts on the commands that contain a word.
func onCall(word string, act func(*interception.Call) (interception.Action, error)) interception.Interceptor {
	return interception.Interceptor{OnToolCall: func(_ context.Context, c *interception.Call) (actions, error) {
		if word != "" && strings.Contains(c.RawArguments, word) {
			action, err := act(c)
			return actions{action}, err
		}
		return nil, nil
	}}
}

// synthetic has what agents trim, escape or add to when a hook delivers it.
const synthetic = "  <naïve> \"result\"\n\twith outer spaces and a final period. \n"

// answering answers the calls that mention "blocked".
var answering = onCall("blocked", func(c *interception.Call) (interception.Action, error) {
	return interception.ToolMessage{ID: c.ID, Content: trace.Text(synthetic)}, nil
})
