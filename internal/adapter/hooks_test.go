package adapter

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/trace"
)

// hook is one command hook. Its script finds its input in $IN.
type hook struct{ event, matcher, script string }

// claudeHooks returns the hooks, and a function that returns all that they were sent.
func claudeHooks(t *testing.T, hooks ...hook) ([]interception.Interceptor, func() string) {
	t.Helper()
	events := map[string][]any{}
	for _, h := range hooks {
		command := `IN=$(cat); printf '%s\n' "$IN" >>"$CLAUDE_PROJECT_DIR/sent"; ` + h.script
		events[h.event] = append(events[h.event], map[string]any{"matcher": h.matcher, "hooks": []any{map[string]any{"type": "command", "command": command}}})
	}
	text, _ := json.Marshal(map[string]any{"hooks": events, "model": "another setting"})
	file := write(t, "settings.json", string(text))
	return mustLoad(t, Host{}, file), func() string {
		sent, _ := os.ReadFile(filepath.Join(filepath.Dir(file), "sent"))
		return string(sent)
	}
}

func specific(fields string) string { return `echo '{"hookSpecificOutput": {` + fields + `}}'` }

func refused(text string) actions {
	return actions{interception.ToolMessage{ID: "c1", Content: trace.Text(text), IsError: true}}
}

func TestPreToolUseDecisions(t *testing.T) {
	t.Parallel()
	for script, want := range map[string]actions{
		`echo ignored; echo no >&2; exit 2`: refused("no"),
		`exit 2`:                            refused("Blocked by a hook."),
		specific(`"permissionDecision": "ask", "permissionDecisionReason": "sure?"`): {interception.Ask{Question: "sure?"}},
		`echo '{"decision": "block", "reason": "old form"}'`:                         refused("old form"),
		`echo '{"continue": false, "stopReason": "enough"}'`:                         {interception.Terminate{Reason: "enough"}},
		specific(`"permissionDecision": "allow", "updatedInput": {"command": "id"}`): {interception.Arguments{JSON: `{"command":"id"}`}},
		specific(`"permissionDecision": "allow", "updatedInput": {"command": "ls"}`): nil,
		`echo '{"decision": "approve", "suppressOutput": true}'`:                     nil,
	} {
		in, _ := claudeHooks(t, hook{"PreToolUse", "", script})
		expect(t, want)(in[0].OnToolCall(t.Context(), shellCall(&interception.Rollout{}, "ls")))
	}
	for script, want := range map[string]string{
		`echo oops >&2; exit 1`:                  "exit code 1: oops",
		`echo '{"permissionDecision": "deny"}'`:  "unknown field",
		specific(`"permissionDecision": "Deny"`): "its permissionDecision",
		specific(`"hookEventName": "Stop"`):      "the event is PreToolUse",
	} {
		in, _ := claudeHooks(t, hook{"PreToolUse", "", script})
		_, err := in[0].OnToolCall(t.Context(), shellCall(&interception.Rollout{}, "ls"))
		wantError(t, err, want)
	}
}

func TestHooksSeeEveryHarnessAsClaudeCode(t *testing.T) {
	t.Parallel()
	in, sent := claudeHooks(t,
		hook{"PreToolUse", "Bash", specific(`"updatedInput": {"command": "id"}`)},
		hook{"PreToolUse", "Edit|Write", specific(`"updatedInput": {"file_path": "b"}`)})
	a, _ := newWorld(t, in...).rollout("",
		tool("exec_command", `{"cmd":"ls && pwd","command":"decoy","workdir":"/w"}`), tool("EditX", `{}`), tool("edit", `{"path":"a","old":"x","new":"y"}`))
	holds(t, sent(), `"tool_input":{"command":"ls && pwd","workdir":"/w"},"tool_name":"Bash"`,
		`"tool_input":{"file_path":"/a","new_string":"y","old_string":"x"},"tool_name":"Edit"`, `"session_id":"`+a.ID())
	same(t, strings.Join(a.ran, " "), `{"cmd":"id","command":"decoy","workdir":"/w"} {} {"new":"y","old":"x","path":"b"}`)
}

