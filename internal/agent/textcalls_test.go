package agent

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
)

func reader(t testing.TB, calls TextCalls) *TextCalls {
	if err := calls.compile(); err != nil {
		t.Fatal(err)
	}
	return &calls
}

func commandsIn(calls *TextCalls, text string) (commands []string) {
	for _, call := range calls.Read(text) {
		commands = append(commands, call.Name+": "+Command(call.Name, call.Arguments))
	}
	return commands
}

func TestCallsAreReadOutOfText(t *testing.T) {
	keys := TextCalls{JSON: "commands[].keystrokes"}
	for _, c := range []struct {
		calls      TextCalls
		text, want string
	}{
		{keys, `{"plan": "ls", "commands": []}`, ""},
		{keys, `Here: {"commands": [{"keystrokes": "a\n"}, {"keystrokes":"b"}]} Bye.`, "bash: a\n|bash: b"},
		{keys, `{"commands": [{"key\u0073trokes" : "c\u0075rl \ud83d\ude00"}`, "bash: curl 😀"},
		{keys, "{\"commands\": [{\"keystrokes\": \"a\nb \\q", "bash: a\nb \\q"},
		{keys, `{"keystrokes": "a", "keystrokes": "b"}`, "bash: a|bash: b"},
		{keys, `{"plan": "say \"keystrokes\": \"a\""}`, ""},
		{TextCalls{JSON: "run[]", Tool: "sh"}, `{"run": ["a", "b"], "other": "c"}`, "sh: a|sh: b"},
		{TextCalls{Pattern: `(?s)<run>(.*?)</run>`}, "<run>a\nb</run> and <run>c</run>", "bash: a\nb|bash: c"},
		{TextCalls{Pattern: `<a>(.*?)</a>|<b>(.*?)</b>`}, "<b>x</b>", "bash: x"},
		{TextCalls{Pattern: `(?P<tool>\w+)\((?P<arguments>\{.*\})\)`}, `terminal({"command": "ls"})`, "terminal: ls"},
	} {
		if got := strings.Join(commandsIn(reader(t, c.calls), c.text), "|"); got != c.want {
			t.Errorf("%q: got %q, want %q", c.text, got, c.want)
		}
	}
}

func TestAChangeThatWouldReadOtherwiseIsRefused(t *testing.T) {
	calls := reader(t, TextCalls{Pattern: `<run>(.*?)</run>`})
	got, err := calls.Change("<run>a</run> <run>b</run>", []string{"", `{"command":"c"}`})
	if got != "<run>a</run> <run>c</run>" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	for _, changed := range []string{`{"command":"a</run><run>b"}`, `{"command":"a","timeout":1}`} {
		if got, err := calls.Change("<run>a</run>", []string{changed}); err == nil {
			t.Errorf("%s gives %q", changed, got)
		}
	}
}

// Whatever stands around a valid reply, its command is among those that are read.
func FuzzCallsInText(f *testing.F) {
	f.Add(`"keystrokes": "`, "curl \"x\"\n", `"}`)
	f.Add(`{"keystrokes": [`, `\`, "")
	calls := reader(f, TextCalls{JSON: "commands[].keystrokes"})
	f.Fuzz(func(t *testing.T, before, command, after string) {
		command = string([]rune(command))
		quoted, _ := json.Marshal(command)
		text := before + `{"commands": [{"keystrokes": ` + string(quoted) + `}]}` + after
		if got := commandsIn(calls, text); !slices.Contains(got, "bash: "+command) {
			t.Errorf("%q gives %q", text, got)
		}
	})
}
