//go:build linux

package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/tests/load"
)

func timed(f func()) (ms float64) {
	began := time.Now()
	f()
	return time.Since(began).Seconds() * 1000
}

// latency sends each turn of one rollout through interpose and then straight to
// the model, and takes the difference.
func (b *bench) latency() {
	model := httptest.NewServer(&load.Model{})
	defer model.Close()
	server := b.serve(model.URL, "--enforce", "hook")
	defer server.Stop(syscall.SIGKILL)

	var added, tool []float64
	for seed := range 20 {
		c := load.NewConversation(must(server.Open(b.ctx)), load.Chat, false, seed)
		for range short.turns {
			var id string
			direct := *c
			direct.URL = model.URL
			through := timed(func() { id = must(c.Send(b.ctx, server.Client)) })
			added = append(added, through-timed(func() { must(direct.Send(b.ctx, server.Client)) }))
			result := c.Result()
			for _, rest := range []string{`"phase":"before"`, `"phase":"after","content":` + result} {
				if seed%2 == 1 { // the others leave each result to its request
					req := must(http.NewRequestWithContext(b.ctx, http.MethodPost, c.URL+"/tool", strings.NewReader(fmt.Sprintf(`{"tool_call_id":%q,%s}`, id, rest))))
					tool = append(tool, timed(func() { must(load.Do(server.Client, req, c.Key)) }))
				}
			}
			c.Add(id, result)
		}
		check(server.Seal(b.ctx, c.Target))
	}
	p50, p99 := quantile(added, 0.5), quantile(added, 0.99)
	b.row("Latency added, one rollout", fmt.Sprintf("p50 %.2f ms, p99 %.2f ms", p50, p99), "under 1 ms, 5 ms", p50 < 1 && p99 < 5)
	b.row("`/tool`", fmt.Sprintf("p50 %.2f ms", quantile(tool, 0.5)), "under 0.5 ms", quantile(tool, 0.5) < 0.5)
}

// statusMB reads a size from /proc/PID/status.
func statusMB(pid int, field string) (mb float64) {
	_, rest, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)))), field+":")
	must(fmt.Sscan(rest, &mb))
	return mb / 1024
}

// hold opens rollouts, plays some turns of each, and leaves them open.
func (b *bench) hold(server *load.Server, n, atOnce, turns int) []load.Target {
	targets := make([]load.Target, n)
	parallel(n, 16, func(i int) { targets[i] = must(server.Open(b.ctx)) })
	parallel(n, atOnce, func(i int) {
		c := load.NewConversation(targets[i], load.Chat, false, i)
		for range turns {
			check(c.Turn(b.ctx, server.Client))
		}
	})
	return targets
}

func (b *bench) memory() {
	model := httptest.NewServer(&load.Model{Delay: time.Second})
	server := b.serve(model.URL)
	b.hold(server, 1000, 1000, 10)
	peak := statusMB(server.Process.Pid, "VmHWM")
	b.row("1,000 rollouts of 10 turns, all at once", fmt.Sprintf("peak %.0f MB", peak), "250 MB", peak <= 250)
	server.Stop(syscall.SIGKILL)
	model.Close()

	model = httptest.NewServer(&load.Model{})
	defer model.Close()
	debug := freeAddress()
	server = b.serve(model.URL, "--pprof", debug)
	defer server.Stop(syscall.SIGKILL)
	heap := func() float64 {
		for range 2 { // the second collection empties the buffer pools
			must(load.Do(server.Client, must(http.NewRequest(http.MethodGet, "http://"+debug+"/debug/pprof/heap?gc=1", nil)), ""))
		}
		return must(server.Metric(b.ctx, "go_memstats_heap_alloc_bytes")) / (1 << 20)
	}
	idle := heap()
	targets := b.hold(server, 10_000, 64, 2)
	open, count := heap(), must(server.Metric(b.ctx, "interpose_rollouts_open"))
	parallel(len(targets), 64, func(i int) { check(server.Seal(b.ctx, targets[i])) })
	sealed := heap()
	b.row("10,000 open rollouts of 2 turns", fmt.Sprintf("%.0f held, heap %.0f MB; %.0f MB once sealed, %.0f MB before", count, open, sealed, idle),
		"no error; freed", count == 10_000 && sealed-idle < (open-idle)/10)
}

const turnsOf100000Tokens = 68

