package workspace

import (
	"bytes"
	"path/filepath"
	"testing"
)

func carry(t *testing.T, from, to string, how Unpacking) {
	t.Helper()
	var archive bytes.Buffer
	if err := Pack(&archive, from); err != nil {
		t.Fatal(err)
	}
	if err := Unpack(&archive, to, how); err != nil {
		t.Fatal(err)
	}
}

func TestArchiveCarriesFilesAndFollowsNoLink(t *testing.T) {
	from, to, outside := t.TempDir(), t.TempDir(), t.TempDir()
	sh(t, outside, "echo secret > file")
	sh(t, from, `mkdir a; echo 1 > a/run; chmod 4755 a/run; touch -d 2001-01-01 a/run; mkfifo pipe
		truncate -s 8M holes; touch "$(printf '\377')"; ln -s `+outside+" link")
	sh(t, to, "ln -s "+outside+" a; touch kept")
	carry(t, from, to, Unpacking{})
	got := sh(t, to, `ls | wc -l; stat -c '%a %.4y' a/run; stat -c '%s %b' holes; readlink link; ls `+outside)
	if want := "5 755 2001 8388608 0 " + outside + " file"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestUnpackReplacesOnlyWhenThereIsSomethingToPut(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	sh(t, from, "echo new > file; mkdir folder; touch folder/new")
	sh(t, to, "mkdir file folder missing; touch file/old folder/old missing/old")
	for _, name := range []string{"file", "folder", "missing"} {
		carry(t, filepath.Join(from, name), filepath.Join(to, name), Unpacking{Replace: true})
	}
	if got := sh(t, to, "cat file; "+list); got != "new ./file ./folder ./folder/new ./missing ./missing/old" {
		t.Errorf("got %s", got)
	}
}

func TestArchiveOfHolesAndDeepFoldersIsSmall(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	sh(t, from, `echo start > holes; truncate -s 1T holes; echo end >> holes; chmod 444 holes; mkdir -p $(printf 'd/%.0s' $(seq 400))`)
	carry(t, from, to, Unpacking{})
	carry(t, filepath.Join(from, "holes"), filepath.Join(to, "alone"), Unpacking{})
	got := sh(t, to, "for f in holes alone; do head -c 6 $f; tail -c 4 $f; stat -c '%a %s' $f; done; find d | wc -l")
	if want := "start end 444 1099511627780 start end 444 1099511627780 400"; got != want {
		t.Errorf("got %s", got)
	}
}
