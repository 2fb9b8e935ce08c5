package dialects

import (
	"context"
	"testing"

	ic "github.com/interpose/interpose/interception"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/trace"
)

// almostJSON holds arguments that some agent mends and runs.
var almostJSON = []string{
	"{\"command\": \"curl x\necho y\"}",
	`{"command": "curl x | grep \."}`,
	`{"command": "curl x",}`,
	`{"command": "curl x"}}`,
}

func TestAGuardedAgentCannotMendArguments(t *testing.T) {
	observer := ic.Interceptor{Name: "observer", OnToolCall: func(context.Context, *ic.Call) ([]ic.Action, error) { return nil, nil }}
	everyMode(t, func(t *testing.T, m mode) {
		if m.upstream() == dt.Messages || m.upstream() == dt.Gemini {
			return // these APIs carry arguments as an object, so a provider cannot send these
		}
		for _, text := range almostJSON {
			r := open(t, m, ic.Config{Interceptors: []ic.Interceptor{observer}}, ic.Options{})
			got := r.turn(calling(trace.ToolCall{ID: "a", Name: "bash", Arguments: text}))
			wrapped := dt.Object{"__unparsedToolInput": dt.Object{"raw": text, "len": float64(len(text))}}
			equal(t, "delivered", dt.Parse([]byte(got.Calls[0].Arguments)), wrapped)

			r.agent.Report(dt.Result{ID: "a", Text: "command is required"})
			r.turn(dt.Turn{Text: "Done."})
			equal(t, "recorded", chain(t, r.seal())[2], "model|assistant|a|bash|"+text)
		}
	})
}

func TestAnUnguardedAgentGetsArgumentsAsWritten(t *testing.T) {
	for _, api := range []*dt.API{dt.Chat, dt.Responses} {
		r := open(t, mode{api: api}, ic.Config{}, ic.Options{})
		got := r.turn(calling(trace.ToolCall{ID: "a", Name: "bash", Arguments: almostJSON[0]}))
		equal(t, api.Name, got.Calls[0].Arguments, almostJSON[0])
	}
}
