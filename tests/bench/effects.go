//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/interpose/interpose/internal/scripted"
)

// tracking compares calls that edit three of 20,000 files, with --track-files and without.
func (b *bench) tracking() {
	const turns = 50
	workspace := b.largeFolder()
	defer os.RemoveAll(workspace)
	edit := scripted.Step{Shell: []string{"for i in 1 2 3; do echo y = 2 >> $i/${i}00.py; done"}}
	steps := slices.Repeat([]scripted.Step{edit}, turns)
	flags := []string{"--sandbox", "bwrap", "--workspace", workspace, "--check", "grep -q y 3/300.py"}
	var plain, tracked []float64
	for range *rounds {
		plain = append(plain, b.gaps(steps, flags...)...)
		tracked = append(tracked, b.gaps(steps, append(flags, "--track-files")...)...)
	}
	base, cost := quantile(plain, 0.5), quantile(tracked, 0.5)
	b.row("A tracked call that edits 3 of 20,000 files", fmt.Sprintf("%.2f ms added: p50 %.2f ms, and %.2f ms untracked", cost-base, cost, base), "under 10 ms", cost-base < 10)
}

// fork measures how long a fork of a tracked rollout takes to come to its first live request.
func (b *bench) fork() {
	const turns = 20
	slow := scripted.Step{Shell: []string{"sleep 0.5; date +%N >> log"}}
	script := scripted.New(scripted.Conversation{Steps: slices.Repeat([]scripted.Step{slow}, turns)})
	live := make(chan time.Time, 1)
	model := httptest.NewServer(&scripted.Model{Next: func(r scripted.Request) scripted.Step {
		step := script.Next(r)
		if step.Shell == nil {
			live <- time.Now()
		}
		return step
	}})
	defer model.Close()
	dir := b.dir()
	command := func(args ...string) (id string, untilLive float64) {
		cmd := exec.CommandContext(b.ctx, b.binary(), append(args, "--json")...)
		cmd.Dir = dir
		began := time.Now()
		var result struct {
			ID     string
			Reward float64
		}
		check(json.Unmarshal(must(cmd.Output()), &result))
		if result.Reward != 1 {
			check(fmt.Errorf("rollout %s lacks its files", result.ID))
		}
		return result.ID, (<-live).Sub(began).Seconds()
	}
	parent, recorded := command("run", "--prompt", "Go.", "--model-url", model.URL, "--sandbox", "bwrap", "--track-files",
		"--check", fmt.Sprintf(`test "$(wc -l < log)" = %d`, turns))
	var all []float64
	for range *rounds {
		_, took := command("fork", parent, "--turn", fmt.Sprint(turns))
		all = append(all, took)
	}
	took := quantile(all, 0.5)
	b.row("A fork at turn 20, until its first live request", fmt.Sprintf("%.2f s; its parent took %.1f s", took, recorded), "under 2 s", took < 2)
}

const echoTool = `from interpose import tool

@tool
def echo(text: str, rollout) -> str:
    """Say it back."""
    rollout.state["calls"] = rollout.state.get("calls", 0) + 1
    return text
`

// served measures all that happens between a reply that calls a Python tool and the next request: the call, its state and the commit.
func (b *bench) served() {
	const turns = 100
	environment := filepath.Join(b.dir(), "echo.py")
	check(os.WriteFile(environment, []byte(echoTool), 0o600))
	steps := slices.Repeat([]scripted.Step{{Calls: []scripted.Call{{Name: "echo", Arguments: `{"text": "Hello."}`}}}}, turns)
	var all []float64
	for range *rounds {
		all = append(all, b.gaps(steps, "--harness", "chat", "--sandbox", "none", "--environment", environment, "--check", "true")...)
	}
	took := quantile(all, 0.5)
	b.row("A served tool, from the reply that calls it to the next request", fmt.Sprintf("p50 %.2f ms, p99 %.2f ms", took, quantile(all, 0.99)), "under 2 ms", took < 2)
}
