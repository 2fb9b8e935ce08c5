//go:build linux

package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/tests/load"
)

// workload is what is put through a proxy.
type workload struct {
	dialect           load.Dialect
	turns, atOnce     int
	stream, withIDs   bool
	hooks, upstreamed bool // no-op Python hooks; interpose streams from the model too
	habits            bool // see [load.Habits]
}

var (
	short = workload{dialect: load.Chat, turns: 50, atOnce: 16}
	long  = workload{dialect: load.Chat, turns: 500, atOnce: 2}
)

const (
	floor     = "floor"
	interpose = "interpose"
	verifiers = "verifiers"
	rllm      = "rllm"
	// firstRelease is interpose at commit c980a53.
	firstRelease = "first-release"
)

// routers record nothing.
var routers = []string{"vllm_router", "smg"}

func (b *bench) json() {
	b.againstFloor("50 turns, JSON", short, 2)
	b.againstRouters("50 turns, JSON", short)
	b.againstPeers("50 turns, JSON", short, 10, verifiers, rllm)
}

func (b *bench) sse() {
	w := short
	w.stream = true
	b.againstPeers("50 turns, SSE", w, 10, verifiers, rllm)
	w.upstreamed = true
	b.againstPeers("50 turns, SSE, `--model-stream`", w, 10, verifiers, rllm)
}

func (b *bench) long() {
	b.againstFloor("500 turns", long, 2)
	b.againstRouters("500 turns", long)
	b.againstPeers("500 turns", long, 20, verifiers, rllm)
}

func (b *bench) habits() {
	w := short
	w.habits = true
	for _, other := range []string{floor, firstRelease} {
		ours, base := b.pair(subject{interpose, w}, subject{other, w})
		fmt.Printf("| Real agents' habits | %.2f ms, %.2f x the %s (%.2f ms) | | |\n", ours, ours/base, other, base)
	}
}

func (b *bench) dialects() {
	chat := short
	chat.stream = true
	for _, d := range []load.Dialect{load.Messages, load.Responses} {
		w := chat
		w.dialect = d
		ours, base := b.pair(subject{interpose, w}, subject{interpose, chat})
		b.row("`/v1"+string(d)+"` to chat, SSE", fmt.Sprintf("%.2f ms, %.2f x chat (%.2f ms)", ours, ours/base, base), "at most 1.5 x", ours <= 1.5*base)
	}
}

func (b *bench) tokens() {
	w := short
	w.withIDs = true
	b.againstFloor("Token capture", w, 4)
	b.againstPeers("Token capture", w, 8, verifiers, rllm)
}

func (b *bench) python() {
	few, many := short, long
	few.hooks, many.hooks = true, true
	b.againstPeers("No-op Python hooks, 50 turns", few, 5, verifiers)
	b.againstPeers("No-op Python hooks, 500 turns", many, 15, verifiers)
}

func (b *bench) againstFloor(name string, w workload, most float64) {
	ours, base := b.pair(subject{interpose, w}, subject{floor, w})
	b.row(name, fmt.Sprintf("%.2f ms, %.2f x the floor (%.2f ms)", ours, ours/base, base), fmt.Sprintf("at most %g x", most), ours <= most*base)
}

func (b *bench) againstRouters(name string, w workload) {
	if !*peers {
		return
	}
	for _, router := range routers {
		ours, theirs := b.pair(subject{interpose, w}, subject{router, w})
		b.row(name, fmt.Sprintf("%.2f ms, %.2f x %s (%.2f ms)", ours, ours/theirs, router, theirs), "at most 0.5 x", ours <= theirs/2)
	}
}

func (b *bench) againstPeers(name string, w workload, least float64, names ...string) {
	ours := b.figure(subject{interpose, w}, *rounds)
	if !*peers {
		fmt.Printf("| %s | %.2f ms | | |\n", name, ours)
		return
	}
	w.upstreamed = false // a peer streams from the model whenever its client does
	for _, peer := range names {
		theirs := b.figure(subject{peer, w}, 1)
		b.row(name, fmt.Sprintf("%.2f ms, %.0f x less than %s (%.1f ms)", ours, theirs/ours, peer, theirs), fmt.Sprintf("at least %g x", least), theirs >= least*ours)
	}
}

// subject is a proxy under a workload.
type subject struct {
	name string
	workload
}

// figure returns the median CPU a turn, in milliseconds.
func (b *bench) figure(s subject, rounds int) float64 {
	if b.cpu[fmt.Sprint(s)] == 0 {
		var all []float64
		for range rounds {
			all = append(all, b.round(s))
		}
		b.cpu[fmt.Sprint(s)] = quantile(all, 0.5)
	}
	return b.cpu[fmt.Sprint(s)]
}

// pair is figure for two subjects whose rounds alternate, so that both meet the same noise.
func (b *bench) pair(one, other subject) (float64, float64) {
	var first, second []float64
	for range *rounds {
		second, first = append(second, b.round(other)), append(first, b.round(one))
	}
	b.cpu[fmt.Sprint(one)] = quantile(first, 0.5)
	return quantile(first, 0.5), quantile(second, 0.5)
}

