package replay

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/interpose/interpose/trace"
)

// Replayed events are not put to the interceptors or the environment again. So what came
// of them then is carried over, in receipts of this event: credit, and the environment's state.
const inheritedEvent = "inherited"

// heritage is what a replay takes over.
type heritage struct {
	// receipts holds them by the recorded turn that brings them along, or under none
	// for those that the replay has from the start.
	receipts map[int][]trace.Receipt
	// last has the State or the Unsaved that holds after them all.
	last trace.Receipt
}

// heritage returns what a replay up to the reply last takes over.
func (r *record) heritage(last int, live bool) heritage {
	found := heritage{receipts: map[int][]trace.Receipt{}}
	turns, next := r.turnsOfReceipts(), r.answerAfter(last)
	carrier := none
	past := false           // the receipts have reached a turn after last
	var state trace.Receipt // the latest change of state that no kept receipt has yet
	for i, receipt := range r.Receipts {
		if hasState(receipt) {
			state = receipt
		}
		turn := turns[i]
		past = past || receipt.Event == inheritedEvent && turn > last
		replayed := turn != none && turn <= last
		if turn == none {
			cameAlong := receipt.Event == inheritedEvent && !past
			replayed = cameAlong || receipt.Event == "on_start"
		}
		if !replayed || live && r.judgedAgain(receipt, next) {
			continue
		}

		kept := trace.Receipt{
			Interceptor: receipt.Interceptor, Event: inheritedEvent, Decision: "allow",
			Rewards: receipt.Rewards, Mask: receipt.Mask, State: state.State, Unsaved: state.Unsaved,
		}
		if hasState(kept) {
			found.last, state = kept, trace.Receipt{}
		}
		if turn != none && r.isReplayed(turn) {
			carrier, kept.Node = turn, &turn
		}
		switch {
		case kept.Mask != "":
			kept.Decision = "mask"
		case len(kept.Rewards) > 0:
			kept.Decision = "reward"
		case !hasState(kept):
			continue
		}
		found.receipts[carrier] = append(found.receipts[carrier], kept)
	}
	return found
}

func hasState(r trace.Receipt) bool { return r.State != nil || r.Unsaved != "" }

// turnsOfReceipts returns the turn of each receipt, or none. A reply that replaced a sample has that sample's.
func (r *record) turnsOfReceipts() []int {
	standsFor := map[int]int{}
	for _, n := range r.Nodes {
		if n.Replaces != nil {
			standsFor[*n.Replaces] = n.ID
		}
	}
	turns := slices.Repeat([]int{none}, len(r.Receipts))
	for i, turn := range r.ReceiptTurns() {
		if turn != nil {
			turns[i] = cmp.Or(standsFor[*turn], *turn)
		}
	}
	return turns
}

// isReplayed reports whether a replay that reaches this turn is sure to make a node of it.
func (r *record) isReplayed(turn int) bool {
	branch := r.Nodes[turn].Branch
	return branch != trace.Side && branch != trace.Abandoned
}

// answerAfter returns the first answer after last that is not a side call's, or none.
func (r *record) answerAfter(last int) int {
	i := slices.IndexFunc(r.answers, func(id int) bool { return id > last && r.Nodes[id].Branch != trace.Side })
	if i < 0 {
		return none
	}
	return r.answers[i]
}

// judgedAgain reports whether a fork puts the event of a receipt to its own interceptors,
// although the turn is replayed. next is the first answer that the fork samples anew.
// It follows [Player.release] and [Player.AdoptResult].
func (r *record) judgedAgain(receipt trace.Receipt, next int) bool {
	call := r.calls[receipt.ToolCallID]
	if call.Node == nil || call.Served || r.turnOf(*call.Node) == 0 {
		return false
	}
	result, hadResult := r.results[call.ID]
	switch receipt.Event {
	case "on_tool_call":
		return !hadResult && call.Outcome != trace.Executed && call.Outcome != trace.Answered
	case "on_tool_result":
		return hadResult && (r.readBy[result] == none || next != none && r.readBy[result] > next)
	}
	return false
}

// inherit hands over the receipts that a recorded turn brings along. node is its place here.
func (p *Player) inherit(turn int, node *int) {
	for _, receipt := range p.heritage.receipts[turn] {
		if receipt.Node != nil {
			receipt.Node = node
		}
		p.cfg.Inherit(receipt)
	}
}

// State returns the environment's state after the replayed turns, or nil if none was recorded.
func (p *Player) State() json.RawMessage { return p.heritage.last.State }

// StateAt is [Player.State] for a replay of this many turns of t. It fails if that state was
// not saved, unless no turn is replayed: the environment then starts afresh.
func StateAt(t *trace.Trace, turns int, live bool) (json.RawMessage, error) {
	if !slices.ContainsFunc(t.Receipts, hasState) {
		return nil, nil
	}
	r, last := newRecord(t, lineage{}), none
	if turns > 0 && turns <= len(r.replies) {
		last = r.replies[turns-1]
	}
	found := r.heritage(last, live).last
	if found.Unsaved != "" && last != none {
		return nil, fmt.Errorf("rollout %.8s cannot go on from turn %d, since its rollout.state was not saved there: %s", t.ID, turns, found.Unsaved)
	}
	return found.State, nil
}

// HadEnvironment reports whether an environment took part in a rollout.
func HadEnvironment(t *trace.Trace) bool {
	ofEnvironment := func(r trace.Receipt) bool { return hasState(r) || r.Event == "tool" || r.Event == "user" }
	return slices.ContainsFunc(t.Receipts, ofEnvironment) || slices.ContainsFunc(t.Nodes, func(n trace.Node) bool { return n.Served })
}
