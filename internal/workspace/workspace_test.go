package workspace

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// sh runs a script in dir and returns its output.
func sh(t *testing.T, dir, script string) string {
	t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
	return strings.Join(strings.Fields(string(out)), " ")
}

const list = "find . -mindepth 1 | LC_ALL=C sort"

func TestCopyLeavesOutHiddenAndSpecialFiles(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	sh(t, from, `mkdir -p src secrets; echo a > src/a; chmod 755 src/a; echo x > secrets/x; echo key > tasks; ln tasks alias
		touch s.db s.db-wal s.dbx; mkfifo pipe; ln -s /nowhere link`)
	hidden := append(StoreFiles(filepath.Join(from, "s.db")), filepath.Join(from, "tasks"), filepath.Join(from, "secrets"))
	before, _ := Digest(from, hidden)
	if err := Copy(from, to, hidden); err != nil {
		t.Fatal(err)
	}
	if got := sh(t, to, "test -x src/a; readlink link; "+list); got != "/nowhere ./link ./s.dbx ./src ./src/a" {
		t.Errorf("got %s", got)
	}
	if copied, _ := Digest(to, nil); copied != before {
		t.Error("the copy has another digest")
	}
	sh(t, from, "echo b > src/a")
	if after, _ := Digest(from, hidden); after == before {
		t.Error("a change kept the digest")
	}
}

func TestNothingFollowsALinkOrBlocksOnAFIFO(t *testing.T) {
	outside, dir := t.TempDir(), t.TempDir()
	sh(t, outside, "echo 1 > file")
	trap := "ln -s " + outside + " folder; ln -s " + outside + "/file file; mkfifo pipe; mkdir -p locked/in; chmod 0 locked/in locked"
	sh(t, dir, trap)
	for _, name := range []string{"folder/file", "file", "pipe", "locked/in"} {
		if err := Write(dir, name, []byte("2"), 0o600); err != nil {
			t.Error(err)
		}
	}
	dir = t.TempDir()
	sh(t, dir, trap)
	if err := Remove(dir); err != nil {
		t.Error(err)
	}
	if _, err := os.Lstat(dir); err == nil {
		t.Error("the folder is still there")
	}
	if got := sh(t, outside, "cat file; "+list); got != "1 ./file" {
		t.Errorf("outside is now %s", got)
	}
}

func TestDefuseKeepsOnlyWhatStaysInside(t *testing.T) {
	base := t.TempDir()
	sh(t, base, `echo key > answers; mkdir -p w/d; cd w; echo ok > d/f; mkfifo pipe; ln -s d/f near; ln -s /workspace/d/f d/far
		ln -s ../answers up; ln -s "$PWD/../answers" absolute; ln -s /workspace/../answers sly; ln -s . self; ln -s self/../answers chain; chmod 0 d/f d`)
	dir := filepath.Join(base, "w")
	if err := Defuse(dir, "/workspace"); err != nil {
		t.Fatal(err)
	}
	if got := sh(t, dir, "cat near d/far; "+list); got != "ok ok ./d ./d/f ./d/far ./near ./self" {
		t.Errorf("got %s", got)
	}
}

func TestSweepRemovesOnlyAbandonedScratchFolders(t *testing.T) {
	temp := t.TempDir()
	t.Setenv("TMPDIR", temp)
	live, _ := NewScratch("live")
	defer live.Close()
	dead, _ := NewScratch("dead")
	dead.lock.Close()
	sh(t, temp, "mkdir interpose-other")
	Sweep()
	if got := sh(t, temp, "ls"); got != "interpose-live interpose-other" {
		t.Errorf("got %s", got)
	}
}
