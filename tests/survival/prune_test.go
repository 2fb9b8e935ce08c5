//go:build linux

package survival

import (
	"errors"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/tests/load"
)

// An agent takes turns throughout. Each prune is killed as soon as it is seen to have removed something.
func TestPruneKilledBesideAServer(t *testing.T) {
	t.Parallel()
	const old = 2500
	dir := t.TempDir()
	path := filepath.Join(dir, "interpose.db")
	must(t, storetest.Fill(path, old))
	model := httptest.NewServer(&load.Model{})
	defer model.Close()
	server := serve(t, dir, "--model-url", model.URL)
	target, err := server.Open(t.Context())
	must(t, err)
	agent := load.NewConversation(target, load.Chat, false, 0)
	store, err := storage.Open(path, storage.Options{ReadOnly: true})
	must(t, err)
	defer store.Close()
	count := func(withPruned bool) int {
		stats, err := store.Stats(storage.Filter{Run: "run-0", WithPruned: withPruned})
		must(t, err)
		return stats.Rollouts
	}

	for left := old; left > 0; left = count(false) {
		prune := exec.Command(testbin.Path(t), "prune", "--db", path, "--run", "run-0")
		must(t, prune.Start())
		exited := make(chan error, 1)
		go func() { exited <- prune.Wait() }()
		for count(false) == left && len(exited) == 0 {
			must(t, agent.Turn(t.Context(), server.Client))
		}
		prune.Process.Kill()
		if failed, ok := errors.AsType[*exec.ExitError](<-exited); ok && failed.Exited() {
			t.Fatal("the prune failed:", failed)
		}
		if count(true) != old {
			t.Fatalf("%d of %d rollouts are there or have a tombstone", count(true), old)
		}
		for verdict, err := range store.Verify() {
			if must(t, err); verdict.Problem != "" {
				t.Fatal(verdict)
			}
		}
	}
	must(t, server.Seal(t.Context(), target))
	summary, err := store.Summary(target.ID)
	if must(t, err); summary.Turns != len(agent.Calls) || summary.Turns == 0 {
		t.Errorf("%d of %d turns were recorded", summary.Turns, len(agent.Calls))
	}
	server.Stop(syscall.SIGTERM)
}
