//go:build installed

package agents

import (
	"bytes"
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

func TestEveryAgentGetsTheEnvironment(t *testing.T) {
	agents := slices.Compact(slices.Sorted(slices.Values(slices.Concat(everyAgent, products))))
	each(t, agents, defaultOnly, func(p *play) {
		p.config.Environment = &interception.Environment{
			Tools: []interception.Tool{{Name: "refund", Description: "Pay back.", Run: func(_ context.Context, c *interception.Call) (actions, error) {
				return actions{interception.ToolMessage{ID: c.ID, Content: trace.Text("paid " + c.RawArguments)}}, nil
			}}},
			User: &interception.User{Reply: func(_ context.Context, r *interception.Response) (actions, error) {
				if !strings.Contains(r.Text, "Which?") {
					return nil, nil
				}
				return actions{interception.Continue{Text: "The second."}}, nil
			}},
		}
		steps := []step{call("refund", map[string]any{"order": 1}), {Say: "Which?"}, call("refund", map[string]any{"order": 2})}
		if native := p.command(p.touch("ran")); native.Calls != nil {
			steps[2].Calls = append(steps[2].Calls, native.Calls...)
		} else {
			steps = append(steps, native)
		}
		p.playInOrder(append(steps, p.finish("Done.")))
		p.run(byCommand)
		p.wantEnding(trace.Completed, "")
		p.wantMarks("ran")
		for _, text := range []string{`paid {"order":1}`, "The second.", `paid {"order":2}`} {
			p.wantShown(text)
		}
		if !bytes.Contains(p.last().Body, []byte("Pay back.")) {
			p.Error("the tool was not offered")
		}
	})
}
