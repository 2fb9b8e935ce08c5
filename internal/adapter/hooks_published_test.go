package adapter

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/trace"
)

// sentEvents returns the events that hooks were sent.
func sentEvents(t *testing.T, sent string) (all []map[string]any) {
	t.Helper()
	for line := range strings.Lines(sent) {
		var e map[string]any
		must(t, json.Unmarshal([]byte(line), &e))
		all = append(all, e)
	}
	return all
}

func sandboxedCall(name, arguments string) *interception.Call {
	r := &interception.Rollout{Workspace: "/host/ws", Workdir: "/workspace"}
	return &interception.Call{Rollout: r, ID: "c1", Name: name, RawArguments: arguments}
}

func TestFileToolsHaveClaudeCodesShapes(t *testing.T) {
	t.Parallel()
	const patch = `{"input":"*** Add File: a\n+x\n*** Update File: /etc/b\n-o\n+n"}`
	for _, c := range []struct{ matcher, name, arguments, want string }{
		{"Write", "Write", `{"file_path":"t/../a","content":"x"}`, "Write /host/ws/a x <nil>;"},
		{"Write", "Write", `{"file_path":"/workspace2/a","content":"x"}`, "Write /workspace2/a x <nil>;"},
		{"Read", "Read", `{"file_path":"/workspace/a"}`, "Read /host/ws/a <nil> <nil>;"},
		{"", "edit", `{"path":"a","old":"","new":"x"}`, "Write /host/ws/a x <nil>;"},
		{"Write", "edit", `{"path":"a","old":"o","new":"n"}`, "Write /host/ws/a n n;"},
		{"Edit|Write", "apply_patch", patch, "Write /host/ws/a x\n <nil>;Edit /etc/b <nil> n\n;"},
		{"apply_patch", "apply_patch", `{"input":"*** Delete File: a"}`, "apply_patch /host/ws/a  ;"},
		{"", "apply_patch", `{"input":"*** Add File: a\n+x"}`, "Write /host/ws/a x\n <nil>;apply_patch /host/ws/a x\n <nil>;"},
		{"Write", "exec_command", `{"cmd":"apply_patch <<EOF\n*** Add File: a\n+x\nEOF"}`, "Write /host/ws/a x\n <nil>;"},
		{"Write", "exec_command", `{"cmd":"ls"}`, ""},
		{"Bash", "tool_call", `{"name":"monitor","arguments":{"command":"ls"}}`, "Bash <nil> <nil> <nil>;"},
		{"Task", "Agent", `{}`, "Agent <nil> <nil> <nil>;"},
	} {
		in, sent := claudeHooks(t, hook{"PreToolUse", c.matcher, ""})
		expect(t, nil)(in[0].OnToolCall(t.Context(), sandboxedCall(c.name, c.arguments)))
		got := ""
		for _, e := range sentEvents(t, sent()) {
			input := e["tool_input"].(map[string]any)
			got += fmt.Sprintf("%v %v %v %v;", e["tool_name"], input["file_path"], input["content"], input["new_string"])
		}
		same(t, got, c.want)
	}
}

func TestPathsCrossTheSandboxBothWays(t *testing.T) {
	t.Parallel()
	in, _ := claudeHooks(t,
		hook{"PreToolUse", "Write", specific(`"updatedInput": {"file_path": "/host/ws/b", "content": "y"}`)},
		hook{"PreToolUse", "Write", `case $IN in *'"file_path":"/workspace/tests/'*) exit 2;; esac`})
	expect(t, actions{interception.Arguments{JSON: `{"content":"y","file_path":"/workspace/b"}`}})(
		in[0].OnToolCall(t.Context(), sandboxedCall("Write", `{"file_path":"a","content":"x"}`)))
	expect(t, actions{interception.Arguments{JSON: `{"new":"y","old":"","path":"/workspace/b"}`}})(
		in[0].OnToolCall(t.Context(), sandboxedCall("edit", `{"path":"a","old":"","new":"x"}`)))
	expect(t, refused("Blocked by a hook."))(in[1].OnToolCall(t.Context(), sandboxedCall("Write", `{"file_path":"tests/a","content":"x"}`)))
}

