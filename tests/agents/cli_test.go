//go:build installed

package agents

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// runDocumented runs the command that the docs give for the agent, which
// it finds on PATH, with more arguments. The steps are played at $MODEL_URL.
func (p *play) runDocumented(args []string, steps ...step) {
	page, err := os.ReadFile("../../docs/harnesses.md")
	p.must(err)
	more, err := os.ReadFile("../../docs/profiles.md")
	p.must(err)
	page = append(page, more...)
	var command string
	for line := range strings.Lines(strings.ReplaceAll(string(page), "\\\n", "")) {
		if strings.HasPrefix(line, "$ interpose ") && strings.Contains(line, "--harness "+p.agent+" ") {
			command = strings.TrimSpace(line[1:])
		}
	}
	if command == "" {
		p.Fatal("the page has no command for this agent")
	}
	p.model.Record, p.model.Next = true, scripted.New(scripted.Conversation{Steps: steps}).Next
	url, stop, err := p.model.Listen("127.0.0.1:0")
	p.must(err)
	defer stop()

	db := filepath.Join(p.TempDir(), "traces.db")
	path := []string{filepath.Dir(testbin.Path(p)), installed("agents/node_modules/.bin"), installed("pi/node_modules/.bin"), installed("mini-swe-agent/bin"), os.Getenv("PATH")}
	cmd := exec.Command("sh", append([]string{"-c", command + ` --json --db "$0" "$@"`, db}, args...)...)
	cmd.Dir, cmd.Stderr = "../..", p.Output()
	cmd.Env = append(os.Environ(), "PATH="+strings.Join(path, ":"), "MODEL_URL="+url)
	out, err := cmd.Output()
	p.must(err)
	var result struct{ ID string }
	p.must(json.Unmarshal(out, &result))

	store, err := storage.Open(db, storage.Options{})
	p.must(err)
	defer store.Close()
	p.trace, err = store.Trace(result.ID)
	p.must(err)
	p.requests = p.model.Requests()
}

func TestDocumentedCommands(t *testing.T) {
	each(t, []string{"claude", "codex", "examples/harnesses/pi.toml"}, defaultOnly, func(p *play) {
		p.runDocumented(nil)
		p.wantOneBranch()
		p.wantOutcomes(trace.Executed, trace.Executed, trace.Executed)
	})
}

func TestMiniSWEAgent(t *testing.T) {
	each(t, []string{"command"}, defaultOnly, func(p *play) {
		answer, _ := json.Marshal(synthetic) // It is a TOML string too.
		policy := filepath.Join(p.TempDir(), "policy.toml")
		p.must(os.WriteFile(policy, []byte("[[rule]]\nname = 'guard'\ncommand = 'blocked'\nanswer = "+string(answer)), 0o600))
		p.runDocumented([]string{"--interceptor", policy}, shell(p.touch("blocked-alone")),
			shell(p.touch("blocked-beside"), p.touch("ran")+"; echo real"), shell("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"))
		p.wantExact()
		p.wantOneBranch()
		p.wantMarks("ran")
		p.wantResults(synthetic, synthetic, "real")
		if !bytes.Contains(p.requests[0].Body, []byte("Fix the test.")) {
			p.Error("the model was not sent the prompt")
		}
	})
}
