package answer

import (
	"cmp"
	"strconv"
	"strings"
	"testing"

	"github.com/interpose/interpose/trace"
)

// build makes a trace of lines of "PARENT KIND TEXT", with "-" for a root. The replies
// are say, call and cut, with tools on offer, and bare, with none. A copy's text is a node's ID.
func build(status trace.Status, lines string) *trace.Trace {
	t := &trace.Trace{}
	t.Status, t.Task = cmp.Or(status, trace.Completed), []byte(`{"prompt": "Capital?", "user_turns": ["And Spain?"]}`)
	for id, line := range strings.Split(lines, " | ") {
		words := strings.SplitN(line, " ", 3)
		kind := words[1]
		n := trace.Node{ID: id, Origin: trace.FromHarness, Message: trace.Message{Role: trace.Role(kind), Content: trace.Text(words[2])}}
		if parent, err := strconv.Atoi(words[0]); err == nil {
			n.Parent = &parent
		}
		switch kind {
		case "copy":
			of, _ := strconv.Atoi(words[2])
			n.Origin, n.Message, n.CopyOf = t.Nodes[of].Origin, t.Nodes[of].Message, &of
		case "say", "call", "cut", "bare":
			n.Origin, n.Sampled, n.Message.Role = trace.FromModel, true, trace.Assistant
			call := trace.ModelCall{Node: &id, Tools: []byte(`[{"type":"function"}]`)}
			switch kind {
			case "bare":
				call.Tools = nil
			case "call":
				n.Message.ToolCalls = []trace.ToolCall{{ID: "a"}}
			case "cut":
				call.FinishReason = "length"
			}
			t.ModelCalls = append(t.ModelCalls, call)
		}
		t.Nodes = append(t.Nodes, n)
	}
	t.Label()
	return t
}

func TestOf(t *testing.T) {
	for name, c := range map[string]struct {
		status      trace.Status
		graph, want string
	}{
		"after work":     {"", "- user Capital? | 0 call Hm | 1 tool x | 2 say Paris", "Paris"},
		"a later turn":   {"", "- user Capital? | 0 say Paris | 1 user And Spain? | 2 say Madrid", "Madrid"},
		"no reply":       {"", "- user Capital?", ""},
		"then a timeout": {trace.Timeout, "- user Capital? | 0 say Paris", "Paris"},

		"a title last":                     {"", "- user Capital? | 0 bare Paris | - user Title! | 2 bare Geography", "Paris"},
		"a title first, of the prompt":     {"", "- user Title for: Capital? | 0 bare Geography | - user Capital? | 2 bare Paris", "Paris"},
		"a title that quotes all":          {"", "- user Capital? | 0 bare Paris | - user Title for: Capital? Paris | 2 bare Geography", "Paris"},
		"a title whose prompt is bare":     {"", "- user Do: Capital? | 0 say Paris | - system Title! | 2 user Capital? | 3 bare Paris facts", "Paris"},
		"a title in the same conversation": {"", "- user Capital? | 0 say Paris | 1 user Title! | 2 bare Geography", "Paris"},
		"a title after worked examples":    {"", "- user 1+1 | 0 assistant 2 | 1 user Capital? | 2 bare Paris | - user Title for: Capital? | 4 bare Geography", "Paris"},
		"a title after a limit":            {"", "- user Capital? | 0 call Hm | - user Title for: Capital? | 2 bare Geography", ""},
		"a helper with tools last":         {"", "- user Capital? | 0 say Paris | - user Tidy up | 2 say Tidied", "Paris"},

		"musing with a call":     {trace.Truncated, "- user Capital? | 0 call Paris or Lyon | 1 tool x", ""},
		"musing with no tools":   {trace.Truncated, "- user Capital? | 0 bare Paris? RUN ls | 1 user x", ""},
		"musing that was cut":    {trace.Truncated, "- user Capital? | 0 cut Paris or Lyon or", ""},
		"a continued reply":      {"", "- user Capital? | 0 cut Pa | 1 user Go on | 2 cut ri | 3 user Go on | 4 say s", "Paris"},
		"a cut and another turn": {"", "- user Capital? | 0 cut Pa | 1 user And Spain? | 2 say Madrid", "Madrid"},

		"after a compaction":    {"", "- user Capital? | 0 call Hm | 1 tool x | - user Sum up | 3 bare So far | - user So far | 5 say Paris", "Paris"},
		"a new system prompt":   {"", "- system 1 | 0 user Capital? | 1 bare RUN | - system 2 | 3 copy 1 | 4 copy 2 | 5 user x | 6 bare Paris", "Paris"},
		"a pasted history":      {"", "- user Capital? | 0 bare RUN ls | - user Capital? RUN ls gave x | 2 bare Paris", "Paris"},
		"a plan, then the work": {"", "- user Capital? | 0 bare Look it up | - user Plan: Look it up | 2 call Hm | 3 tool x | 4 say Paris", "Paris"},
	} {
		if got := Of(build(c.status, c.graph)); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
