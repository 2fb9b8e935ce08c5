package agent

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/interpose/interpose/trace"
)

func save(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o700); err != nil {
		t.Fatal(err)
	}
	return path
}

var mistakes = map[string]string{
	"":                                          "agent.toml: command: is missing; give",
	"comand = 'x'":                              "agent.toml:1: comand: there is no such key; use program, install, version, command",
	"\ncommand = ['x']":                         "agent.toml:2: command: the value is of the wrong type; use",
	`command = "\d"`:                            "single quotes",
	"command = 'x'\nversion = '1'":              "version: there is no program",
	"command = 'x'\ncopy = ['none']":            "copy: open none",
	"command = 'x'\nsummary_prompts = ['']":     "summary_prompts: an empty one",
	"[env]\nA = 'b'\ncommand = 'x'":             "env.command: this key is read as a variable here; move it above",
	"command = 'x'\nenv.A = '${INTERPOSE_KEY}'": "env.A: ${INTERPOSE_KEY} cannot be filled in; use one of INTERPOSE_URL",
	"command = 'x'\nenv.A = 1":                  "agent.toml:2: env.A: the value is of the wrong type",
	"command = 'x'\nfiles.'../a' = ''":          `files."../a": give a path relative to the agent's home`,
	"shells.run = ''":                           "shells.run: name the argument",
	"wrappers.call.name = 'n'":                  "wrappers.call: give both",
	"[[writes]]\ntool = 'put'":                  "writes: entry 1 needs",
	"[calls]\nregex = 'x'":                      "agent.toml:2: calls.regex: there is no such key; use pattern, json",
	"[calls]\npattern = '(?=x)'":                "calls.pattern: error parsing regexp",
	"[calls]\npattern = 'run .*'":               "calls.pattern: it has no group",
	"[calls]\njson = 'a[0]'":                    "calls.json: write keys between dots",
	"[calls]\njson = 'a'\npattern = 'run (.*)'": "calls: give either",
}

func TestAMistakeIsNamedWithItsCure(t *testing.T) {
	for text, want := range mistakes {
		path := save(t, "agent.toml", text)
		if _, err := Find(path); err == nil || !strings.HasPrefix(err.Error(), path) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func FuzzProfileFile(f *testing.F) {
	for text := range mistakes {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := parseFile("agent.toml", []byte(text), fstest.MapFS{}); err != nil && !strings.HasPrefix(err.Error(), "agent.toml") {
			t.Errorf("the error does not name the file: %v", err)
		}
	})
}

func TestAProfileFileStartsEachUserTurn(t *testing.T) {
	path := save(t, "agent.toml", "\ufeff"+strings.ReplaceAll(`
		program = "echo"
		command = 'agent first "$A" "$@"'
		resume = 'agent later "$A" "$@"'
		env.A = "${INTERPOSE_MODEL} ${OTHER}"
		files."a/b.json" = '{"model": "${INTERPOSE_MODEL}"}'`, "\n", "\r\n"))
	p, err := Find(path)
	if err != nil {
		t.Fatal(err)
	}
	program, err := p.Start(t.Context(), Options{Args: []string{"--more"}})
	if err != nil {
		t.Fatal(err)
	}
	r := Rollout{Model: `m"$(x)`, Turns: []trace.Content{trace.Text("a"), trace.Text("b")}}
	processes, err := program.Processes(r)
	if err != nil {
		t.Fatal(err)
	}
	for i, word := range []string{"first", "later"} {
		cmd := exec.Command(processes[i].Args[0], processes[i].Args[1:]...)
		cmd.Env = processes[i].Env
		if out, err := cmd.Output(); string(out) != word+` m"$(x) ${OTHER} --more`+"\n" {
			t.Errorf("turn %d: %q, %v", i+1, out, err)
		}
		if got := string(processes[i].Files["a/b.json"]); got != `{"model": "m\"$(x)"}` {
			t.Errorf("the file holds %s", got)
		}
	}
	r.System = "Be brief."
	if _, err := program.Processes(r); err == nil || !strings.Contains(err.Error(), "$INTERPOSE_SYSTEM_FILE") {
		t.Errorf("a system prompt that would be lost gives %v", err)
	}
}

func TestAVersionThatDoesNotWorkIsRefused(t *testing.T) {
	own := save(t, "agent.toml", "program = 'x'\ncommand = 'agent'\nversion = '1.3.0'\nbroken_versions = {'1.2' = 'it hangs'}")
	for _, c := range []struct{ harness, version, refusal, warning string }{
		{"codex", "codex-cli 0.140.0", "version 0.140.0, which does not work", ""},
		{own, "1.2.7", "version 1.2.7, which does not work with interpose: it hangs", ""},
		{own, "1.20.0", "", "is tested with 1.3.0"},
	} {
		p, err := Find(c.harness)
		if err != nil {
			t.Fatal(err)
		}
		program, err := p.Start(t.Context(), Options{Bin: save(t, "agent", "#!/bin/sh\necho "+c.version)})
		if (err != nil) != (c.refusal != "") || err != nil && !strings.Contains(err.Error(), c.refusal) || !strings.Contains(program.Warning, c.warning) {
			t.Errorf("%s: got %v and the warning %q", c.version, err, program.Warning)
		}
	}
}