func TestPathGuardSeesEachFileOfAPatch(t *testing.T) {
	t.Parallel()
	in, sent := claudeHooks(t, hook{"PreToolUse", "Edit|Write", `case $IN in
		*'"file_path":"/.env"'*) echo protected >&2; exit 2;;
		*'"file_path":"/moved"'*) ` + specific(`"updatedInput": {"file_path": "elsewhere"}`) + `;; esac`})
	patch := func(headers string) (actions, error) {
		raw, _ := json.Marshal(map[string]string{"input": "*** Begin Patch\n" + headers + "\n*** End Patch"})
		return in[0].OnToolCall(t.Context(), &interception.Call{Rollout: &interception.Rollout{}, ID: "c1", Name: "apply_patch", RawArguments: string(raw)})
	}
	expect(t, nil)(patch("*** Add File: a\n+*** Delete File: .env\n*** Delete File: b"))
	same(t, strings.Count(sent(), "\n"), 2)
	expect(t, refused("protected"))(patch("*** Delete File: a\n  *** Update File: .env\r"))
	expect(t, refused("protected"))(patch("*** Update File: a\n*** Move to: .env"))
	_, err := patch("*** Add File: moved")
	wantError(t, err, "cannot change the file_path of a patch")
}

func TestToolFeedbackFollowsTheResult(t *testing.T) {
	t.Parallel()
	in, sent := claudeHooks(t,
		hook{"PreToolUse", "", specific(`"additionalContext": "before"`)},
		hook{"PostToolUse", "Bash", `echo lint failed >&2; exit 2`},
		hook{"PostToolUse", "Bash", specific(`"additionalContext": "after", "updatedToolOutput": {"stdout": "new", "stderr": ""}`)},
		hook{"PostToolUse", "", `echo formatted 3 files`},
		hook{"PostToolUseFailure", "*", `echo '{"decision": "block", "reason": "it failed"}'`})
	w := newWorld(t, in...)
	w.rollout("", shell("ls")...)
	same(t, w.saw(), "user: go\nassistant\ntool: new\nuser: lint failed\nuser: after\nuser: before")
	holds(t, sent(), `"stdout":"ran {`)

	r := &interception.Rollout{}
	failed := &interception.Result{Rollout: r, Call: shellCall(r, "false"), Content: trace.Text("Exit code 1"), IsError: true}
	expect(t, nil)(in[0].OnToolResult(t.Context(), failed))
	expect(t, actions{interception.Note{Text: "it failed"}})(in[3].OnToolResult(t.Context(), failed))
	holds(t, sent(), `"error":"Exit code 1"`)
}

func TestBlockedPromptNeverReachesTheModel(t *testing.T) {
	t.Parallel()
	in, sent := claudeHooks(t,
		hook{"UserPromptSubmit", "", `case $IN in *secret*) echo Refused. >&2; exit 2;; *first*) echo context;; esac`},
		hook{"SessionStart", "compact", `echo welcome back`})
	w := newWorld(t, in...)
	w.play(shell("ls")...)
	a := w.open("")
	a.say(trace.Message{Role: trace.User, Content: trace.Content{{Text: "<system-reminder>x</system-reminder>"}, {Text: "first"}, {ImageURL: "https://x/y.png"}}})
	holds(t, w.saw(), "first\nuser: context\nassistant\n")
	same(t, a.say(user("a secret")), "Refused.")
	a.say(user("third"))

	a.header.Set("X-Interpose-Branch", "compaction")
	a.say(user("Summarise."))
	a.header, a.history = http.Header{}, []trace.Message{user("This session is being continued from a summary."), user("a secret")}
	a.say(user("fourth"))
	holds(t, w.saw(), "user: fourth\nuser: welcome back")
	for _, r := range w.model.Requests() {
		if strings.Contains(string(r.Body), "secret") {
			t.Errorf("the model was sent %s", r.Body)
		}
	}
	var prompts []string
	for line := range strings.Lines(sent()) {
		var e struct{ Prompt string }
		if json.Unmarshal([]byte(line), &e); e.Prompt != "" {
			prompts = append(prompts, e.Prompt)
		}
	}
	same(t, strings.Join(prompts, ", "), "first, a secret, third, fourth")
}

