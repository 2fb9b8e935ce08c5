package harbor

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/tasks"
)

// What needs a sandbox is tested in tests/sandboxes, and against Harbor itself in tests/harbor.

func TestRewardOfSeveralSteps(t *testing.T) {
	for name, c := range map[string]struct {
		rewards          []string
		over, lastCounts bool
		want             string
	}{
		"mean":                   {[]string{"1", "0.5", "0"}, false, false, "map[reward:0.5]"},
		"missing member is 0":    {[]string{`{"reward": 1, "a": 3}`, "1", "1"}, false, false, "map[a:1 reward:1]"},
		"stopped by min_reward":  {[]string{"1", "0.5"}, true, false, "map[reward:0.75]"},
		"ended early":            {[]string{"1", "0.5"}, false, false, "map[reward:0.5]"},
		"final":                  {[]string{"0", "0", "0.25"}, false, true, "map[reward:0.25]"},
		"final, by a min_reward": {[]string{"0.25"}, true, true, "map[reward:0.25]"},
		"final, ended early":     {[]string{"1"}, false, true, "map[reward:0]"},
	} {
		trial := Trial{Plan: &tasks.HarborPlan{Steps: make([]tasks.Step, 3), LastCounts: c.lastCounts}, over: c.over}
		for _, text := range c.rewards {
			reward, _ := tasks.ParseReward([]byte(text))
			trial.outcomes = append(trial.outcomes, outcome{reward: reward})
		}
		if got := fmt.Sprint(trial.combined().Values); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestOnlyLinksThatStayInsideAnArtifactAreCopied(t *testing.T) {
	for link, stays := range map[string]bool{
		"b": true, "../c/d": true, "..": true, ".": true,
		"/tests/answer": false, "../../tests": false, "../..": false, "up/../tests": false,
	} {
		if staysInside("a/link", link) != stays {
			t.Errorf("a/link -> %s: want %t", link, stays)
		}
	}
}

func TestExcludeMatchesAsTarDoes(t *testing.T) {
	excluded := excluding([]string{"*.tmp", ".git", "./build", "data/[!a]*", "[z-a]"})
	for name, want := range map[string]bool{
		"a/b.tmp": true, "a/.git/config": true, "build/x": true, "x/data/b/c": true,
		"a.tmpl": false, ".gitignore": false, "a/build": false, "data/a": false,
	} {
		if excluded(name) != want {
			t.Errorf("%s: want %t", name, want)
		}
	}
}

func TestFolderOfTestsAsItIsSent(t *testing.T) {
	dir := t.TempDir()
	script := exec.Command("sh", "-ec", `mkdir -p tests/cache tests/deep/cache; echo shared > common; cd tests
		printf '\357\273\277#!/bin/sh\r\ntrue\r\n' > test.sh; printf 'a\r\n' > data; chmod 600 test.sh data
		printf '# why\r\n*.log\r\n!keep.log\r\n/cache/\r\n' > .harborignore; echo own > deep/.harborignore
		touch a.log keep.log own cache/x deep/b.log deep/own
		ln -s ../common outer; ln -s data inner; ln -s /bin/sh absolute`)
	script.Dir = dir
	if out, err := script.CombinedOutput(); err != nil {
		t.Fatal(string(out))
	}
	var sent bytes.Buffer
	if err := (folder{path: filepath.Join(dir, "tests"), ignoring: true}).pack(tar.NewWriter(&sent), ".", nil); err != nil {
		t.Fatal(err)
	}
	var got []string
	for archive := tar.NewReader(&sent); ; {
		header, err := archive.Next()
		if err != nil {
			break
		}
		content, _ := io.ReadAll(archive)
		got = append(got, fmt.Sprintf("%s=%s%s", header.Name, content, header.Linkname))
		if header.Name == "test.sh" && os.FileMode(header.Mode) != 0o755 {
			t.Errorf("test.sh has the mode %o", header.Mode)
		}
	}
	const want = "absolute=/bin/sh data=a\r\n deep= deep/cache= inner=data keep.log= outer=shared\n own= test.sh=#!/bin/sh\ntrue\n"
	if strings.Join(got, " ") != want {
		t.Errorf("got %q", got)
	}
}

func FuzzPatterns(f *testing.F) {
	f.Add("**/a[!b]?\\*\n!/c/", "x/ac.*")
	f.Fuzz(func(t *testing.T, patterns, name string) {
		excluding([]string{patterns})(name)
		if !parseIgnoreRules(".", patterns).ignore(ignoreFile, false) {
			t.Error("the file of rules would be sent")
		}
	})
}
