//go:build linux

package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/tests/sandboxes/sshd"
)

// runRollouts runs a prompt n times, and returns the CPU of all the processes. Each rollout must get the reward 1.
func (b *bench) runRollouts(binary, model string, n int, flags ...string) time.Duration {
	args := []string{"run", "--prompt", "Go.", "-n", fmt.Sprint(n), "--json", "--model-url", model}
	cmd := exec.CommandContext(b.ctx, binary, append(args, flags...)...)
	cmd.Dir = b.dir()
	out, err := cmd.CombinedOutput()
	if err != nil || strings.Count(string(out), `"reward":1,`) != n {
		check(fmt.Errorf("rollouts went wrong (%w): %s", err, out))
	}
	return cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
}

// gaps runs one rollout of these steps, and returns the milliseconds from each reply of the model to the next request.
func (b *bench) gaps(steps []scripted.Step, flags ...string) (gaps []float64) {
	script := &scripted.Model{Next: scripted.New(scripted.Conversation{Steps: steps}).Next}
	times := make(chan time.Time, 4*len(steps))
	model := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodPost {
			script.ServeHTTP(w, r)
			return
		}
		times <- time.Now()
		reply := httptest.NewRecorder()
		script.ServeHTTP(reply, r)
		times <- time.Now()
		w.Header().Set("Content-Type", reply.Header().Get("Content-Type"))
		_, _ = io.Copy(w, reply.Body)
	}))
	defer model.Close()
	b.runRollouts(b.binary(), model.URL, 1, flags...)
	for <-times; len(times) > 1; {
		replied := <-times
		gaps = append(gaps, (<-times).Sub(replied).Seconds()*1000)
	}
	return gaps
}

// rollout compares whole rollouts, with their sandboxes, agent and check, with those of the first release.
func (b *bench) rollout() {
	const rollouts = 50
	steps := []scripted.Step{{Shell: []string{"ls"}}, {Shell: []string{"echo done > output"}}, {Say: "Done."}}
	model := httptest.NewServer(&scripted.Model{Next: scripted.New(scripted.Conversation{Steps: steps}).Next})
	defer model.Close()
	measure := func(binary string) float64 {
		cpu := b.runRollouts(binary, model.URL, rollouts, "--sandbox", "bwrap", "--check", "grep -q done output")
		return cpu.Seconds() * 1000 / rollouts
	}
	var first, now []float64
	for range *rounds {
		first, now = append(first, measure(tool(firstRelease, "interpose"))), append(now, measure(b.binary()))
	}
	base, cost := quantile(first, 0.5), quantile(now, 0.5)
	b.row("A whole rollout of three turns in bwrap", fmt.Sprintf("%.0f ms of CPU, %.2f x the first release (%.0f ms)", cost, cost/base, base), "0.5 x", cost <= base/2)
}

// largeFolder makes one of 20,000 files, from 0/0.py to 199/19999.py.
func (b *bench) largeFolder() string {
	const folders, files = 200, 100
	dir := b.dir()
	for i := range folders * files {
		path := filepath.Join(dir, fmt.Sprint(i/files), fmt.Sprint(i, ".py"))
		check(os.MkdirAll(filepath.Dir(path), 0o755))
		check(os.WriteFile(path, []byte(strings.Repeat("x = 1\n", 200)), 0o644))
	}
	return dir
}

// workspaces compares rollouts on a large folder with the same on an empty one.
func (b *bench) workspaces() {
	const rollouts = 20
	empty, large := b.dir(), b.largeFolder()
	defer os.RemoveAll(large)
	steps := []scripted.Step{{Shell: []string{"ls"}}, {Shell: []string{"mkdir -p 7; echo y = 2 >> 7/700.py"}}, {Say: "Done."}}
	model := httptest.NewServer(&scripted.Model{Next: scripted.New(scripted.Conversation{Steps: steps}).Next})
	defer model.Close()

	var onEmpty, onLarge []float64
	for range *rounds {
		for folder, all := range map[string]*[]float64{empty: &onEmpty, large: &onLarge} {
			cpu := b.runRollouts(b.binary(), model.URL, rollouts, "--sandbox", "bwrap", "--workspace", folder, "--check", "grep -q y 7/700.py")
			*all = append(*all, cpu.Seconds())
		}
	}
	base, cost := quantile(onEmpty, 0.5), quantile(onLarge, 0.5)
	b.row("20 rollouts on 20,000 files", fmt.Sprintf("%.2f s of CPU, %.2f x the %.2f s on an empty folder", cost, cost/base, base), "2 x", cost <= 2*base)
}

// remote compares the turns of an agent behind ssh with those of one that has no sandbox. Each calls a
// tool that does not exist, so the time from one reply to the next request is all proxy and stream.
func (b *bench) remote() {
	const turns = 100
	command, stop, err := sshd.Start(b.dir())
	check(err)
	defer stop()
	steps := slices.Repeat([]scripted.Step{{Calls: []scripted.Call{{Name: "nothing", Arguments: "{}"}}}}, turns)
	var here, there []float64
	for range *rounds {
		here = append(here, b.gaps(steps, "--check", "true", "--sandbox", "none")...)
		there = append(there, b.gaps(steps, "--check", "true", "--sandbox", "remote", "--sandbox-command", command, "--remote-sandbox", "bwrap")...)
	}
	near, far := quantile(here, 0.5), quantile(there, 0.5)
	b.row("A turn behind `ssh`, on loopback", fmt.Sprintf("%.2f ms added: p50 %.2f ms, and %.2f ms with no sandbox", far-near, far, near), "under 5 ms", far-near < 5)
}
