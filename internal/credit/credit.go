// Package credit says what each turn of a rollout was worth.
//
// The mean reward of the forks at turn K is the value of the rollout after K turns.
// A turn's credit is the change in that value across it. [Measure] works these out
// from the forks in a store.
package credit

import (
	"slices"

	"github.com/interpose/interpose/trace"
)

// Credit is what the forks of one rollout say of its turns.
type Credit struct {
	// Counted holds the IDs of the forks behind each turn's value.
	Counted map[int][]string `json:"-"`

	ID string `json:"id"`
	// ModelVersion is that of the forks which count.
	ModelVersion string `json:"model_version"`
	// Values has an entry for each turn that was forked, in order.
	Values []Value `json:"values"`
	// Warnings say which forks do not count, and whether those that do were made otherwise than the rollout.
	Warnings []string `json:"warnings"`
}

// Value is the reward to be expected after some turns.
type Value struct {
	Turn int `json:"turn"`
	// Forks counts those that have a reward. Value is their mean, and nil if there is none.
	Forks int      `json:"forks"`
	Value *float64 `json:"value"`
	// StdErr is the standard error of Value. It is nil with a single fork.
	StdErr *float64 `json:"stderr"`
	// Low and High bound a 95% interval. They are nil if all forks, at all turns, have one reward.
	Low  *float64 `json:"low"`
	High *float64 `json:"high"`
	// Change is Value less the value one turn earlier, and nil unless both are known.
	Change *float64 `json:"change"`
	// Ending marks a last turn that the harness was never given, because an interceptor ended
	// the rollout there. It cannot be forked, and its Value is the rollout's own reward.
	Ending bool `json:"ending,omitempty"`

	rewards []float64 // in rising order
}

// Report is a [Credit] with its verdict, as the command line and the control API give it.
type Report struct {
	Credit
	// DecidingTurn is nil if no turn stands out.
	DecidingTurn *int `json:"deciding_turn"`
}

// Report looks for the deciding turn, which takes far longer than the values did.
func (c Credit) Report() Report { return Report{c, decidingTurn(c.Values)} }

// Advantages returns a function that gives the change in value across each turn that a row
// of t trains on, or nil where it was not measured.
func (c Credit) Advantages(t *trace.Trace) func(trace.Row) []*float64 {
	changes := map[int]*float64{}
	for _, value := range c.Values {
		changes[value.Turn] = value.Change
	}
	turns := TurnOfNodes(t)
	return func(row trace.Row) []*float64 {
		advantages := make([]*float64, len(row.Nodes))
		if _, hasOwn := t.AgentRewards[row.Agent]; hasOwn {
			return advantages // the values are of the rollout's reward
		}
		for i, id := range row.Nodes {
			advantages[i] = changes[turns[id]] // a node of no turn has 0, which has no change
		}
		return advantages
	}
}

// TurnOfNodes returns, by node, the turn that each reply of t belongs to, and 0 for other nodes.
//
// A fork cannot start between a reply that the harness was never given and the next
// one that it was, so those make one turn. If an interceptor ended the rollout at
// such a reply, that is one turn more than [trace.Trace.Replies] has.
func TurnOfNodes(t *trace.Trace) []int {
	turns, replies := make([]int, len(t.Nodes)), t.Replies()
	// claim gives a turn the withheld replies from this node up to the last one that was given.
	claim := func(at *int, turn int) {
		for ; at != nil && turns[*at] == 0; at = t.Nodes[*at].Parent {
			if t.Nodes[*at].Sampled {
				turns[*at] = turn
			}
		}
	}
	lastGiven := -1
	for i, id := range replies {
		turns[id], lastGiven = i+1, id
		claim(t.Nodes[id].Parent, i+1)
		claim(t.Nodes[id].Replaces, i+1)
	}
	if t.Status != trace.Terminated {
		return turns
	}
	for _, n := range slices.Backward(t.Nodes[lastGiven+1:]) {
		if n.Sampled {
			claim(&n.ID, len(replies)+1)
		}
	}
	return turns
}
