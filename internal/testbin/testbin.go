// Package testbin gives tests the interpose binary, built from this checkout.
package testbin

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
)

// Path returns the binary's absolute path.
func Path(t testing.TB) string {
	t.Helper()
	path, err := build()
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// The folder is noted before any test can change it.
var startDir, _ = os.Getwd()

// build writes bin/interpose, as "make build" does. All test packages share that
// file, which the go command leaves alone when it is up to date.
var build = sync.OnceValues(func() (string, error) {
	mod, err := goCommand("env", "GOMOD")
	if err != nil {
		return "", err
	}
	root := filepath.Dir(mod)
	lock, err := os.Open(root)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return "", fmt.Errorf("lock the build: %w", err)
	}
	path := filepath.Join(root, "bin", "interpose")
	cmd := exec.Command("sh", "cmd/interpose/build", path)
	cmd.Dir = root
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build interpose: %w\n%s", err, out)
	}
	return path, nil
})

func goCommand(args ...string) (string, error) {
	cmd := exec.Command("go", args...)
	cmd.Dir = startDir
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("go %s: %w\n%s", args[0], err, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}
