package agent

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"
)

func TestCommandIsTheShellTextOfAnyAgent(t *testing.T) {
	for _, c := range []struct {
		name, arguments, want string
		isBash                bool
	}{
		{"run_shell_command", `{"command":"ls"}`, "ls", true},
		{"terminal", `{"command":"ls"}`, "ls", true},
		{"Monitor", `{"command":"ls"}`, "ls", true},
		{"exec_command", `{"cmd":"ls","command":"decoy"}`, "ls", true},
		{"shell", `{"commands":["ls","pwd"]}`, "ls\npwd", true},
		{"tool_call", `{"name":"monitor","arguments":{"command":"ls"}}`, "ls", true},
		{"tool_call", `{"name":"tool_call","arguments":{"name":"monitor","arguments":"{\"command\":\"ls\"}"}}`, "ls", true},
		{"tool_call", `{"name":"file_editor","arguments":{"command":"view"}}`, "", false},
		{"file_editor", `{"command":"create","path":"a"}`, "", false},
		{"task_tracker", `{"command":"plan"}`, "", false},
		{"unheard_of", `{"command":"ls","cmd":"pwd"}`, "ls\npwd", false},
	} {
		if got := Known.Command(c.name, c.arguments); got != c.want {
			t.Errorf("%s %s: the command is %q, want %q", c.name, c.arguments, got, c.want)
		}
		if got := slices.Contains(Known.Names(c.name, c.arguments), "Bash"); got != c.isBash {
			t.Errorf("%s %s: Bash matches: %v", c.name, c.arguments, got)
		}
		changed, err := Known.WithCommand(c.name, c.arguments, "id")
		if (err != nil) != (c.want == "") || strings.Contains(changed, "ls") {
			t.Errorf("%s %s: replaced by %s, %v", c.name, c.arguments, changed, err)
		}
	}
}

const somePatch = `*** Begin Patch\n*** Add File: a\n+x\n*** Update File: b\n*** Move to: /c\n@@\n same\n-y\n+z\n  *** Delete File: d \n*** End Patch`

func TestWritesOfAnyAgent(t *testing.T) {
	const patched = `write /w/a "x\n" ""; delete /w/b "" ""; edit /c "z\n" "y\n"; delete /w/d "" ""`
	for _, c := range [][3]string{
		{"Write", `{"file_path":"t/../a","content":"x"}`, `write /w/a "x" ""`},
		{"Edit", `{"file_path":"/a","old_string":"x","new_string":"y"}`, `edit /a "y" "x"`},
		{"edit", `{"path":"a","old":"","new":"x"}`, `write /w/a "x" ""`},
		{"edit", `{"path":"@~/a","edits":"[{\"oldText\":\"x\",\"newText\":\"y\"}]"}`, `edit /h/a "y" "x"`},
		{"write", `{"path":"decoy","filePath":"a","content":"x"}`, `write /w/a "x" ""; write /w/decoy "x" ""`},
		{"write_file", `{"file_path":"a"}`, `edit /w/a "" ""`},
		{"tool_call", `{"name":"write_file","arguments":{"file_path":"a","content":7}}`, `write /w/a "7" ""`},
		{"file_editor", `{"command":"create","path":"/a","file_text":"x"}`, `write /a "x" ""`},
		{"file_editor", `{"command":"view","path":"/a"}`, ""},
		{"apply_patch", `{"input":"` + somePatch + `"}`, patched},
		{"apply_patch", `{"operation":{"type":"create_file","path":"a","diff":"+x\n"}}`, `write /w/a "x\n" ""`},
		{"exec_command", `{"workdir":"/","cmd":"cd w && apply_patch <<'E'\n` + somePatch + `\nE"}`, patched},
		{"bash", `{"command":"echo x > a"}`, ""},
		{"Read", `{"file_path":"a"}`, ""},
	} {
		var got []string
		for _, w := range Known.WritesOf(c[0], c[1], Folders{Workdir: "/w", Home: "/h"}) {
			got = append(got, fmt.Sprintf("%s %s %q %q", w.Kind, w.Path, w.Text, w.Old))
		}
		if strings.Join(got, "; ") != c[2] {
			t.Errorf("%s %s:\n got %s\nwant %s", c[0], c[1], strings.Join(got, "; "), c[2])
		}
	}
}

func FuzzWrites(f *testing.F) {
	f.Add("apply_patch", `{"input":"`+somePatch+`"}`)
	f.Add("tool_call", `{"name":"edit","arguments":{"path":"file:a","edits":[1]}}`)
	f.Fuzz(func(t *testing.T, name, arguments string) {
		for _, w := range Known.WritesOf(name, arguments, Folders{}) {
			if !path.IsAbs(w.Path) {
				t.Errorf("%q is not absolute", w.Path)
			}
		}
	})
}