func quantile(values []float64, q float64) float64 {
	return slices.Sorted(slices.Values(values))[int(q*float64(len(values)))]
}

// round starts a fresh process, warms it up, and measures it and its children.
func (b *bench) round(s subject) float64 {
	model := httptest.NewServer(&load.Model{Tokens: s.withIDs})
	defer model.Close()
	server, debug := b.start(s, model.URL)
	defer os.RemoveAll(server.Dir)
	defer server.Stop(syscall.SIGKILL)

	var opened atomic.Int64
	play := func(turns int) {
		n := int(opened.Add(1))
		target := load.Target{URL: server.URL, Key: "none"}
		switch s.name {
		case interpose, firstRelease:
			target = must(server.Open(b.ctx))
		case verifiers:
			target.Key = server.Keys[n]
		case rllm:
			target.URL += "/sessions/" + strconv.Itoa(n)
		}
		turn := load.NewConversation(target, s.dialect, s.stream, n).Turn
		if s.habits {
			turn = load.NewHabits(target, n).Turn
		}
		for range turns {
			check(turn(b.ctx, server.Client))
		}
		if target.ID != "" {
			check(server.Seal(b.ctx, target))
		}
	}
	parallel(s.atOnce, s.atOnce, func(int) { play(3) })

	waves := 2
	if s.name == verifiers || s.name == rllm {
		waves = 1 // which is seconds of CPU already
	}
	if debug != "" {
		waves = 20
		defer b.saveProfile(debug)()
	}
	before := cpuTime(server.Process.Pid)
	parallel(waves*s.atOnce, s.atOnce, func(int) { play(s.turns) })
	if s.name == rllm {
		must(server.Call(b.ctx, http.MethodPost, "/admin/flush", ""))
	}
	return (cpuTime(server.Process.Pid) - before).Seconds() * 1000 / float64(waves*s.atOnce*s.turns)
}

// start returns the subject's process, and the address of its profiler if one is wanted.
func (b *bench) start(s subject, model string) (server *load.Server, debug string) {
	script := func(name string) string { return filepath.Join(b.root, "tests", "bench", "peers", name+".py") }
	var args []string
	switch s.name {
	case floor:
		return must(load.Start(b.dir(), must(os.Executable()), "-floor", model)), ""
	case firstRelease:
		return b.serveWith(tool(firstRelease, "interpose"), model), ""
	case routers[0], routers[1]:
		return must(load.Start(b.dir(), tool(s.name, "python"), script("serve_router"), s.name, model)), ""
	case verifiers, rllm:
		if args = []string{script("serve_" + s.name), model}; s.hooks {
			args = append(args, "hooks")
		}
		return must(load.Start(b.dir(), tool(s.name, "python"), args...)), ""
	}
	if s.hooks {
		args = append(args, "--interceptor", script("noop"))
	}
	if s.withIDs {
		args = append(args, "--engine", "vllm")
	}
	if s.upstreamed {
		args = append(args, "--model-stream")
	}
	if *profile != "" {
		debug = freeAddress()
		args = append(args, "--pprof", debug)
	}
	return b.serve(model, args...), debug
}

// tool returns the path of a program that tests/bench/install has installed.
func tool(folder, program string) string {
	return filepath.Join(os.Getenv("INTERPOSE_TOOLS"), folder, "bin", program)
}

func freeAddress() string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	return listener.Addr().String()
}

func (b *bench) saveProfile(address string) (wait func()) {
	var wg sync.WaitGroup
	wg.Go(func() {
		resp := must(http.Get("http://" + address + "/debug/pprof/profile?seconds=6"))
		defer resp.Body.Close()
		check(os.WriteFile(*profile, must(io.ReadAll(resp.Body)), 0o644))
	})
	return wg.Wait
}

// parallel calls f with 0 to n-1, at most atOnce at a time.
func parallel(n, atOnce int, f func(int)) {
	var next atomic.Int64
	var wg sync.WaitGroup
	for range atOnce {
		wg.Go(func() {
			for i := int(next.Add(1)); i <= n; i = int(next.Add(1)) {
				f(i - 1)
			}
		})
	}
	wg.Wait()
}

// ownCPUTime returns the user and system time of a process.
func ownCPUTime(pid int) time.Duration {
	const processClock = 2 // CPUCLOCK_SCHED, as clock_getcpuclockid(3) encodes it
	var t unix.Timespec
	check(unix.ClockGettime(int32(^pid<<3|processClock), &t))
	return time.Duration(t.Nano())
}

// cpuTime is ownCPUTime with that of the process's live descendants.
func cpuTime(pid int) time.Duration {
	total := ownCPUTime(pid)
	for _, file := range must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))) {
		children, _ := os.ReadFile(file) // the thread may have ended
		for _, child := range strings.Fields(string(children)) {
			total += cpuTime(must(strconv.Atoi(child)))
		}
	}
	return total
}
