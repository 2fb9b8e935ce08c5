package conversation

import (
	"slices"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// Step is one message of the harness at one place. The steps form a tree that holds
// every sequence of messages that the harness has sent. What a step stands for is
// decided when it is made, and never again.
type Step struct {
	identity
	next []*Step

	// A step stands for what is in before, and then for a turn or a mapping.
	// One that has none of them stands for nothing.
	before  []*Step
	turn    *Turn
	mapping *Mapping
	// retells is set for a message of the harness's own making, if that stands where
	// this turn belongs.
	retells *Turn
	// split is true if the step holds only the first calls of its turn, and the
	// rest came in later messages.
	split bool

	// call is set for the result of a call in the ledger.
	call *Call
	// calls is set for an assistant message: those of its calls that are in the ledger.
	calls    []*Call
	hasCalls bool

	// replyTo is the last assistant message on the way here, if that is a turn in
	// its first place. What replies to it is new, whatever else it resembles.
	replyTo *Turn
	// asked is true if a request has ended with this step, and followsAsked if one
	// had ended with its parent when it was made.
	asked, followsAsked bool
	// answer is the turn last delivered for a request that ended here.
	answer *Turn
	// pinned is set where a replay has fixed the model view: all the steps up to
	// here stand for the path to this node.
	pinned *Node
}

// identity tells the harness's messages apart at one place.
type identity struct {
	role     trace.Role
	key      dialect.Digest
	spelling dialect.Spelling
	// callID is set for a result, whose key covers only its content.
	callID string
}

func identify(item *dialect.Item) identity {
	id := identity{role: item.Role, key: item.Key, spelling: item.Spelling}
	if item.Role == trace.Tool {
		id.callID = item.CallIDs[0]
	}
	return id
}

// follow returns the step after s for items[0], or nil. Where several turns could
// be meant, the closest spelling wins. Among equals the last delivered is meant,
// unless the harness's later turns show that it is still on an earlier one.
func (s *Step) follow(items []dialect.Item) *Step {
	var best *Step
	for _, next := range slices.Backward(s.next) {
		if !next.fits(items) {
			continue
		}
		if best == nil || next.beats(best, items) {
			best = next
		}
	}
	return best
}

// fits reports whether the step can be items[0]. A turn may come back respelled,
// since it is restored. The harness's own message must be just as it was.
func (s *Step) fits(items []dialect.Item) bool {
	switch {
	case s.key != items[0].Key:
		return false
	case s.turn == nil:
		return s.identity == identify(&items[0])
	}
	return !s.split || s.turn.wholeIn(items)
}

func (s *Step) beats(other *Step, items []dialect.Item) bool {
	mine := likeness(s.spelling, items[0].Spelling)
	theirs := likeness(other.spelling, items[0].Spelling)
	if mine != theirs {
		return mine > theirs
	}
	return s.reach(items[1:]) > other.reach(items[1:])
}

// likeness ranks two spellings of one turn, from 0 to 2.
func likeness(a, b dialect.Spelling) int {
	switch {
	case a == b:
		return 2
	case a.Text == b.Text:
		return 1
	}
	return 0
}

// reach counts the turns in their first places that items retrace below s.
func (s *Step) reach(items []dialect.Item) int {
	most := 0
	for _, next := range s.next {
		if len(items) == 0 || !next.fits(items) {
			continue
		}
		n := next.reach(items[1:])
		if next.turn != nil && next.replyTo != nil {
			n++
		}
		most = max(most, n)
	}
	return most
}

// sameMessage reports whether two steps are one message, perhaps at two places.
func (s *Step) sameMessage(other *Step) bool {
	switch {
	case s == other:
		return true
	case s.mapping != nil:
		return s.mapping == other.mapping
	}
	return s.call != nil && s.call == other.call
}

// lastAnswer returns the turn last delivered after this message, at any place.
func (s *Step) lastAnswer() *Turn {
	if s.answer == nil && s.mapping != nil {
		return s.mapping.answer
	}
	return s.answer
}