func TestIfChoosesTheCalls(t *testing.T) {
	t.Parallel()
	// Each call is a command or "NAME ARGUMENTS", after "-" if the hook is to run and "+" if not.
	for rule, calls := range map[string][]string{
		"Bash(git push:*)": {
			"-git push", "-ls && A=1 git  'push' -f", "-echo $(git push)", "-timeout 5 git push", "-git $verb", "-$run", "-ls 'unclosed",
			"+git pushy", "+echo git push", "+ls $HOME", "+git status",
		},
		"Bash(rm -rf /tmp/*)":    {"-rm -rf /tmp/a", "-rm -rf $x", "+rm -rf /var"},
		"Edit(*.py)":             {`-Write {"file_path":"a/b.py"}`, `-apply_patch {"input":"*** Delete File: b.py"}`, `+Write {"file_path":"b.pyc"}`, "+cat b.py"},
		"Edit(/tests/**)":        {`-edit {"path":"x/../tests/a/b","old":"","new":""}`, `+Write {"file_path":"src/tests/a"}`},
		"Read(//etc)":            {`-Read {"file_path":"../etc/passwd"}`, `+Read {"file_path":"etc/a"}`},
		"WebFetch(domain:*.org)": {`-WebFetch {"url":"https://A.org:1/"}`, `+WebFetch {"url":"https://a.com/b.org"}`},
		"mcp__db":                {`-mcp__db__drop {}`, `+mcp__dbx__drop {}`},
	} {
		in := mustLoad(t, Host{}, write(t, "hooks.json", fmt.Sprintf(`{"PreToolUse": [{"hooks": [{"type": "command", "command": "exit 2", "if": %q}]}]}`, rule)))
		for _, text := range calls {
			name, arguments, isJSON := strings.Cut(text[1:], " {")
			call := sandboxedCall(name, "{"+arguments)
			if !isJSON {
				call = shellCall(call.Rollout, text[1:])
			}
			got, err := in[0].OnToolCall(t.Context(), call)
			if err != nil || (len(got) > 0) != (text[0] == '-') {
				t.Errorf("%s on %s: %v, %v", rule, text, got, err)
			}
		}
	}
}

func TestTranscriptHasWhatTheModelSawAndGoesAtTheSeal(t *testing.T) {
	t.Parallel()
	const copyIt = `cat "$(echo "$IN" | sed 's/.*"transcript_path":"\([^"]*\)".*/\1/')" >>"$CLAUDE_PROJECT_DIR/sent"`
	in, sent := claudeHooks(t, hook{"PreToolUse", "", ""}, hook{"Stop", "", copyIt})
	hides := interception.Interceptor{Name: "hides", OnToolResult: func(context.Context, *interception.Result) ([]interception.Action, error) {
		return actions{interception.Replace{Content: trace.Text("***")}}, nil
	}}
	newWorld(t, append(in, hides)...).rollout("", shell("ls")...)
	events := sentEvents(t, sent())
	same(t, len(events), 6)
	holds(t, sent(), `"message":{"content":"go","role":"user"}`, `"input":{"command":"ls"},"name":"bash","type":"tool_use"`,
		`{"content":"***","is_error":false,`, `{"content":[{"text":"Done.","type":"text"}],"role":"assistant"}`)
	for t.Context().Err() == nil { // the removal has no event to wait for
		if _, err := os.Stat(events[0]["transcript_path"].(string)); err != nil {
			break
		}
		time.Sleep(time.Millisecond)
	}
}

