package rollout_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/rollout"
)

func TestReplacingTheBinaryChangesNothingForARunner(t *testing.T) {
	binary := filepath.Join(t.TempDir(), "interpose")
	must(t, exec.Command("cp", testbin.Path(t), binary).Run())
	r := newRig(t, rollout.Config{Binary: binary})
	task := fields{"prompt": "touch out", "check": "test -e out"}
	expect(t, r.run(task), "completed 1")

	must(t, os.Remove(binary))
	expect(t, r.run(task), "completed 1")
	must(t, os.WriteFile(binary, []byte("#!/bin/sh\nexit 3\n"), 0o755))
	expect(t, r.run(task), "completed 1")
}
