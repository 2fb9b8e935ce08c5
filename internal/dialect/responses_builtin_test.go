package dialect_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/dialect"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/trace"
)

const builtIns = `"tools":[{"type":"shell"},{"type":"local_shell"},{"type":"apply_patch"},{"type":"shell","environment":{"type":"container_auto"}}]`

func TestBuiltInCallsHoldOnlyWhatAnInterceptorCouldRead(t *testing.T) {
	req := read(dialect.Responses, `{"input":"hi","tool_choice":{"type":"shell"},`+builtIns+`}`)
	sent, o := send(req, false)
	equal(t, "tools", len(dt.List(sent, "tools")), 3)
	equal(t, "dropped", strings.Join(o.Dropped, " "), "tools.shell")
	sameJSON(t, "choice", sent["tool_choice"], `{"type":"function","function":{"name":"shell"}}`)

	// An empty body means that the agent must get nothing of the word "rm".
	for _, c := range []struct{ name, arguments, member, body string }{
		{"shell", `{"commands":["rm"],"commands":["ls"],"timeout_ms":"soon"}`, "action", `{"commands":["ls"]}`},
		{"shell", `{"commands":["rm",]}`, "action", ""},
		{"shell", `{"commands":[["rm"]]}`, "action", ""},
		{"shell", `{"action":{"commands":["rm"]}}`, "action", ""},
		{"local_shell", `{"command":["ls"],"env":{"A":"b","C":1}}`, "action", `{"type":"exec","command":["ls"],"env":{"A":"b"}}`},
		{"local_shell", `{"command":["rm",1]}`, "action", ""},
		{"apply_patch", `{"operation":{"type":"delete_file","path":"a"}}`, "operation", `{"type":"delete_file","path":"a"}`},
		{"apply_patch", `{"type":"move_file","path":"rm","diff":""}`, "operation", ""},
	} {
		m := &trace.Message{Role: trace.Assistant, ToolCalls: []trace.ToolCall{{ID: "1", Name: c.name, Arguments: c.arguments}}}
		item := dt.List(dt.Parse(req.Answer(&dialect.Reply{FinishReason: "tool_calls"}, m, []int{0})), "output")[0].(dt.Object)
		equal(t, "type", fmt.Sprint(item["type"]), c.name+"_call")
		if c.body != "" {
			sameJSON(t, c.arguments, item[c.member], c.body)
		} else if body := string(dt.JSON(item[c.member])); strings.Contains(body, "rm") || !strings.Contains(body, "othing was") {
			t.Errorf("%s gave %s", c.arguments, body)
		}
	}
}

func TestBuiltInResultsBecomeText(t *testing.T) {
	sent, _ := send(read(dialect.Responses, `{`+builtIns+`,"input":[`+hello+`,
		{"type":"shell_call","call_id":"1","action":{"commands":["a","b"],"timeout_ms":null}},
		{"type":"local_shell_call","call_id":"2","action":{"type":"exec","command":["c"],"env":{}}},
		{"type":"shell_call_output","call_id":"1","output":[
			{"stdout":"out","stderr":"err\n","outcome":{"type":"exit","exit_code":-9}},{"stdout":"","stderr":"","outcome":{"type":"timeout"}}]},
		{"type":"local_shell_call_output","id":"2","output":"done"}]}`), false)
	messages := dt.List(sent, "messages")
	sameJSON(t, "calls", dt.At(messages[1], "tool_calls"), `[
		{"id":"1","type":"function","function":{"name":"shell","arguments":"{\"commands\":[\"a\",\"b\"]}"}},
		{"id":"2","type":"function","function":{"name":"local_shell","arguments":"{\"command\":[\"c\"]}"}}]`)
	sameJSON(t, "results", messages[2:], `[
		{"role":"tool","tool_call_id":"1","content":"out\nerr\nExit code -9\nTimed out"},{"role":"tool","tool_call_id":"2","content":"done"}]`)
}
