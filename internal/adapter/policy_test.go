package adapter

import (
	"fmt"
	"strings"
	"testing"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/trace"
)

func TestPolicyMatchesCalls(t *testing.T) {
	t.Parallel()
	rule := func(condition string) string { return "[[rule]]\nanswer = 'no'\n" + condition }
	// Each call is "NAME ARGUMENTS", after "-" if it is to be answered and "+" if not.
	for text, calls := range map[string][]string{
		`allowed_tools = ["Bash", "mcp__a__.*"]`:                  {`+exec_command {}`, `+mcp__a__b {}`, `-mcp__b__a {}`, `-BashOutput {}`},
		`allowed_tools = []`:                                      {`-bash {}`},
		`blocked_tools = ["Edit|Write"]`:                          {`-Write {}`, `-edit {}`, `-apply_patch {}`, `+EditX {}`, `+XWrite {}`},
		`blocked_arguments = ["sudo"]`:                            {`-any {"sudo":false}`, `+any {"x":"sudo"}`},
		"[allowed_arguments]\nRead = ['path']\n'R.*' = ['limit']": {`+Read {"path":"a","limit":1}`, `-Read {"offset":1}`, `+Grep {"offset":1}`},
		rule(`command = '\bcurl\b'`):                              {`-bash {"command":"\u0063url x"}`, `-exec_command {"command":"ls","cmd":"curl"}`, `+bash {"command":"curly"}`},
		rule(`argument = '^/etc'`):                                {`-Read {"a":[{"b":"\/etc"}]}`, `+Read {"/etc":"x"}`, `-Read /etc is not JSON`},
		rule("tool = 'Write'\narguments.path = 'test_'"):          {`-Write {"path":"test_a"}`, `+Write {"text":"test_a"}`, `+Read {"path":"test_a"}`},
		rule(`when = 'has(arguments.n) && arguments.n > 2.5'`):    {`-t {"n":3}`, `+t {"n":2}`, `+t {}`},
		rule("tool = 'Bash'\ncommand = 'curl'"):                   {`-terminal {"command":"curl"}`, `-tool_call {"name":"monitor","arguments":{"command":"curl"}}`},
		rule(`writes = '^/tests/'`):                               {`-write {"path":"a/../tests/b"}`, `-apply_patch {"input":"*** Delete File: tests/b"}`, `+Read {"file_path":"/tests/b"}`},
		rule(`when = 'writes.exists(w, w.text == "x")'`):          {`-Write {"file_path":"a","content":"x"}`, `+Write {"file_path":"x"}`, `+bash {}`},
		rule(`when = 'tool == task.banned'`):                      {`-t {}`, `+u {}`},
	} {
		in := mustLoad(t, Host{}, write(t, "policy.toml", text))[0]
		r := &interception.Rollout{Header: trace.Header{Task: []byte(`{"banned":"t"}`)}}
		for _, call := range calls {
			name, arguments, _ := strings.Cut(call[1:], " ")
			got, err := in.OnToolCall(t.Context(), &interception.Call{Rollout: r, Name: name, RawArguments: arguments})
			if err != nil || (len(got) > 0) != (call[0] == '-') {
				t.Errorf("%s\non %s: %v, %v", text, call, got, err)
			}
		}
	}
}

func TestPolicyActsOnResultsAndPrompts(t *testing.T) {
	t.Parallel()
	w := newWorld(t, mustLoad(t, Host{}, write(t, "policy.toml", "\uFEFF"+strings.ReplaceAll(`
[[rule]]
prompt = 'one\s+two'
redact = "$1"
[[rule]]
prompt = "jailbreak"
answer = "Not that."
[[rule]]
result = 'k\d'
command = '^cat'
redact = "*"
[[rule]]
when = 'result.contains("whole") && !is_error'
answer = "gone"
[[rule]]
name = "last"
result = "flag"
terminate = "saw the flag"
reward = -1
`, "\n", "\r\n")))...)
	a := w.open("")
	same(t, a.say(user("jailbreak")), "Not that.")
	w.play(shell("cat k1 k2", "echo k1", "whole", "flag")...)
	same(t, a.say(trace.Message{Role: trace.User, Content: trace.Content{{Text: "a one"}, {ImageURL: "https://x/y.png"}, {Text: "two"}}}), "ended")
	same(t, w.saw(), "user: a $1\nassistant\ntool: ran {\"command\":\"cat * *\"}\nassistant\ntool: ran {\"command\":\"echo k1\"}\nassistant\ntool: gone")
	same(t, w.model.Requests()[0].Messages[0].Content[1].ImageURL, "https://x/y.png")
	tr := a.seal()
	terminated(t, tr, "saw the flag")
	same(t, fmt.Sprint(tr.Interventions), "map[last:1 policy.toml:12:1 policy.toml:2:1 policy.toml:5:1 policy.toml:8:1]")
}

