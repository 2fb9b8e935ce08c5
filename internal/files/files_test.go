package files

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/interpose/interpose/trace"
)

func FuzzANameSurvivesJSON(f *testing.F) {
	for _, name := range []string{"plain", "café", "caf\xe9", "\uF7E9", "\uFFFD\xef\x9f"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		var back string
		text, _ := json.Marshal(Spell(name))
		if json.Unmarshal(text, &back); Unspell(back) != name {
			t.Errorf("%q came back as %q", name, Unspell(back))
		}
	})
}

func TestGlobs(t *testing.T) {
	for _, c := range []struct {
		glob, path string
		matches    bool
	}{
		{"tests", "tests/a/b.py", true}, {"./tests/", "tests/b.py", true}, {"tests", "tests.md", false},
		{"*.py", "a/b.py", false}, {"**/*.py", "b.py", true}, {"**/*.py", "/tmp/b.py", false},
		{"~/.bashrc", "/agent/.bashrc", true}, {".", "a/b", true},
	} {
		if glob, err := CleanGlob(c.glob); err != nil || Match(glob, c.path) != c.matches {
			t.Errorf("%+v: %v", c, err)
		}
	}
	for _, glob := range []string{"", "[a", "../x", "/workspace/x"} {
		if _, err := CleanGlob(glob); err == nil {
			t.Errorf("%q was taken", glob)
		}
	}
}

func TestWhoseAStepIs(t *testing.T) {
	adds := func(kind, path string, calls ...string) trace.FileStep {
		return trace.FileStep{Kind: kind, Calls: calls, Edits: []trace.FileEdit{{Path: path, After: trace.File{Mode: Pipe}}}}
	}
	l := NewLog([]trace.FileStep{
		adds(Setup, "setup"), adds(Work, "background"), adds(Work, "together", "a", "b", "outer"), {Kind: Undo, Calls: []string{"a"}},
		adds(Work, "later", "outer"), adds(Work, "late"), adds(End, "last", "b"),
	})
	got := fmt.Sprint(l.Show("b").Changes, l.Reversal(l.Show("b")), l.Show("outer").Changes, l.Unshown().Changes)
	if want := "[{background added} {together added}] map[] [{later added}] [{last added} {late added}]"; got != want {
		t.Errorf("got %s", got)
	}
}
