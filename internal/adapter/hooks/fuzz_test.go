package hooks

import (
	"bytes"
	"encoding/json"
	"io"
	"strings"
	"testing"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

// momentOf returns a moment that has all that any hook could need.
func momentOf(tool, arguments string) moment {
	r := &interception.Rollout{}
	call := &interception.Call{Rollout: r, ID: "c", Name: tool, RawArguments: arguments}
	return moment{
		rollout: r, call: call, result: &interception.Result{Call: call, Content: trace.Text("out")}, prompt: new("p"),
		request: &interception.Request{}, response: &interception.Response{}, failure: &interception.Failure{}, end: &interception.End{},
	}
}

// Before a tool, nothing but JSON or silence may pass, and a denial is never lost.
func FuzzAnswers(f *testing.F) {
	for _, seed := range []string{
		``, `null`, `text`, `{"continue":false}`, `{"decision":"block","reason":"r"}`,
		`{"hookSpecificOutput":{"permissionDecision":"deny","additionalContext":"c"}}`,
		`{"hookSpecificOutput":{"updatedInput":{"command":["a"],"file_path":1},"updatedToolOutput":{"stdout":"o","stderr":"e"}}}`,
		`{"permission_decision":"deny"}`, `{"modifiedArgs":{"a":1}}`, `{"modified_request":{"seed":1}}`,
		`{"modified_result":{"output_text":"t","tool_calls":[]}}`, `{"modified_prompt":"q"}`,
	} {
		f.Add([]byte(seed), "exec_command", `{"cmd":"ls"}`)
	}
	f.Fuzz(func(t *testing.T, out []byte, tool, arguments string) {
		m := momentOf(tool, arguments)
		out = bytes.TrimSpace(bytes.TrimPrefix(bytes.TrimSpace(out), []byte("\uFEFF")))
		var plain map[string]any
		_ = json.Unmarshal(out, &plain)
		garbled := len(out) > 0 && !json.Valid(out) && !bytes.HasPrefix(out, []byte("\uFEFF"))
		for event := range claudePoints {
			v, err := claudeHook{event: event, plainText: true, log: io.Discard, warn: func(error) {}}.verdict(m, out)
			if event == "PreToolUse" && err == nil && garbled {
				t.Errorf("%q gave %+v", out, v)
			}
		}
		for name := range samPoints {
			v, err := samVerdict(name, m, samInput(name, m), out)
			if err == nil && (garbled || plain["permission_decision"] == "deny" && !v.block) {
				t.Errorf("%s: %q gave %+v", name, out, v)
			}
		}
	})
}

// A rule that loads can be put to any call, and one without wildcards holds for the very command that it names.
func FuzzCondition(f *testing.F) {
	for _, seed := range []string{"git push:*", "rm *", "a && $(b)", "//etc/[a", "domain:*"} {
		f.Add(seed, "timeout 1 "+seed)
	}
	f.Fuzz(func(t *testing.T, inside, text string) {
		s := shaper{call: momentOf("Bash", "{}").call}
		for _, tool := range []string{"Bash", "Edit", "WebFetch", "Agent"} {
			holds, err := readCondition(tool + "(" + inside + ")")
			if err != nil {
				continue
			}
			holds(s, shape{name: tool, file: text, input: object{"command": text, "url": text}})
			if tool == "Bash" && !strings.Contains(inside, "*") && !holds(s, shape{name: tool, input: object{"command": inside}}) {
				t.Errorf("%q does not match itself", inside)
			}
		}
	})
}
