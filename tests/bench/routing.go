//go:build linux

package main

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"syscall"
	"time"

	"github.com/interpose/interpose/tests/load"
)

// routing measures turns that add about 1,000 tokens to 100,000, with the experts of each position.
func (b *bench) routing() {
	model := httptest.NewServer(&load.Model{Tokens: true, Routing: true})
	defer model.Close()
	measure := func(binary string, rollouts, turns int) (ms, peakMB float64) {
		server := b.serveWith(binary, model.URL, "--engine", "vllm")
		defer os.RemoveAll(server.Dir)
		defer server.Stop(syscall.SIGKILL)
		all := make([]*load.Conversation, rollouts)
		parallel(rollouts, 2, func(i int) { // each first turn brings all 100,000 positions
			all[i] = load.NewConversation(must(server.Open(b.ctx)), load.Chat, false, i)
			all[i].Lengthen(turnsOf100000Tokens)
			check(all[i].Turn(b.ctx, server.Client))
		})
		before := cpuTime(server.Process.Pid)
		parallel(rollouts, rollouts, func(i int) {
			for range turns {
				check(all[i].Turn(b.ctx, server.Client))
			}
		})
		took := cpuTime(server.Process.Pid) - before
		return took.Seconds() * 1000 / float64(rollouts*turns), statusMB(server.Process.Pid, "VmHWM")
	}
	first, _ := measure(tool(firstRelease, "interpose"), 4, 8)
	ours, _ := measure(b.binary(), 4, 8)
	b.row("A turn that adds 1,000 tokens to 100,000, with routing",
		fmt.Sprintf("%.1f ms, %.0f x less than the first release (%.0f ms)", ours, first/ours, first), "20 x less", first >= 20*ours)
	each, peak := measure(b.binary(), 256, 4)
	b.row("256 such rollouts, all at once", fmt.Sprintf("peak %.0f MB; %.1f ms a turn", peak, each), "2,000 MB", peak <= 2000)
}

// rows reads the rows of a rollout that split at each turn, and asks for /healthz meanwhile.
func (b *bench) rows() {
	model := httptest.NewServer(&load.Model{Tokens: true, Routing: true, Splits: true})
	defer model.Close()
	server := b.serve(model.URL, "--engine", "vllm")
	c := load.NewConversation(must(server.Open(b.ctx)), load.Chat, false, 0)
	for range 100 {
		c.Add(must(c.Send(b.ctx, server.Client)), `"ok"`)
	}
	check(server.Seal(b.ctx, c.Target))
	server.Stop(syscall.SIGTERM)

	server = b.serve(model.URL, "--db", server.Dir+"/interpose.db") // so that the peak is that of the reading
	defer server.Stop(syscall.SIGKILL)
	idle := statusMB(server.Process.Pid, "VmHWM")
	var sizes []float64
	done := make(chan struct{})
	go func() {
		defer close(done)
		sizes = b.lineSizesMB(server, "/api/rollouts/"+c.ID+"/samples")
	}()
	probes := b.probeHealth(server, done)
	grown, largest := statusMB(server.Process.Pid, "VmHWM")-idle, sizes[len(sizes)-1]
	// The trace has each position once, as the last row has.
	b.row("The rows of a rollout that split 100 times",
		fmt.Sprintf("%.0f MB for %d rows of up to %.0f MB; p99 of `/healthz` %.0f ms", grown, len(sizes), largest, quantile(probes, 0.99)),
		"the trace and two rows", len(sizes) == 100 && grown <= 3*largest)
}

func (b *bench) lineSizesMB(server *load.Server, path string) (sizes []float64) {
	req := must(http.NewRequestWithContext(b.ctx, http.MethodGet, server.URL+path, nil))
	req.Header.Set("Authorization", "Bearer "+server.AdminKey)
	resp := must(server.Client.Do(req))
	defer resp.Body.Close()
	for lines := bufio.NewReader(resp.Body); ; {
		line, err := lines.ReadBytes('\n')
		if err == io.EOF {
			return sizes
		}
		check(err)
		sizes = append(sizes, float64(len(line))/(1<<20))
	}
}

// probeHealth returns how many milliseconds each call of /healthz took, until done is closed.
func (b *bench) probeHealth(server *load.Server, done <-chan struct{}) (probes []float64) {
	for tick := time.Tick(10 * time.Millisecond); ; {
		select {
		case <-tick:
			probes = append(probes, timed(func() { must(server.Call(b.ctx, http.MethodGet, "/healthz", "")) }))
		case <-done:
			return probes
		}
	}
}