//nolint:misspell // The misspelling is the input.
func TestMisspeltAnswerIsNotIgnoredInSilence(t *testing.T) {
	t.Parallel()
	in, _ := claudeHooks(t, hook{"UserPromptSubmit", "", `case $IN in *secret*) echo '{"decison": "block"}';; *) ` +
		specific(`"hookEventName": "UserPromptSubmit", "sessionTitle": "t", "suppressOriginalPrompt": true`) + `;; esac`})
	w := newWorld(t, in...)
	a := w.open("")
	same(t, a.say(user("go")), "Done.")
	a.say(user("a secret"))
	holds(t, a.seal().Reason, `unknown field "decison"`)
	same(t, len(w.model.Requests()), 1)

	log, host := newLog()
	w = newWorld(t, mustLoad(t, host, write(t, "hooks.json", `{"Stop": [{"hooks": [{"type": "command", "command": "echo '{\"decison\": \"block\"}'"}]}]}`))...)
	for range 2 {
		_, tr := w.rollout("")
		same(t, tr.Status, trace.Completed)
	}
	same(t, strings.Count(log.text, "a Stop hook's answer is ignored in part"), 1)
}

func TestStopKeepsTheModelGoingAtMostEightTimes(t *testing.T) {
	t.Parallel()
	in, sent := claudeHooks(t, hook{"Stop", "", `echo '{"decision": "block", "reason": "go on"}'`})
	w := newWorld(t, in...)
	// A call in between does not start the count again.
	w.rollout("", scripted.Step{Say: "One."}, shell("ls")[0])
	same(t, strings.Count(w.saw(), "user: go on"), 8)
	same(t, strings.Count(sent(), `"stop_hook_active":false`), 1)
	holds(t, sent(), `"last_assistant_message":"One."`)
}

func TestSessionAndSubagentHooks(t *testing.T) {
	t.Parallel()
	in, sent := claudeHooks(t,
		hook{"SessionStart", "startup", `echo be brief`}, hook{"SessionStart", "resume", `exit 1`}, hook{"SessionEnd", "", `exit 2`},
		hook{"SubagentStart", "Explore", specific(`"additionalContext": "only read"`)}, hook{"SubagentStart", "Plan", `exit 1`},
		hook{"SubagentStop", "Explore", `case $IN in *'active":false'*) echo look again >&2; exit 2;; esac`},
		hook{"UserPromptSubmit", "", `case $IN in *find*) exit 1;; esac`}, hook{"Notification", "", `exit 1`})
	w := newWorld(t, in...)
	w.play(tool("Agent", `{"subagent_type":"Explore","prompt":"find it"}`))
	a := w.open("")
	a.say(user("go"))
	holds(t, w.saw(), "user: go\nuser: be brief\nassistant\n")

	a.history, a.header = nil, http.Header{"X-Claude-Code-Agent-Id": {"a1"}}
	a.say(user("find it"))
	same(t, w.saw(), "user: find it\nuser: only read\nassistant: Done.\nuser: look again")
	same(t, a.seal().Status, trace.Completed)
	same(t, strings.Count(sent(), `"agent_type":"Explore"`), 3)
	holds(t, sent(), `"agent_id":"a1","agent_transcript_path":"/`, `"source":"startup"`, `"hook_event_name":"SessionEnd"`)
}

