package replay

import (
	"cmp"
	"slices"

	"github.com/interpose/interpose/trace"
)

// Replayed events are not put to the interceptors again. So what came of them then is
// carried over, in receipts of this event.
const inheritedEvent = "inherited"

// heritage holds the receipts that a replay carries over, by the recorded turn that
// brings them along, or under none for those that it has from the start.
type heritage map[int][]trace.Receipt

// heritage returns what a replay up to the reply last takes over.
func (r *record) heritage(last int, live bool) heritage {
	turns := r.ReceiptTurns()
	standsFor := map[int]int{} // a reply that replaced a sample has that sample's receipts
	for _, n := range r.Nodes {
		if n.Replaces != nil {
			standsFor[*n.Replaces] = n.ID
		}
	}
	next := r.answerAfter(last)

	found, carrier, past := heritage{}, none, false
	for i, receipt := range r.Receipts {
		turn := none
		if turns[i] != nil {
			turn = cmp.Or(standsFor[*turns[i]], *turns[i])
		}
		past = past || receipt.Event == inheritedEvent && turn > last
		replayed := turn != none && turn <= last
		if turn == none { // it came along with the turn before it
			replayed = receipt.Event == inheritedEvent && !past
		}
		if !replayed || live && r.judgedAgain(receipt, next) {
			continue
		}
		kept := trace.Receipt{Interceptor: receipt.Interceptor, Event: inheritedEvent, Decision: "allow", Rewards: receipt.Rewards, Mask: receipt.Mask}
		if turn != none && r.isReplayed(turn) {
			carrier, kept.Node = turn, &turn
		}
		switch {
		case kept.Mask != "":
			kept.Decision = "mask"
		case len(kept.Rewards) > 0:
			kept.Decision = "reward"
		default:
			continue
		}
		found[carrier] = append(found[carrier], kept)
	}
	return found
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
	if call.Node == nil || r.turnOf(*call.Node) == 0 {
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
	for _, receipt := range p.heritage[turn] {
		if receipt.Node != nil {
			receipt.Node = node
		}
		p.cfg.Inherit(receipt)
	}
}
