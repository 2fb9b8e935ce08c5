package trace_test

import (
	"slices"
	"testing"
	"time"

	"github.com/interpose/interpose/trace"
)

func TestCreditReachesTheTurnOfItsEvent(t *testing.T) {
	at := func(second int) time.Time { return time.Unix(int64(second), 0) }
	tr := &trace.Trace{}
	for i := range 3 {
		prompt := trace.Node{ID: 2 * i, Branch: trace.Main}
		if i > 0 {
			prompt.Parent = new(2*i - 1)
		}
		tokens := &trace.Tokens{Shared: 2 * i, Prompt: []int32{1}, Completion: []int32{2}, Logprobs: []float64{-1}}
		tr.Nodes = append(tr.Nodes, prompt, trace.Node{ID: 2*i + 1, Parent: new(2 * i), Branch: trace.Main, Sampled: true, Tokens: tokens})
		tr.ModelCalls = append(tr.ModelCalls, trace.ModelCall{Node: new(2*i + 1), Ended: at(10 * (i + 1))})
	}
	tr.ToolCalls = []trace.LedgerEntry{{ID: "a", Node: new(1)}, {ID: "inner", ParentID: "a"}, {ID: "own"}}
	given := func(value float64) map[string]float64 { return map[string]float64{"r": value} }
	tr.Receipts = []trace.Receipt{
		{Event: "on_tool_call", ToolCallID: "a", Rewards: given(1)},
		{Event: "on_tool_result", ToolCallID: "inner", Started: at(35), Rewards: given(2)},
		{Event: "on_response", Node: new(3), Mask: "copied", Rewards: given(4)},
		{Event: "on_request", Node: new(4), Started: at(25), Rewards: given(8)},
		{Event: "on_tool_call", ToolCallID: "own", Started: at(35), Rewards: given(16)},
	}
	row := tr.Rows(trace.RowOptions{})[0]
	if !slices.Equal(row.Nodes, []int{1, 5}) || !slices.Equal(row.TurnRewards, []float64{3, 24}) {
		t.Errorf("the nodes %v have the rewards %v", row.Nodes, row.TurnRewards)
	}
	if !slices.Equal(row.LossMask, []int8{0, 1, 0, 0, 0, 1}) || row.Logprobs[3] != 0 {
		t.Errorf("the masked turn has the mask %v and the logprobs %v", row.LossMask, row.Logprobs)
	}
	if scores := tr.CreditScores(); len(scores) != 1 || scores[0].Value != 31 {
		t.Errorf("the scores are %v", scores)
	}

	tr.Receipts = append(tr.Receipts, trace.Receipt{Node: new(1), Mask: "x"}, trace.Receipt{Node: new(5), Mask: "x"})
	if rows := tr.Rows(trace.RowOptions{}); len(rows) != 0 {
		t.Errorf("only masked turns gave %d rows", len(rows))
	}
}