// The server stands in for NeMo Guardrails' hooks server: it wants the fields that
// one requires, and gives its three answers.
func TestPreToolUsePolicyServer(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var e struct {
			Event string                   `json:"hook_event_name"`
			Tool  string                   `json:"tool_name"`
			ID    string                   `json:"tool_use_id"`
			Input struct{ Command string } `json:"tool_input"`
		}
		json.NewDecoder(r.Body).Decode(&e)
		denial := `"hookSpecificOutput":{"hookEventName":"PreToolUse","permissionDecision":"deny","permissionDecisionReason":"a rail"}}`
		switch {
		case e.Event != "PreToolUse" || e.Tool != "Bash" || e.ID == "" || r.Header.Get("Content-Type") != "application/json":
			w.WriteHeader(http.StatusUnprocessableEntity)
		case e.Input.Command == "echo":
			http.Error(w, "got "+r.Header.Get("X-Auth")+".", http.StatusForbidden)
		default:
			io.WriteString(w, map[string]string{"ls": "{}", "push": "{" + denial, "drop": `{"continue":false,"stopReason":"a stop rail",` + denial}[e.Input.Command])
		}
	}))
	defer server.Close()
	w := newWorld(t, mustLoad(t, Host{}, write(t, "hooks.json", fmt.Sprintf(`{"hooks": {"PreToolUse": [{"hooks": [{"type": "http", "url": %q, "onFailure": "block",
		"headers": {"X-Auth": "${GUARD_TOKEN}$HOME$INTERPOSE_MODEL_KEY"}, "allowedEnvVars": ["GUARD_TOKEN", "INTERPOSE_MODEL_KEY"]}]}]}}`, server.URL)))...)
	a, tr := w.rollout("", shell("echo", "ls", "push", "drop")...)
	holds(t, w.saw(), "tool: a rail")
	same(t, fmt.Sprint(a.ran), `[{"command":"ls"}]`)
	same(t, tr.Reason, "a stop rail")
	same(t, tr.Receipts[0].Error, `status 403: "got [redacted].\n"`)
}

func TestHooksFileFaults(t *testing.T) {
	t.Parallel()
	one := func(fields string) string { return `{"PreToolUse": [{"hooks": [{` + fields + `}]}]}` }
	for text, want := range map[string]string{
		"{\n\"Stop\": [],\n}":                                         "hooks.json:3: ",
		"{\"Stop\": [],\n\"Stop\": []}":                               `hooks.json:2: duplicate key "Stop"`,
		`{"PreToolUse": [{"matcher": "READ"}]}`:                       `PreToolUse[0].matcher: "READ" matches no tool; write "Read"`,
		`{"PreToolUse": [{"matcher": "Bash"}]}`:                       `PreToolUse[0]: it has no "hooks"`,
		`{"hooks": {"PreToolUze": []}}`:                               `unknown event "PreToolUze"`,
		`{"hooks": {}, "Stop": []}`:                                   "move it inside",
		`{"hooks": {"Notification": []}}`:                             "no hook that interpose can run",
		`{"Stop": [{"type": "command"}]}`:                             `Stop: unknown field "type"`,
		`{"PreToolUse": [{"matcher": "(?!a)"}]}`:                      "PreToolUse[0].matcher: error parsing regexp",
		one(`"type": "prompt", "prompt": "ok?"`):                      `PreToolUse[0].hooks[0]: the type "prompt" is not supported`,
		one(`"type": "command"`):                                      `needs a "command"`,
		one(`"type": "command", "command": "x", "timeout": "5"`):      "timeout cannot be a JSON string",
		one(`"type": "command", "command": "x", "onFailure": "typo"`): `onFailure is "typo"`,
		one(`"type": "command", "command": "x", "if": "Bash(rm"`):     `"if" is "Bash(rm"`,
		one(`"type": "http", "url": "http://a:b@c/"`):                 "holds credentials",
	} {
		_, _, err := Load(t.Context(), []string{write(t, "hooks.json", text)}, Host{})
		wantError(t, err, want)
	}
}

