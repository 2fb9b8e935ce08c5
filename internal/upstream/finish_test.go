package upstream

import (
	"fmt"
	"testing"

	"github.com/interpose/interpose/internal/dialect"
)

func TestCutCallIsNotTakenForAWholeOne(t *testing.T) {
	whole, cut := Turn{Commands: []string{"ls"}}, Turn{Commands: []string{"rm "}, Finish: "length"}
	const prompt, completion = 24, 23 // of hello, and of either turn
	for _, tc := range []struct {
		engine            string
		turn              Turn
		maxTokens, window int
		want              string
	}{
		{"vllm", cut, completion, 0, "length"},
		{"vllm", cut, 1000, prompt + completion, "length"},
		{"none", cut, completion, 0, "length"},
		{"vllm", whole, completion, prompt + completion, "tool_calls"},
		{"none", whole, completion + 1, 0, "tool_calls"},
	} {
		engine := (&StandIn{Kind: "vllm", Window: tc.window, Next: always(tc.turn)}).Start(t)
		route := connect(t, Config{URLs: []string{engine.URL}, Engine: tc.engine}).Route("r")
		body := fmt.Sprintf(`{"max_completion_tokens":%d,"messages":[{"role":"user","content":"hello"}]}`, tc.maxTokens)
		res, err := route.Sample(t.Context(), outbound(t, dialect.Chat, body), nil)
		if err != nil {
			t.Fatal(err)
		}
		if used := res.Reply.Usage; res.Reply.FinishReason != tc.want || used.PromptTokens != prompt || used.CompletionTokens != completion {
			t.Errorf("%+v: finished with %q after %+v", tc, res.Reply.FinishReason, used)
		}
	}
}

func TestAbortedCallIsNotTakenForAWholeOne(t *testing.T) {
	aborted := Turn{Commands: []string{"rm -rf /tmp/x"}, Aborts: []int{len(`<call>{"command":"rm -rf /tm`)}}
	engine := (&StandIn{Kind: "vllm", Next: always(aborted)}).Start(t)
	res := mustSample(t, connect(t, Config{URLs: []string{engine.URL}, Engine: "vllm"}).Route("r"))
	if got := res.Reply.Message.ToolCalls[0].Arguments; got != `{"command":"rm -rf /tmp/x"}` {
		t.Errorf("the call is %s", got)
	}
}

func TestCallThatMetAStopStringIsWhole(t *testing.T) {
	engine := (&StandIn{
		Kind: "vllm", Next: always(Turn{Commands: []string{"ls"}, End: "\n"}),
		Alter: func(_, choice Object) { choice["stop_reason"] = "\n" },
	}).Start(t)
	mustSample(t, connect(t, Config{URLs: []string{engine.URL}, Engine: "vllm", Retries: -1}).Route("r"))
}
