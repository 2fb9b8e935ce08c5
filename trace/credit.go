package trace

import (
	"maps"
	"slices"
	"sort"
)

// Credit is what interceptors gave to one turn.
type Credit struct {
	// Reward is the sum of the turn's rewards.
	Reward float64
	// Mask, if not empty, says why the turn is not to be trained on.
	Mask string
}

// Credits returns the credit of each turn that has any, by its node.
func (t *Trace) Credits() map[int]Credit {
	credits := map[int]Credit{}
	var turns *turnFinder
	for _, r := range t.Receipts {
		if len(r.Rewards) == 0 && r.Mask == "" {
			continue
		}
		if turns == nil {
			turns = newTurnFinder(t)
		}
		node := turns.of(r)
		if node == nil {
			continue
		}
		credit := credits[*node]
		for _, name := range slices.Sorted(maps.Keys(r.Rewards)) {
			credit.Reward += r.Rewards[name]
		}
		if credit.Mask == "" {
			credit.Mask = r.Mask
		}
		credits[*node] = credit
	}
	return credits
}

// CreditScores returns a score of weight 1 for each name that turns were rewarded under: the sum of those rewards.
func (t *Trace) CreditScores() []Score {
	sums := map[string]float64{}
	for _, r := range t.Receipts {
		for name, value := range r.Rewards {
			sums[name] += value
		}
	}
	var scores []Score
	for _, name := range slices.Sorted(maps.Keys(sums)) {
		scores = append(scores, Score{Name: name, Value: sums[name], Weight: 1})
	}
	return scores
}

// ReceiptTurns returns, for each receipt, the node of the turn that its event belongs
// to, or nil if there is none.
func (t *Trace) ReceiptTurns() []*int {
	finder, turns := newTurnFinder(t), make([]*int, len(t.Receipts))
	for i, r := range t.Receipts {
		turns[i] = finder.of(r)
	}
	return turns
}

// turnFinder tells which turn a receipt is about.
type turnFinder struct {
	// callers holds the turn that made each tool call.
	callers map[string]*int
	// samples holds the model calls that gave a reply, in order, and answers those by the prompt's last node.
	samples []ModelCall
	answers map[int][]ModelCall
}

func newTurnFinder(t *Trace) *turnFinder {
	f := &turnFinder{callers: map[string]*int{}, answers: map[int][]ModelCall{}}
	for _, call := range t.ToolCalls {
		f.callers[call.ID] = call.Node
		if call.Node == nil {
			f.callers[call.ID] = f.callers[call.ParentID]
		}
	}
	for _, call := range t.ModelCalls {
		if call.Node == nil {
			continue
		}
		f.samples = append(f.samples, call)
		if prompt := t.Nodes[*call.Node].Parent; prompt != nil {
			f.answers[*prompt] = append(f.answers[*prompt], call)
		}
	}
	return f
}

// of returns nil if the turn was never sampled.
func (f *turnFinder) of(r Receipt) *int {
	endedAfter := func(call ModelCall) bool { return call.Ended.After(r.Started) }
	switch {
	case r.Event == "on_request" && r.Node != nil:
		if i := slices.IndexFunc(f.answers[*r.Node], endedAfter); i >= 0 {
			return f.answers[*r.Node][i].Node
		}
		return nil
	case r.ToolCallID == "":
		return r.Node
	case f.callers[r.ToolCallID] != nil:
		return f.callers[r.ToolCallID]
	}
	// The harness made this call of its own accord, so it belongs to the latest reply.
	earlier := sort.Search(len(f.samples), func(i int) bool { return endedAfter(f.samples[i]) })
	if earlier == 0 {
		return nil
	}
	return f.samples[earlier-1].Node
}