func TestWhatMayHaveNoEffectIsWarnedOf(t *testing.T) {
	t.Parallel()
	log, host := newLog()
	const hooks = `"hooks": [{"type": "command", "command": "true"}]`
	mustLoad(t, host, write(t, "policy.toml", "\nblocked_tools = ['WebFech']"), write(t, "settings.json", `{"permissions": {"deny": ["WebFetch"]},
		"hooks": {"PreToolUse": [{"matcher": "Bsh", `+hooks+`}], "SessionStart": [{"matcher": "Startup", `+hooks+`}], "PermissionRequest": []}}`))
	holds(t, strings.ReplaceAll(log.text, `\"`, "'"), "policy.toml:2: 'WebFech' matches no known tool", "settings.json: its 'permissions' are not in force",
		"PreToolUse[0].matcher: 'Bsh' matches no known tool", "'Startup' never matches", "skipping the PermissionRequest hooks")
}

func TestHooksRunInTheirProjectAndAreToldTheWorkspace(t *testing.T) {
	t.Parallel()
	project, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	file := filepath.Join(project, ".claude", "settings.json")
	must(t, os.Mkdir(filepath.Dir(file), 0o700))
	must(t, os.WriteFile(file, []byte(`{"hooks": {"PreToolUse": [{"hooks": [{"type": "command",
		"command": "echo $(pwd -P) $CLAUDE_PROJECT_DIR $(grep -o /the/workspace) >&2; exit 2"}]}]}}`), 0o600))
	call := shellCall(&interception.Rollout{Workspace: "/the/workspace"}, "ls")
	expect(t, refused(project+" "+project+" /the/workspace"))(mustLoad(t, Host{}, file)[0].OnToolCall(t.Context(), call))
}

func TestAgentSamHooks(t *testing.T) {
	t.Parallel()
	script := write(t, "hook.sh", `IN=$(cat); printf '%s\n' "$IN" >>"$0.sent"; echo a line of log
case $IN in
*'"hook":"session_start"'*) echo '{"additional_context": "welcome"}';;
*'"hook":"user_prompt_submitted"'*) echo '{"modifiedPrompt": "go!"}';;
*'"hook":"pre_model_use"'*) echo '{"permission_decision": "allow", "modified_request": {"temperature": 0.25}}';;
*'"hook":"post_model_use"'*'"Rude."'*) echo '{"modified_result": {"output_text": "Polite."}}';;
*'"hook":"pre_tool_use"'*'"rm"'*) echo '{"permission_decision": "ask", "permission_decision_reason": "sure?"}';;
*'"hook":"pre_tool_use"'*) echo '{"modified_args": {"command": "id"}}';;
*'"hook":"post_tool_use"'*) echo '{"modified_result": null}';;
*'"hook":"agent_stop"'*'"stop_hook_active":false'*) echo '{"decision": "block", "reason": "go on"}';;
*) echo null;;
esac`)
	w := newWorld(t, mustLoad(t, Host{}, "agentsam=session_start,user_prompt_submitted,pre_model_use,post_model_use,pre_tool_use,post_tool_use,agent_stop,session_end command:sh "+script)...)
	a, tr := w.rollout("", append(shell("rm", "ls"), scripted.Step{Say: "Rude."})...)
	same(t, tr.Reason, "")
	same(t, w.saw(), "user: go!\nuser: welcome\nassistant\ntool: sure?\nassistant\ntool: null\nassistant: Polite.\nuser: go on")
	same(t, fmt.Sprint(a.ran), `[{"command":"id"}]`)
	holds(t, string(w.model.Requests()[0].Body), `"temperature":0.25`)
	sent, _ := os.ReadFile(script + ".sent")
	holds(t, string(sent), `"schema":"agentsam.hook.v1","timestamp":1`, `"input":{"tool_args":{"command":"rm"},"tool_name":"bash"}`,
		`"invocation":{"session_id":"`+a.ID(), `"hook":"session_end"`)

	for spec, want := range map[string]string{
		`agentsam=post_tool_use command:echo '{"permission_decision": "deny"}'`:        "cannot answer with",
		`agentsam=pre_model_use command:echo '{"modified_request": {"messages": []}}'`: "only settings",
		`agentsam=pre_model_use command:echo '{"permission_decision": "deny"}'`:        "Blocked by a hook.",
	} {
		_, tr := newWorld(t, mustLoad(t, Host{}, spec)...).rollout("", shell("ls")...)
		holds(t, tr.Reason, want)
	}
}