func TestFeedbackThatBlocksNothingReachesTheModel(t *testing.T) {
	t.Parallel()
	const once = `! grep -q '\"stop_hook_active\":true' || exit 0; `
	for hooks, want := range map[string]string{
		`"Stop": [{"hooks": [{"type": "command", "command": "` + once + `echo '{\"hookSpecificOutput\": {\"additionalContext\": \"Test.\"}}'"}]}]`:  "assistant: Done.\nuser: Test.",
		`"Stop": [{"hooks": [{"type": "command", "asyncRewake": true, "rewakeMessage": "Found:", "command": "` + once + `echo bug >&2; exit 2"}]}]`: "assistant: Done.\nuser: Found:\n\nbug",
		`"PreToolUse": [{"hooks": [{"type": "command", "asyncRewake": true, "command": "printf bug >&2; exit 2"}]}]`:                                "tool: ran {\"command\":\"ls\"}\nuser: bug",
	} {
		w := newWorld(t, mustLoad(t, Host{}, write(t, "hooks.json", "{"+hooks+"}"))...)
		w.rollout("", shell("ls")...)
		holds(t, w.saw(), want)
	}
}

func TestBatchAndCompactionHooks(t *testing.T) {
	t.Parallel()
	in, sent := claudeHooks(t,
		hook{"PostToolBatch", "", `case $IN in *'"rm"'*) echo enough >&2; exit 2;; *) ` + specific(`"additionalContext": "both"`) + `;; esac`},
		hook{"PreCompact", "auto", `! test -e compacted || exit 2`}, hook{"PostCompact", "", `touch compacted`})
	w := newWorld(t, in...)
	w.rollout("", scripted.Step{Calls: append(shell("ls")[0].Calls, shell("id")[0].Calls...)})
	same(t, strings.Count(w.saw(), "user: both"), 1)
	same(t, strings.Count(sent(), `"tool_name":"Bash"`), 2)
	_, tr := w.rollout("", shell("rm")...)
	same(t, tr.Reason, "enough")

	a := w.open("")
	a.header.Set("X-Interpose-Branch", "compaction")
	a.say(user("Summarise."))
	holds(t, sent(), `"compact_summary":"Done."`)
	same(t, a.say(user("Again.")), "ended")
	holds(t, a.seal().Reason, "it blocked a compaction")
}

func TestOnlyAHookThatCouldBlockIsRefused(t *testing.T) {
	t.Parallel()
	for _, handler := range []string{
		`"type": "prompt", "prompt": "ok?"`, `"type": "agent", "prompt": "ok?"`, `"type": "mcp_tool", "server": "s", "tool": "t"`,
		`"type": "command", "command": "x", "shell": "powershell"`,
	} {
		_, _, err := Load(t.Context(), []string{write(t, "hooks.json", `{"Stop": [{"hooks": [{`+handler+`}]}]}`)}, Host{})
		wantError(t, err, "Stop[0].hooks[0]: the ")

		log, host := newLog()
		same(t, len(mustLoad(t, host, write(t, "hooks.json", `{"SessionEnd": [{"hooks": [{`+handler+`}]}], "Interrupt": []}`))), 0)
		holds(t, log.text, "skipping SessionEnd[0].hooks[0]", "skipping the Interrupt hooks", "it guards nothing")
	}
	log, host := newLog()
	in := mustLoad(t, host, write(t, "hooks.json", `{"env": {"WHY": "no"}, "hooks": {"PreToolUse": [{"id": 1, "hooks": [{"type": "command", "command": "echo $WHY >&2; exit 2", "timout": 1}]}]}}`))
	expect(t, refused("no"))(in[0].OnToolCall(t.Context(), shellCall(&interception.Rollout{}, "ls")))
	holds(t, strings.ReplaceAll(log.text, `\"`, "'"), "PreToolUse[0]: the key 'id'", "PreToolUse[0].hooks[0]: the key 'timout'")
}

func TestAgentSamsOtherSpellings(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"onPreToolUse", "preToolUse", "PreToolUse", "pre-tool-use"} {
		in := mustLoad(t, Host{}, "agentsam="+name+` command:! grep -q '"hook":"pre_tool_use"' || echo '{"permissionDecision": "deny"}'`)
		expect(t, refused("Blocked by a hook."))(in[0].OnToolCall(t.Context(), shellCall(&interception.Rollout{}, "ls")))
	}
}
