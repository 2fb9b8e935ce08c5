package dialects

import (
	"context"
	"encoding/json"
	"testing"

	ic "github.com/interpose/interpose/interception"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/trace"
)

func TestEveryDialectGetsTheEnvironment(t *testing.T) {
	env := &ic.Environment{
		Tools: []ic.Tool{{
			Name: "refund", Description: "Pay back.", Parameters: json.RawMessage(`{"type": "object", "properties": {"order": {"description": "Which."}}}`),
			Run: func(_ context.Context, c *ic.Call) ([]ic.Action, error) {
				return []ic.Action{ic.ToolMessage{ID: c.ID, Content: trace.Text("Paid " + c.ID)}}, nil
			},
		}},
		User: &ic.User{Reply: func(_ context.Context, r *ic.Response) ([]ic.Action, error) {
			if r.Text == "Done." {
				return nil, nil
			}
			return []ic.Action{ic.Continue{Text: "Yes."}}, nil
		}},
	}
	refund := func(id string) trace.ToolCall {
		return trace.ToolCall{ID: id, Name: "refund", Arguments: `{"order":7}`}
	}
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, ic.Config{Environment: env}, ic.Options{})
		got := r.turn(dt.Turn{Reasoning: "Pay.", Calls: []trace.ToolCall{refund("a")}}, dt.Turn{Text: "More?"}, calling(refund("b"), bash("c", "ls")))
		equal(t, "delivered", got.Calls, []trace.ToolCall{bash("c", "ls")})
		r.agent.Report(dt.Result{ID: "c", Text: "main.go"})
		equal(t, "the last reply", r.turn(dt.Turn{Text: "Done."}).Text, "Done.")

		r.extends()
		last := r.sent(-1)
		equal(t, "offered", []int{count(last["tools"], "bash"), count(last["tools"], "refund"), count(last["tools"], "Which.")}, []int{1, 1, 1})
		equal(t, "sent", []int{count(last, "Paid a"), count(last, "Paid b"), count(last, "Yes.")}, []int{1, 1, 1})
		equal(t, "graph", chain(t, r.seal())[2:], []string{
			`model|assistant|Pay.|a|refund|{"order":7}`,
			"environment|tool|a|Paid a",
			"model|assistant|More?",
			"environment|user|Yes.",
			`model|assistant|b|refund|{"order":7}|c|bash|{"command":"ls"}`,
			"environment|tool|b|Paid b",
			"harness|tool|c|main.go",
			"model|assistant|Done.",
		})
	})
}
