package trace_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/interpose/interpose/trace"
)

// sampledTurns returns a trace of turns that each sample the id 100 + their node's.
func sampledTurns(nodes ...trace.Node) *trace.Trace {
	t := &trace.Trace{Nodes: nodes}
	for id := range nodes {
		n := &nodes[id]
		n.ID, n.Sampled = id, true
		if n.Tokens != nil {
			n.Tokens.Completion, n.Tokens.Logprobs = []int32{int32(100 + id)}, []float64{-0.5}
		}
		t.ModelCalls = append(t.ModelCalls, trace.ModelCall{Node: new(id), ModelVersion: fmt.Sprint("v", id)})
	}
	return t
}

// turnBelow returns a turn below parent, or a root if that is negative.
func turnBelow(parent int, branch trace.Branch, shared int, prompt ...int32) trace.Node {
	n := trace.Node{Branch: branch, Tokens: &trace.Tokens{Shared: shared, Prompt: prompt}}
	if parent >= 0 {
		n.Parent = &parent
	}
	return n
}

func TestRows(t *testing.T) {
	first := func() trace.Node { return turnBelow(-1, trace.Main, 0, 1, 2) }
	for name, tc := range map[string]struct {
		trace *trace.Trace
		all   bool
		want  []string
	}{
		"a prefix that was stored again still joins": {
			trace: sampledTurns(first(), turnBelow(0, trace.Main, 1, 2, 100, 3)),
			want:  []string{"main [1 2 100 3 101] [0 0 1 0 1] "},
		},
		"a changed prompt splits": {
			trace: sampledTurns(first(), turnBelow(0, trace.Main, 1, 9, 100)),
			want:  []string{"main [1 2 100] [0 0 1] ", "main [1 9 100 101] [0 0 0 1] prompt_changed"},
		},
		"a prompt that stops short splits": {
			trace: sampledTurns(first(), turnBelow(0, trace.Main, 2)),
			want:  []string{"main [1 2 100] [0 0 1] ", "main [1 2 101] [0 0 1] reply_changed"},
		},
		"a shared turn trains once": {
			trace: sampledTurns(first(), turnBelow(0, trace.Main, 3, 3), turnBelow(0, trace.Main, 3, 4)),
			want:  []string{"main [1 2 100 3 101] [0 0 1 0 1] ", "main [1 2 100 4 102] [0 0 0 0 1] fork"},
		},
		"a replaced reply trains apart": {
			trace: sampledTurns(first(), turnBelow(0, trace.Replaced, 3, 3), turnBelow(0, trace.Main, 3, 4)),
			want:  []string{"main [1 2 100 4 102] [0 0 1 0 1] ", "replaced [1 2 100 3 101] [0 0 0 0 1] fork"},
		},
		"side and abandoned turns are left out": {
			trace: sampledTurns(turnBelow(-1, trace.Side, 0, 7), first(), turnBelow(1, trace.Abandoned, 3, 3)),
			want:  []string{"main [1 2 101] [0 0 1] "},
		},
		"unless they are asked for": {
			trace: sampledTurns(turnBelow(-1, trace.Side, 0, 7), first()), all: true,
			want: []string{"side [7 100] [0 1] ", "main [1 2 101] [0 0 1] new_conversation"},
		},
		"a turn without tokens is context only": {
			trace: sampledTurns(first(), trace.Node{Parent: new(0), Branch: trace.Main}, turnBelow(1, trace.Main, 3, 101)),
			want:  []string{"main [1 2 100 101 102] [0 0 1 0 1] "},
		},
		"tokens that do not add up are left out, with all below": {
			trace: sampledTurns(first(), turnBelow(0, trace.Main, 4, 3), turnBelow(1, trace.Main, 1, 3)),
			want:  []string{"main [1 2 100] [0 0 1] "},
		},
	} {
		var got []string
		for i, row := range tc.trace.Rows(trace.RowOptions{AllBranches: tc.all}) {
			if got = append(got, fmt.Sprintf("%s %v %v %s", row.Branch, row.TokenIDs, row.LossMask, row.SplitReason)); row.Row != i || row.Rows != len(tc.want) {
				t.Errorf("%s: row %d calls itself %d of %d", name, i, row.Row, row.Rows)
			}
		}
		if !slices.Equal(got, tc.want) {
			t.Errorf("%s: rows = %q, want %q", name, got, tc.want)
		}
	}
}

func TestARowHasThePicturesOfItsPromptsInOrder(t *testing.T) {
	shown := func(parent *int, urls ...string) trace.Node {
		n := trace.Node{Parent: parent, Branch: trace.Main}
		for _, url := range urls {
			n.Message.Content = append(n.Message.Content, trace.Part{Text: "See:"}, trace.Part{ImageURL: url})
		}
		return n
	}
	rollout := sampledTurns(
		shown(nil, "a", "b"), turnBelow(0, trace.Main, 0, 1, 2),
		shown(new(1), "c"), turnBelow(2, trace.Main, 3, 3),
		shown(new(3), "d"), turnBelow(4, trace.Main, 0, 9),
		shown(new(5), "never sampled from"),
	)
	var got [][]string
	for _, row := range rollout.Rows(trace.RowOptions{}) {
		got = append(got, row.Images)
	}
	if fmt.Sprint(got) != "[[a b c] [a b c d]]" {
		t.Errorf("the rows have the pictures %q", got)
	}
}

func ExampleTrace_Rows() {
	t := trace.Trace{Nodes: []trace.Node{
		{ID: 0, Branch: trace.Main, Sampled: true, Tokens: &trace.Tokens{Prompt: []int32{1, 2}, Completion: []int32{3}, Logprobs: []float64{-0.5}}},
		{ID: 1, Branch: trace.Main, Parent: new(0)}, // a tool's result, which the next prompt holds as id 4
		{ID: 2, Branch: trace.Main, Parent: new(1), Sampled: true, Tokens: &trace.Tokens{Shared: 3, Prompt: []int32{4}, Completion: []int32{5}, Logprobs: []float64{-0.25}}},
	}}
	t.ID, t.Status = "r", trace.Completed
	t.ModelCalls = []trace.ModelCall{{Node: new(0), ModelVersion: "7"}, {Node: new(2), ModelVersion: "8"}}
	for _, row := range t.Rows(trace.RowOptions{}) {
		line, _ := json.Marshal(row)
		fmt.Println(string(line))
	}
	// Output:
	// {"rollout_id":"r","group":"","row":0,"rows":1,"branch":"main","status":"completed","reward":null,"token_ids":[1,2,3,4,5],"loss_mask":[0,0,1,0,1],"logprobs":[0,0,-0.5,0,-0.25],"nodes":[0,2],"model_versions":["7","8"],"split_reason":"","turn_rewards":[0,0],"agent":"","model":"","task_id":"","run":"","scores":{}}
}