// health polls /healthz while 256 rollouts of about 100,000 tokens go as fast as they can.
func (b *bench) health() {
	model := httptest.NewServer(&load.Model{Tokens: true})
	defer model.Close()
	server := b.serve(model.URL, "--engine", "vllm")
	defer server.Stop(syscall.SIGKILL)

	const rollouts, turns = 256, 10
	var mu sync.Mutex
	var took []float64
	done := make(chan struct{})
	go func() {
		defer close(done)
		parallel(rollouts, rollouts, func(i int) {
			c := load.NewConversation(must(server.Open(b.ctx)), load.Chat, false, i)
			c.Lengthen(turnsOf100000Tokens)
			for range turns {
				ms := timed(func() { check(c.Turn(b.ctx, server.Client)) })
				mu.Lock()
				took = append(took, ms)
				mu.Unlock()
			}
		})
	}()
	probes := b.probeHealth(server, done)
	recorded := must(server.Metric(b.ctx, "interpose_turns_total"))
	b.row("256 rollouts of 100,000 tokens, flat out", fmt.Sprintf("%.0f of %d turns; p99 of a turn %.0f ms, of `/healthz` %.0f ms",
		recorded, rollouts*turns, quantile(took, 0.99), quantile(probes, 0.99)), "none lost", recorded == rollouts*turns)
}

// store measures the file that rollouts leave, less that of an empty store.
func (b *bench) store() {
	size := func(rollouts, turns int, withIDs, restless bool) (kb float64) {
		model := httptest.NewServer(&load.Model{Tokens: withIDs})
		defer model.Close()
		server, _ := b.start(subject{interpose, workload{withIDs: withIDs}}, model.URL)
		for range rollouts {
			c := load.NewConversation(must(server.Open(b.ctx)), load.Chat, false, 0)
			for turn := range turns {
				if restless {
					c.Notice = fmt.Sprintf("%d turns are left. ", turns-turn)
				}
				check(c.Turn(b.ctx, server.Client))
			}
			check(server.Seal(b.ctx, c.Target))
		}
		server.Stop(syscall.SIGTERM)
		return storeKB(server.Dir)
	}
	empty := size(0, 0, false, false)
	for _, name := range []string{"Store", "Store, with token ids"} {
		few, many := size(1, 50, name != "Store", false)-empty, size(1, 500, name != "Store", false)-empty
		b.row(name, fmt.Sprintf("%.0f KB at 50 turns, %.0f KB at 500", few, many), "400 KB, and linear", few <= 400 && many <= 11*few)
	}
	few, many := size(1, 30, true, true)-empty, size(1, 300, true, true)-empty
	b.row("Store, with token ids and a changing system prompt", fmt.Sprintf("%.0f KB at 30 turns, %.1f x at 300", few, many/few), "15 x", many <= 15*few)
}

// storeKB returns the size of the store in dir, with the files that go with it.
func storeKB(dir string) (kb float64) {
	for _, file := range must(filepath.Glob(filepath.Join(dir, "interpose.db*"))) {
		if info, err := os.Stat(file); err == nil { // a prune has files of its own while it runs
			kb += float64(info.Size()) / 1000
		}
	}
	return kb
}

func (b *bench) commands() {
	db := filepath.Join(b.dir(), "large.db")
	check(storetest.Fill(db, 100_000))
	median := func(stdin string, env []string, args ...string) float64 {
		var all []float64
		for range 21 {
			cmd := exec.Command(b.binary(), args...)
			cmd.Stdin, cmd.Env = strings.NewReader(stdin), env
			all = append(all, timed(func() { must(cmd.Output()) }))
		}
		return quantile(all, 0.5)
	}
	ls, show := median("", nil, "ls", "--db", db), median("", nil, "show", "--db", db, storetest.Small(50_000).ID)
	b.row("`ls`, `show` on 100,000 rollouts", fmt.Sprintf("%.0f ms, %.0f ms", ls, show), "under 200 ms", ls < 200 && show < 200)

	model := httptest.NewServer(&load.Model{})
	defer model.Close()
	server := b.serve(model.URL)
	defer server.Stop(syscall.SIGKILL)
	target := must(server.Open(b.ctx))
	hook := func() float64 {
		return median(`{"hook_event_name":"PreToolUse","tool_use_id":"a","tool_name":"Bash","tool_input":{"command":"ls"}}`,
			[]string{"INTERPOSE_URL=" + target.URL, "INTERPOSE_API_KEY=" + target.Key}, "hook", "codex")
	}
	allowed := hook()
	asked := must(server.Metric(b.ctx, "interpose_hook_seconds_count"))
	check(server.Seal(b.ctx, target))
	denied := hook()
	b.row("`interpose hook`, start to exit", fmt.Sprintf("%.1f ms to allow; %.1f ms to deny", allowed, denied), "under 25 ms", max(allowed, denied) < 25 && asked > 0)
}
