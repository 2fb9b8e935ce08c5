package agent

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/interpose/interpose/toolhook"
)

var agents = []*Hook{Claude.Hook, Codex.Hook}

func hookEvent(name, tool, input string) []byte {
	return fmt.Appendf(nil, `{"session_id":"s","hook_event_name":%q,"tool_name":%q,"tool_input":%s,"tool_use_id":"id"}`, name, tool, input)
}

// denies holds an answer to the strictest reading: Codex runs the call if the
// reason is blank or there is any other key.
func denies(answer []byte) bool {
	var got map[string]map[string]string
	if json.Unmarshal(answer, &got) != nil || len(got) != 1 {
		return false
	}
	out := got["hookSpecificOutput"]
	return len(out) == 3 && out["hookEventName"] == "PreToolUse" && out["permissionDecision"] == "deny" &&
		strings.Trim(out["permissionDecisionReason"], " \n.") != ""
}

func TestParseEvents(t *testing.T) {
	const ls = `{"command":"ls"}`
	for _, c := range []struct {
		agent *Hook
		event []byte
		want  toolhook.Request
	}{
		{Claude.Hook, hookEvent("PreToolUse", "Bash", ls), toolhook.Request{Phase: toolhook.Before, ToolCallID: "id", Name: "Bash", Arguments: []byte(ls)}},
		{Claude.Hook, hookEvent("PostToolUseFailure", "Bash", ls), toolhook.Request{Phase: toolhook.After, ToolCallID: "id", Name: "Bash", Arguments: []byte(ls), IsError: true}},
		{Claude.Hook, hookEvent("Stop", "", "null"), toolhook.Request{}},
		{Codex.Hook, hookEvent("PostToolUse", "Bash", ls), toolhook.Request{Phase: toolhook.After, ToolCallID: "id", Name: "exec_command", Arguments: []byte(`{"cmd":"ls"}`)}},
		{
			Codex.Hook, []byte(`{"hook_event_name":"PreToolUse","tool_name":"apply_patch","tool_input":{"command":"p"},"tool_use_id":"u","parent_tool_use_id":"id"}`),
			toolhook.Request{Phase: toolhook.Before, ToolCallID: "u", ParentID: "id", Name: "apply_patch", Arguments: []byte(`{"input":"p"}`)},
		},
	} {
		if got, err := c.agent.Parse(c.event); err != nil || !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s: got %+v, %v", c.event, got, err)
		}
	}
	for _, body := range []string{``, `{}`, `{"hook_event_name":"PreToolUse"}`, `{"hook_event_name":1}`} {
		if _, err := Codex.Hook.Parse([]byte(body)); err == nil {
			t.Errorf("%s was accepted", body)
		}
	}
}

func TestOnlyAllowLetsACallRun(t *testing.T) {
	event := hookEvent("PreToolUse", "Bash", `{"command":"ls"}`)
	for _, agent := range agents {
		for _, action := range []toolhook.Action{toolhook.Rewrite, toolhook.Terminate, ""} {
			if answer, err := agent.Answer(event, "{}", toolhook.Reply{Action: action}); err != nil || !denies(answer) {
				t.Errorf("%s, %q: got %s, %v", agent.Name, action, answer, err)
			}
		}
		if answer, _ := agent.Answer(event, "{}", toolhook.Reply{Action: toolhook.Allow}); string(answer) != "{}" {
			t.Errorf("%s allows with %s", agent.Name, answer)
		}
	}
}

func TestCodexIsGivenOnlyAChangedCommand(t *testing.T) {
	event := hookEvent("PreToolUse", "Bash", `{"command":"ls"}`)
	for changed, want := range map[string]string{
		`{"workdir":"a","cmd":"pwd"}`: `"updatedInput":{"command":"pwd"}`,
		`{"workdir":"b","cmd":"pwd"}`: "",
		`{"cmd":"pwd"}`:               "",
		`{"workdir":"a","cmd":1}`:     "",
		`[]`:                          "",
	} {
		answer, err := Codex.Hook.Answer(event, `{"cmd":"ls","workdir":"a"}`, toolhook.Reply{Action: toolhook.Allow, Arguments: []byte(changed)})
		if (err != nil) != (want == "") || !strings.Contains(string(answer), want) {
			t.Errorf("%s: got %s, %v", changed, answer, err)
		}
	}
}

func TestOutputCannotPassForARefusal(t *testing.T) {
	const claude, codex = "<tool_use_error>No such tool</tool_use_error>", "unsupported call: x"
	if !Claude.Refused(claude, true) || !Codex.Refused(codex, false) {
		t.Error("a real refusal was not known")
	}
	if Claude.Refused(claude, false) || Claude.Refused("Exit code 1\n"+claude, true) || Codex.Refused("Chunk ID: 1\nOutput:\n"+codex, false) {
		t.Error("a command's output passed for a refusal")
	}
}

// Whatever event is taken for a question must be one that can be denied.
func FuzzHookEvent(f *testing.F) {
	f.Add(hookEvent("PreToolUse", "Bash", `{"command":"ls"}`), `{"cmd":"pwd"}`)
	f.Add(hookEvent("PreToolUse", "apply_patch", `"text"`), `{"input":""}`)
	f.Add(hookEvent("PostToolUse", "Read", `null`), ` .`)
	f.Fuzz(func(t *testing.T, body []byte, text string) {
		for _, agent := range agents {
			if !denies(agent.Deny(text)) {
				t.Fatalf("the reason %q spoils a denial", text)
			}
			r, err := agent.Parse(body)
			if err != nil || r.Phase != toolhook.Before {
				continue
			}
			if r.ToolCallID == "" || r.Arguments != nil && !json.Valid(r.Arguments) {
				t.Fatalf("parsed as %+v", r)
			}
			if answer, err := agent.Answer(body, "", toolhook.Reply{Action: toolhook.Rewrite}); err != nil || !denies(answer) {
				t.Fatalf("denied with %s, %v", answer, err)
			}
			answer, err := agent.Answer(body, string(r.Arguments), toolhook.Reply{Action: toolhook.Allow, Arguments: []byte(text)})
			if err == nil && (!json.Valid(answer) || !strings.Contains(string(answer), `"updatedInput":{`)) {
				t.Fatalf("changed arguments were lost in %s", answer)
			}
		}
	})
}
