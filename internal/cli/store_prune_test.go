package cli

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

func countListed(t *testing.T, filters string) int {
	t.Helper()
	return strings.Count(onStore(t, "ls --json "+filters, silent), "\n")
}

func TestPrune(t *testing.T) {
	inStoreFolder(t)
	if err := os.WriteFile("interpose.toml", []byte("max-reward = 5\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, none := range []string{"", "--dry-run", "--run=", "--older-than 0s"} {
		onStore(t, "prune "+none, "prune needs a filter")
	}
	onStore(t, "prune --score check", "no condition on a score")
	os.Remove("interpose.toml")
	for _, empty := range []string{"--run", "--task", "--status", "--search", "--score"} {
		onStore(t, "prune --max-reward 1 "+empty+"=", empty+" is empty")
	}

	before := onStore(t, "export --format samples --advantages eventful", "exported")
	if out := onStore(t, "prune --group group-1 --dry-run", silent); out != "would remove 8 rollouts\n" || countListed(t, "") != 61 {
		t.Errorf("the dry run said %q", out)
	}
	if out := onStore(t, "prune --group group-1 --older-than 1h", silent); !strings.HasPrefix(out, "removed 8 rollouts") || countListed(t, "") != 53 {
		t.Errorf("the prune said %q", out)
	}
	if out := onStore(t, "verify", silent); !strings.HasPrefix(out, "53 rollouts intact, 0 altered") {
		t.Error(out)
	}
	if onStore(t, "export --format samples --advantages eventful", "exported") != before {
		t.Error("the rows of a rollout that stays have changed")
	}

	id := storetest.Small(0).ID
	os.MkdirAll("interpose.db-workspaces/"+id+"/src", 0o700)
	os.MkdirAll("interpose.db-workspaces/another", 0o700)
	os.MkdirAll("interpose.db-workspaces/"+storetest.Small(8).ID, 0o700) // as a prune that was killed leaves it
	onStore(t, "prune "+id, silent)
	if kept, _ := os.ReadDir("interpose.db-workspaces"); len(kept) != 1 || kept[0].Name() != "another" {
		t.Errorf("the kept workspaces are %v", kept)
	}
}

func TestTablesSayWhatWasPruned(t *testing.T) {
	inStoreFolder(t)
	onStore(t, "prune --group group-1", silent)
	onStore(t, "export --format tables -o tables", "left out 8 rollouts: pruned")
}

func TestPruneKeepsWhatWaitsForItsScores(t *testing.T) {
	t.Chdir(t.TempDir())
	server, err := storage.Open("interpose.db", storage.Options{})
	if err != nil {
		t.Fatal(err)
	}
	for i, promise := range []trace.Score{ending.UnscoredScore("solved"), ending.WaitingScore("rank")} {
		rollout := storetest.Small(i)
		if err := errors.Join(storetest.Put(server, rollout), server.AddScores(rollout.ID, promise)); err != nil {
			t.Fatal(err)
		}
	}
	onStore(t, "prune --older-than 1h", "^kept 2 rollouts: not yet scored")
	server.Close()
	if out := onStore(t, "prune --older-than 1h", silent); !strings.HasPrefix(out, "removed 2") {
		t.Errorf("with nobody left to score them, it said %q", out)
	}
}

// afterACrash moves to a folder whose store has one open rollout, of an owner that is dead.
func afterACrash(t *testing.T) {
	t.Helper()
	t.Chdir(t.TempDir())
	crashed, err := storage.Open("interpose.db", storage.Options{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { crashed.Close() })
	rollout := storetest.Small(0)
	rollout.Ending, rollout.Scores = trace.Ending{Status: trace.Open}, nil
	if err := storetest.Put(crashed, rollout); err != nil {
		t.Fatal(err)
	}
	owners, _ := filepath.Glob("interpose.db-owner-*")
	os.Remove(owners[0])
}

func TestPruneDoesWhatItsDryRunSaidAfterACrash(t *testing.T) {
	afterACrash(t)
	for _, flags := range []string{"--dry-run", ""} {
		onStore(t, "prune --older-than 1h "+flags, "^kept 1 rollout: still open")
	}
}

func TestPruneKeepsWhatItsFilterSelectsOnlyOnceItIsSealed(t *testing.T) {
	afterACrash(t)
	if out := onStore(t, "prune --status interrupted --dry-run", silent); out != "would remove 0 rollouts\n" {
		t.Errorf("the dry run said %q", out)
	}
	onStore(t, "prune --status interrupted", "^kept 1 rollout: still open")
	if countListed(t, "") != 1 {
		t.Error("the rollout that could be resumed is gone")
	}
}

func TestScoreMissingReplacesNothing(t *testing.T) {
	inStoreFolder(t)
	for name, script := range map[string]string{"one/monitor": "echo 1", "two/monitor": "echo 2", "two/other": "echo 3", "bad/monitor": "exit 1"} {
		os.Mkdir(name[:3], 0o700)
		if err := os.WriteFile(name, []byte("#!/bin/sh\n"+script), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	scored := func(args, says string) int { return strings.Count(onStore(t, "score --json "+args, says), "\n") }
	all := countListed(t, "--status completed,terminated,truncated")
	early := scored("--scorer one/monitor --group group-1", silent)
	scored("--scorer bad/monitor --group group-2", "exit code 1")
	if rest := scored("--scorer two/monitor --missing", silent); early == 0 || rest != all-early {
		t.Errorf("scored %d and then %d of %d", early, rest, all)
	}
	scored("--scorer two/monitor --missing", "no rollout to score")
	if n := scored("--scorer two/monitor --scorer two/other --missing --score monitor<2", silent); n != early {
		t.Errorf("scored %d, want %d", n, early)
	}
	if n := countListed(t, "--score monitor=1 --score other=3"); n != early {
		t.Errorf("%d of %d have kept their score", n, early)
	}
}
