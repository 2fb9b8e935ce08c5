// Package simulation plays whole runs on a fake clock, over the real runner, control
// API, proxy and store. A seed picks what the policy does and which faults strike the
// model, the interceptors, the sandbox, the scorers, the store and the client. An
// oracle that shares no code with the product says how each rollout must come out.
//
//	go test ./tests/simulation -seeds 100000 -timeout 0  # more than make test plays
//	go test ./tests/simulation -seed 4711                # one that failed
package simulation

import (
	"context"
	"database/sql"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

var (
	seeds    = flag.Uint64("seeds", 300, "play this many seeds")
	fromSeed = flag.Uint64("from", 1, "begin with this `seed`")
	oneSeed  = flag.Uint64("seed", 0, "play only this `seed`")
)

// seedsPerStore spares most seeds the making of a store, which costs more than they do.
const seedsPerStore = 100

func TestEachPaysForItsOwn(t *testing.T) {
	first, last := *fromSeed, *fromSeed+*seeds-1
	if *oneSeed != 0 {
		first, last = *oneSeed, *oneSeed
	}
	t.Setenv("TMPDIR", t.TempDir())
	binary := filepath.Join(t.TempDir(), "interpose") // nothing runs it
	must(t, os.WriteFile(binary, nil, 0o755))
	for from := first; from <= last && !t.Failed(); from += seedsPerStore {
		synctest.Test(t, func(t *testing.T) {
			store, err := storage.Open(filepath.Join(t.TempDir(), "trace.db"), storage.Options{})
			must(t, err)
			defer store.Close()
			disk, err := sql.Open("sqlite3", store.Path()+"?_busy_timeout=60000&_synchronous=OFF")
			must(t, err)
			defer disk.Close()
			_, err = disk.Exec(storeFaults)
			must(t, err)
			for seed := from; seed <= min(last, from+seedsPerStore-1); seed++ {
				play(t, &world{plan: newPlan(seed), seed: seed, store: store, disk: disk}, binary)
			}
		})
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func play(t *testing.T, w *world, binary string) {
	w.errorf = func(format string, args ...any) {
		t.Errorf("%s\nTo replay it: go test ./tests/simulation -seed %d\n%v", fmt.Sprintf(format, args...), w.seed, w.plan)
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	must(t, w.serve(ctx))
	defer w.server.Close(ctx)
	var drive driver
	var err error
	if w.hosted {
		var stop func()
		drive, stop, err = w.trainer()
		defer stop()
	} else {
		drive, err = w.runner(ctx, binary)
	}
	must(t, err)

	var wg sync.WaitGroup
	for task := range w.tasks {
		wg.Go(func() { w.judge(task, drive(ctx, task)) })
	}
	wg.Wait()
}

// judge compares what the store says of a task with what the oracle does.
func (w *world) judge(task int, tries []*rollout) {
	r := tries[len(tries)-1]
	s, err := w.store.Summary(r.id)
	if err != nil || !s.Sealed {
		w.errorf("task %d is not sealed: %v", task, err)
		return
	}
	want, wantTries := w.foresee(w.tasks[task])
	got := verdict{ending: strings.TrimSuffix(fmt.Sprint(s.Status, "/", s.Cause), "/"), bystander: s.Bystander, reward: s.Reward, points: int(r.points.Load())}
	if want.ending == "limit" && (s.Status == trace.Truncated || s.Status == trace.Timeout) {
		got.ending = "limit"
	}
	if got.String() != want.String() || len(tries) != wantTries {
		w.errorf("task %d: got %v in %d tries (%s, %v)\nwant %v in %d", task, got, len(tries), s.Reason, s.ScoreErrors, want, wantTries)
	}
	if s.Cause == trace.CauseStorage {
		return
	}
	if counted := int64(s.Metrics["discarded_samples"]); counted != r.discarded.Load() {
		w.errorf("task %d: %d samples were discarded, and %d counted", task, r.discarded.Load(), counted)
	}
}
