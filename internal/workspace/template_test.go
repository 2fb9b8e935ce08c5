package workspace

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// These hold for a copy and for an overlay alike. Which they get depends on who runs them.

func newTemplate(t *testing.T, script string) *Template {
	t.Helper()
	template := &Template{Dir: t.TempDir(), Changed: func() {}}
	t.Setenv("TMPDIR", t.TempDir())
	sh(t, template.Dir, "mkdir old; (cd old; touch $(seq 200)); "+script)
	t.Cleanup(func() {
		if left, _ := os.ReadDir(os.TempDir()); len(left) > 0 {
			t.Errorf("left behind: %v", left)
		}
	})
	return template
}

func fill(t *testing.T, template *Template, hidden ...string) string {
	t.Helper()
	s, err := NewScratch(rand.Text())
	if err != nil {
		t.Fatal(err)
	}
	os.Mkdir(s.Workspace(), 0o755)
	release, err := template.Fill(s, hidden)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		s.Close()
		release()
	})
	return s.Workspace()
}

func TestWorkspacesShareNoChange(t *testing.T) {
	template := newTemplate(t, "echo a > old/1")
	one, other := fill(t, template), fill(t, template)
	if err := os.Rename(filepath.Join(one, "old"), filepath.Join(one, "new")); err != nil {
		t.Fatal(err)
	}
	if got := sh(t, one, "echo b >> new/1; rm new/2; ls; cat new/1"); got != "new a b" {
		t.Errorf("got %s", got)
	}
	for _, dir := range []string{other, template.Dir} {
		if got := sh(t, dir, "ls; cat old/1 old/2"); got != "old a" {
			t.Errorf("%s has %s", dir, got)
		}
	}
}

func TestHiddenFilesStayHiddenHoweverTheyComeIn(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "key")
	for name, tc := range map[string]struct{ before, after, hidden string }{
		"there from the start": {before: "touch key", hidden: "key"},
		"made later":           {after: "touch store-wal", hidden: "store-*"},
		"by another name":      {before: "touch " + outside + "; ln " + outside + " alias", hidden: outside},
		"special":              {before: "mkfifo pipe"},
	} {
		t.Run(name, func(t *testing.T) {
			template := newTemplate(t, tc.before)
			t.Chdir(template.Dir)
			dir := fill(t, template, tc.hidden)
			sh(t, template.Dir, tc.after)
			if got := sh(t, dir, "ls -A"); got != "old" {
				t.Errorf("got %s", got)
			}
		})
	}
}

func TestChangeUnderARunningWorkspaceIsUnseenOrTold(t *testing.T) {
	template, told := newTemplate(t, ""), false
	template.Changed = func() { told = true }
	running := fill(t, template)
	sh(t, template.Dir, "touch added")
	for _, b := range template.bases {
		b.fresh = time.Time{}
	}
	later := fill(t, template)
	sh(t, template.Dir, "touch last")
	if seen := sh(t, running, "ls") != "old"; seen != told {
		t.Errorf("seen: %v, told: %v", seen, told)
	}
	if got := sh(t, later, "ls"); got != "added old" {
		t.Errorf("the next workspace has %s", got)
	}
}
