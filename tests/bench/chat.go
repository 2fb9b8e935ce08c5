//go:build linux

package main

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/interpose/interpose/tests/load"
)

const (
	chatScript = "[[conversation]]\nsteps = [{say = 'The sum is 4.'}]"
	chatReward = `from interpose import reward

@reward
def correct(task, answer):
    return task["answer"] in answer
`
)

// chat measures whole rollouts of the chat harness, each scored by a Python function.
func (b *bench) chat() {
	const rollouts = 10_000
	r := b.runChat(2*rollouts, rollouts)
	rate := rollouts / r.took.Seconds()
	each := func(cpu time.Duration) float64 { return cpu.Seconds() * 1000 / rollouts }
	share := func(cpu time.Duration) float64 { return 100 * cpu.Seconds() / (r.own + r.worker + r.model).Seconds() }
	b.row("`--harness chat` with a Python reward", fmt.Sprintf(
		"%.0f rollouts a second; CPU a rollout: interpose %.2f ms (%.0f%%), the worker %.2f ms (%.0f%%), the model %.2f ms (%.0f%%)",
		rate, each(r.own), share(r.own), each(r.worker), share(r.worker), each(r.model), share(r.model)), "500 a second", rate >= 500)
}

// million compares the start of a run of a million tasks with that of a small one.
func (b *bench) million() {
	const rollouts = 5000
	small, large := b.runChat(2*rollouts, rollouts), b.runChat(1_000_000, rollouts)
	b.row("A run of 1,000,000 tasks", fmt.Sprintf("starts after %.1f s; peak %.0f MB, and %.0f MB with 10,000", large.start.Seconds(), large.peakMB, small.peakMB),
		"1.5 x the memory", large.peakMB <= 1.5*small.peakMB)
}

// chatRun is what was measured of a run, from its first result on.
type chatRun struct {
	start, took        time.Duration
	own, worker, model time.Duration // of CPU
	peakMB             float64
}

// runChat starts a run of this many tasks, and stops it after this many rollouts.
func (b *bench) runChat(tasks, rollouts int) chatRun {
	dir := b.dir()
	defer os.RemoveAll(dir)
	var rows bytes.Buffer
	for i := range tasks {
		fmt.Fprintf(&rows, `{"id": "sum-%d", "prompt": "Take %[1]d from itself, add 4, and give the sum.", "answer": "4"}`+"\n", i)
	}
	for name, text := range map[string]string{"tasks.jsonl": rows.String(), "script.toml": chatScript, "reward.py": chatReward} {
		check(os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	model := must(load.Start(dir, b.binary(), "script-model", "script.toml"))
	defer model.Stop(syscall.SIGKILL)

	cmd := exec.CommandContext(b.ctx, b.binary(), "run", "tasks.jsonl", "--harness", "chat", "--scorer", "reward.py",
		"--model-url", model.URL, "--concurrency", "64", "--sandbox", "none", "--json")
	cmd.Dir, cmd.Env = dir, model.Env
	results := bufio.NewScanner(must(cmd.StdoutPipe()))
	await := func(n int) {
		for range n {
			if !results.Scan() || !strings.Contains(results.Text(), `"reward":1,`) {
				check(fmt.Errorf("a chat rollout went wrong: %q", results.Text()))
			}
		}
	}
	began := time.Now()
	check(cmd.Start())
	pid := cmd.Process.Pid
	await(1)
	r := chatRun{start: time.Since(began)}
	own, all, ofModel := ownCPUTime(pid), cpuTime(pid), cpuTime(model.Process.Pid)
	await(rollouts)
	r.took = time.Since(began) - r.start
	r.own = ownCPUTime(pid) - own
	r.worker = cpuTime(pid) - all - r.own
	r.model = cpuTime(model.Process.Pid) - ofModel
	r.peakMB = statusMB(pid, "VmHWM")

	check(cmd.Process.Signal(os.Interrupt))
	for results.Scan() { // the rest are reported as interrupted
	}
	_ = cmd.Wait() // it exits with 1
	return r
}
