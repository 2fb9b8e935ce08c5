package cli

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

func TestSettingsFileAsksForSeveralWorkers(t *testing.T) {
	dir := t.TempDir()
	os.WriteFile(filepath.Join(dir, "interpose.toml"), []byte("interceptor = 'workers=2 guard.py'\n"), 0o600)
	os.WriteFile(filepath.Join(dir, "guard.py"), []byte(`import os, interpose
@interpose.on_start
def start(rollout): rollout.metric("pid", os.getpid())`), 0o600)
	s := startServe(t, dir, "key", "--drain-timeout", "0s")
	rollouts := s.ready["url"] + "/api/rollouts"
	pids := map[any]bool{}
	for _, r := range []map[string]any{s.call("key", "POST", rollouts, ""), s.call("key", "POST", rollouts, "")} {
		sealed := s.call("key", "POST", rollouts+"/"+r["id"].(string)+"/seal", "{}")
		pids[sealed["metrics"].(map[string]any)["pid"]] = true
	}
	if len(pids) != 2 {
		t.Errorf("two rollouts were served by the processes %v", pids)
	}
}

func TestWorkersIsAnOptionOfAScorerOnlyBeforeAFile(t *testing.T) {
	for spec, isCommand := range map[string]bool{"workers=4 rewards.py": false, "workers=./count": true, "workers=wc -l": true} {
		if _, _, got := parseCommandSpec(spec); got != isCommand {
			t.Errorf("%s is taken for a command: %v", spec, got)
		}
	}
}

func TestAPauseHoldsTheJudgeAndNotTheShutdown(t *testing.T) {
	var asked atomic.Int32
	model := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		asked.Add(1)
		io.WriteString(w, `{"choices":[{"message":{"content":"fine"},"finish_reason":"stop"}]}`)
	}))
	defer model.Close()
	dir := t.TempDir()
	os.WriteFile(filepath.Join(dir, "guard.py"), []byte(`import interpose
@interpose.on_end
def end(e): e.rollout.judge("How did it go?")`), 0o600)
	s := startServe(t, dir, "key", "--model-url", model.URL, "--model", "m", "--interceptor", "guard.py", "--drain-timeout", "0s")
	api := s.ready["url"] + "/api/"
	first := s.call("key", "POST", api+"rollouts", "")
	s.call("key", "POST", api+"rollouts", "")

	s.call("key", "PUT", api+"model", `{"paused": true}`)
	sealed := make(chan map[string]any, 1)
	go func() {
		defer close(sealed)
		sealed <- s.call("key", "POST", api+"rollouts/"+first["id"].(string)+"/seal", `{"reward": 1}`)
	}()
	for s.call("key", "GET", api+"model", "")["waiting"] != 1.0 {
		if asked.Load() > 0 {
			t.Fatal("the judge was asked during the pause")
		}
		time.Sleep(5 * time.Millisecond)
	}
	s.call("key", "PUT", api+"model", `{"paused": false}`)
	if got := <-sealed; got["reward"] != 1.0 {
		t.Errorf("after the pause the rollout is %v", got)
	}

	// The second rollout's on_end comes in a pause that nobody will end.
	s.call("key", "PUT", api+"model", `{"paused": true}`)
	s.cmd.Process.Signal(syscall.SIGTERM)
	if err := s.cmd.Wait(); err != nil || asked.Load() != 1 {
		t.Errorf("serve ended with %v, after %d calls to the judge", err, asked.Load())
	}
}
