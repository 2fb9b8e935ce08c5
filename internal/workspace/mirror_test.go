package workspace

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"
)

const awkward = `mkdir -p a/b; echo 1 > a/run; chmod 755 a/run; ln a/run same; ln -s /nowhere link; mkfifo pipe
	truncate -s 1T holes; echo end >> holes; mkdir -p $(printf 'd/%.0s' $(seq 600))`

func checkAwkward(t *testing.T, dir string) {
	t.Helper()
	got := sh(t, dir, `ls -A; stat -c '%a %h' a/run; readlink link; tail -c 4 holes; test $(stat -c %b holes) -lt 999; find d | wc -l`)
	if want := "a d holes link same 755 2 /nowhere end 600"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestACopyCostsNoMoreThanItsSource(t *testing.T) {
	from, to := t.TempDir(), filepath.Join(t.TempDir(), "copy")
	sh(t, from, awkward)
	if err := Clone(from, to); err != nil {
		t.Fatal(err)
	}
	checkAwkward(t, to)
}

func TestMirrorFollowsEveryChange(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	var m Mirror
	carry := func() {
		var stream bytes.Buffer
		if err := m.Send(&stream, from); err != nil {
			t.Fatal(err)
		}
		if err := Receive(&stream, to); err != nil {
			t.Fatal(err)
		}
	}
	sh(t, from, awkward)
	sh(t, to, "touch stale")
	carry()
	checkAwkward(t, to)

	sh(t, from, "rm -r d holes link a/b; echo 2 > a/run; touch a/b; mkdir link")
	carry()
	if got := sh(t, to, "cat same; test -f a/b -a -d link; "+list); got != "2 ./a ./a/b ./a/run ./link ./same" {
		t.Errorf("got %s", got)
	}
}

func FuzzReceiveChangesNothingOutside(f *testing.F) {
	from := f.TempDir()
	os.MkdirAll(filepath.Join(from, "aa/bb"), 0o755)
	os.WriteFile(filepath.Join(from, "aa/cc"), []byte("text"), 0o644)
	os.Symlink("..", filepath.Join(from, "dd"))
	var stream bytes.Buffer
	new(Mirror).Send(&stream, from)
	f.Add(stream.Bytes())
	f.Add(bytes.ReplaceAll(stream.Bytes(), []byte("aa"), []byte("..")))
	f.Fuzz(func(t *testing.T, sent []byte) {
		outside := t.TempDir()
		os.WriteFile(filepath.Join(outside, "kept"), nil, 0o644)
		to := filepath.Join(outside, "to")
		Receive(bytes.NewReader(sent), to)
		Remove(to)
		if left, _ := os.ReadDir(outside); len(left) != 1 || left[0].Name() != "kept" {
			t.Errorf("outside is now %v", left)
		}
	})
}

func TestUsageCountsRealSizesAndEveryEntry(t *testing.T) {
	dir, since := t.TempDir(), time.Now().Add(-time.Second)
	sh(t, dir, "truncate -s 1T holes; mkdir locked; head -c 1048576 /dev/urandom > locked/file; ln locked/file again; touch $(seq 256); chmod 0 locked")
	if got := Usage([]string{dir}, since); got < 2<<20 || got > 2<<20+10*EntryCost {
		t.Errorf("got %d bytes", got)
	}
	if got := Usage([]string{dir}, time.Now().Add(time.Hour)); got != 0 {
		t.Errorf("what was there before counts for %d bytes", got)
	}
	if got := sh(t, dir, "stat -c %a locked; chmod 700 locked"); got != "0" {
		t.Errorf("the folder now has the mode %s", got)
	}
}