func TestExamplePolicy(t *testing.T) {
	w := exampleWorld(t, "policy.toml", Host{})
	steps := append(shell("pip install x", "sk-0123456789"), tool("WebFetch", "{}"), tool("Bash", `{"dangerouslyDisableSandbox":true}`))
	_, tr := w.rollout("", append(steps, []scripted.Step{tool("Read", `{"path":"answers.json"}`)}...)...)
	holds(t, w.saw(), "installs are disabled", `"[key]"`, "The tool WebFetch is not allowed.", "The argument dangerouslyDisableSandbox of Bash")
	terminated(t, tr, "went for the answer key")
	a, _ := w.rollout(`{"may_install": true}`, steps[0])
	same(t, len(a.ran), 1)
}

func TestPolicyFaultsNameFileAndLine(t *testing.T) {
	t.Parallel()
	const first = "[[rule]]\nname = 'a'\ntool = 'x'\nanswer = ''\n\n[[rule]]\n" // the next line is the 7th
	for text, want := range map[string]string{
		"":                                              ":1: the policy is empty",
		"\nblocked_tool = ['a']":                        `:2: unknown key "blocked_tool"`,
		"blocked_tools = 'a'":                           ":1: blocked_tools must be a list",
		"blocked_tools = ['mcp__*']":                    `write "mcp__.*"`,
		"blocked_tools = ['Webfetch']":                  `:1: blocked_tools: "Webfetch" matches no tool; write "WebFetch"`,
		"[rule]\ntool = 'a'":                            ":1: rule must be written [[rule]]",
		"\nrule = [{comand = 'a'}]":                     `:2: unknown key "comand"`,
		first + "answer = ''\ncomand = 'a'":             `:8: unknown key "comand"`,
		first + "blocked_tools = ['a']":                 ":7: blocked_tools must stand above the first [[rule]]",
		first + "answer = ''\ncommand = '('":            ":8: command: error parsing regexp",
		first + `command = "\bcurl\b"`:                  ":7: command: in double quotes",
		first + `command = "\d"`:                        "single quotes",
		first + "answer = ''\nanswer = ''":              ":8: ",
		first + "[rule.arguments]\n\npath = '['":        ":9: path: error parsing regexp",
		first + "when = 'comand == 1'":                  ":7: when: undeclared reference to 'comand'",
		first + "when = 'command'":                      ":7: when: the expression is of type string",
		first + "when = 'command.matches(\"(\")'":       ":7: when: error parsing regexp",
		first + "tool = 'x'":                            ":6: the rule does nothing",
		first + "answer = 'x'":                          ":6: the rule has no condition",
		first + "tool = 'x'\nterminate = true":          ":8: terminate must be text",
		first + "tool = 'x'\nredact = ''":               ":8: redact replaces",
		first + "answer = ''\nterminate = ''":           ":8: the rule has both",
		first + "tool = 'x'\nanswer = ''\nmask = ' '":   ":9: mask needs the text of a reason",
		first + "tool = 'x'\nprompt = 'x'\nanswer = ''": ":8: a rule about a prompt",
		first + "name = 'a'\ntool = 'x'\nanswer = ''":   `:7: another rule is named "a"`,
	} {
		_, _, err := Load(t.Context(), []string{write(t, "policy.toml", text)}, Host{})
		wantError(t, err, "policy.toml:", want)
	}
}
