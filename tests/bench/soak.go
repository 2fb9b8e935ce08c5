//go:build linux

package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/interpose/interpose/tests/load"
)

// soak records rollouts and reads their rows for as long as -soak says, while those older than
// two minutes are pruned. It compares the second quarter of that time with the last.
func (b *bench) soak() {
	if *soakFor == 0 {
		return
	}
	model := httptest.NewServer(&load.Model{Tokens: true, Delay: time.Second})
	defer model.Close()
	server := b.serve(model.URL, "--engine", "vllm")
	defer server.Stop(syscall.SIGKILL)
	soaking, cancel := context.WithTimeout(b.ctx, *soakFor)
	defer cancel()

	var agents sync.WaitGroup
	var rollouts atomic.Int64
	for range 32 {
		agents.Go(func() {
			for soaking.Err() == nil {
				b.playAndRead(server, int(rollouts.Add(1)))
			}
		})
	}
	metric := func(name string) func() float64 {
		return func() float64 { return must(server.Metric(b.ctx, name)) }
	}
	gauges := []struct {
		name string
		read func() float64
		seen []float64
	}{
		{name: "MB of memory", read: func() float64 { return statusMB(server.Process.Pid, "VmRSS") }},
		{name: "goroutines", read: metric("go_goroutines")},
		{name: "file descriptors", read: metric("process_open_fds")},
		{name: "MB of disk", read: func() float64 { return storeKB(server.Dir) / 1000 }},
	}
	for tick := time.Tick(15 * time.Second); soaking.Err() == nil; <-tick {
		for i, gauge := range gauges {
			gauges[i].seen = append(gauge.seen, gauge.read())
		}
		if said, err := exec.Command(b.binary(), "prune", "--db", server.Dir+"/interpose.db", "--older-than", "2m").CombinedOutput(); err != nil {
			log.Panicf("prune: %v: %s", err, said)
		}
	}
	agents.Wait()
	must(exec.Command(b.binary(), "verify", "--db", server.Dir+"/interpose.db").Output())

	name := fmt.Sprintf("Soak of %v, %d rollouts", *soakFor, rollouts.Load())
	for _, gauge := range gauges {
		quarter := len(gauge.seen) / 4
		early, late := quantile(gauge.seen[quarter:2*quarter], 0.5), quantile(gauge.seen[3*quarter:], 0.5)
		b.row(name, fmt.Sprintf("%.0f %s early, %.0f late, %.0f at most", early, gauge.name, late, slices.Max(gauge.seen)), "within 10%", late <= 1.1*early)
	}
}

// playAndRead does with one rollout what a trainer does.
func (b *bench) playAndRead(server *load.Server, n int) {
	target := must(server.Open(b.ctx))
	turn := load.NewConversation(target, load.Chat, false, n).Turn
	if n%2 == 0 {
		turn = load.NewHabits(target, n).Turn
	}
	for range 5 + n%25 {
		check(turn(b.ctx, server.Client))
	}
	check(server.Seal(b.ctx, target))
	must(server.Call(b.ctx, http.MethodPost, "/api/rollouts/"+target.ID+"/scores", `{"name":"check","value":1}`))
	must(server.Call(b.ctx, http.MethodGet, "/api/rollouts/"+target.ID+"/samples", ""))
}
