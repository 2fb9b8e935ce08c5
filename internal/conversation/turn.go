package conversation

import (
	"cmp"
	"reflect"
	"slices"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// Turn is a reply that was delivered to the harness.
type Turn struct {
	// Base is where the harness's history ended, in the model view. Between it and
	// Node lie the turns and notes that the harness never saw.
	Base *Node
	// Node is nil for a reply that stood in for a dropped prompt.
	Node *Node
	// Calls holds all of its calls, also those that were withheld.
	Calls []*Call
	// InText holds the calls that the harness reads out of its text. They are not among Calls.
	InText []*Call

	// These are of the request: where it ended, its last turn, and who sent it.
	asked    *Step
	previous *Turn
	sender   Sender

	// key and spelling are of the message that was delivered.
	key      dialect.Digest
	spelling dialect.Spelling
	// sentBack is true once the harness has sent the turn back. firstForm is the key
	// that it then had, by the ID of the first call in that message.
	sentBack  bool
	firstForm map[string]dialect.Digest
	// withheld is made on demand, by withheldEntry.
	withheld *Entry
}

// Agent names the subagent that was given the turn, if the harness names it.
func (t *Turn) Agent() string { return t.sender.label.Agent }

// Deliver notes that t went to the harness as m, in answer to this request. A turn
// with calls will be known by their IDs. One without has only its place and text,
// so its step is made now.
func (p *Placement) Deliver(t *Turn, m *trace.Message) {
	t.asked, t.previous, t.sender = p.End(), p.GoesOnFrom(), p.Sender()
	t.asked.answer = t
	if t.asked.mapping != nil {
		t.asked.mapping.answer = t
	}
	if p.Tools != nil {
		p.conv.latest[t.Agent()] = t
	}
	for _, call := range t.Calls {
		call.Turn = t
	}
	if len(t.InText) > 0 {
		p.conv.latestInText = t
	}
	t.key = dialect.Key(m)
	if len(m.ToolCalls) > 0 {
		return
	}
	t.spelling = dialect.SpellingOf(m)
	id := identity{role: trace.Assistant, key: t.key, spelling: t.spelling}
	t.asked.next = append(t.asked.next, &Step{identity: id, turn: t, replyTo: t})
	p.conv.said[id.key] = append(p.conv.said[id.key], t)
}

// LastTurn returns the last turn of the model that the request sends back, or nil.
func (p *Placement) LastTurn() *Turn {
	for _, s := range slices.Backward(p.steps) {
		if s.turn != nil && s.turn.Node != nil {
			return s.turn
		}
	}
	return nil
}

// GoesOnFrom returns the last turn that the request sends back or retells. It is
// nil for a conversation that starts afresh.
func (p *Placement) GoesOnFrom() *Turn {
	for _, s := range slices.Backward(p.steps) {
		if s.turn != nil || s.retells != nil {
			return cmp.Or(s.turn, s.retells)
		}
	}
	return nil
}

// mapAssistant maps item i to the delivered turn that it is, or else as the harness's own.
func (p *Placement) mapAssistant(parent, s *Step, i int) {
	item := &p.Items[i]
	s.replyTo = nil
	s.hasCalls = len(item.CallIDs) > 0
	for _, id := range item.CallIDs {
		call := p.conv.calls[id]
		if call != nil && call.Turn != nil {
			s.calls = append(s.calls, call)
		}
	}
	if s.hasCalls {
		s.turn, s.split = p.turnByCalls(parent, s.calls, i)
	} else {
		s.turn = p.turnByText(parent, item)
	}
	if s.turn == nil {
		p.mapRetelling(parent, s, i)
		return
	}
	s.calls = s.turn.Calls

	// A harness with a sliding window sends each turn back at another place.
	isAssistant := func(item dialect.Item) bool { return item.Role == trace.Assistant }
	newest := !s.turn.sentBack && !slices.ContainsFunc(p.Items[i+1:], isAssistant)
	if s.turn.asked == parent || newest {
		s.replyTo = s.turn
	}
}

// turnByText returns the turn without calls that item is, or nil. Of several, that
// with the same text is meant, then one that answered the message before.
func (p *Placement) turnByText(parent *Step, item *dialect.Item) *Turn {
	var best *Turn
	bestRank := -1
	for _, t := range p.conv.said[item.Key] {
		// Someone else's "Yes", such as an example in a judge's prompt, is not the model's.
		distinct := t.Node != nil && len(t.Node.Entry.Message().Text()) >= unmistakable
		if !distinct && !p.inContextOf(t, parent) && !p.SameAgent(t.sender) {
			continue
		}
		rank := 0
		if t.spelling.Text == item.Spelling.Text {
			rank += 4
		}
		if t.asked.sameMessage(parent) {
			rank += 2
		}
		if t.spelling == item.Spelling {
			rank++
		}
		if rank >= bestRank {
			best, bestRank = t, rank
		}
	}
	return best
}

// turnByCalls returns the turn that item i is, or nil. calls holds those of the
// item's calls that were delivered. The turn may come in any form the first time;
// a change to that form is an edit. It must come whole, though perhaps split over
// several messages, and split is true for the first of those.
func (p *Placement) turnByCalls(parent *Step, calls []*Call, i int) (t *Turn, split bool) {
	item := &p.Items[i]
	if len(calls) != len(item.CallIDs) {
		return nil, false
	}
	t = calls[0].Turn
	if slices.ContainsFunc(calls, func(c *Call) bool { return c.Turn != t }) {
		return nil, false
	}
	goesOn := p.lastAssistant() != nil && p.lastAssistant().turn == t
	if !goesOn && !t.wholeIn(p.Items[i:]) {
		return nil, false
	}
	// A server may count its IDs from 1, and so may the examples in a prompt.
	chanceID := len(item.CallIDs[0]) < len("call_00000000") && !p.History.SendsResults
	if chanceID && !goesOn && !p.inContextOf(t, parent) && !t.hasForm(item) && !sharesArgument(calls[0], p.Message(i).ToolCalls[0]) {
		return nil, false
	}
	if !t.takesForm(item) {
		return nil, false
	}
	return t, !goesOn && !t.wholeIn(p.Items[i:i+1])
}

// inContextOf reports whether a message after parent stands where the turn did.
func (p *Placement) inContextOf(t *Turn, parent *Step) bool {
	if t.asked.sameMessage(parent) {
		return true
	}
	return t.previous != nil && t.previous == p.GoesOnFrom()
}

// sharesArgument reports whether sent has an argument just as the call has it.
func sharesArgument(call *Call, sent trace.ToolCall) bool {
	theirs := dialect.Arguments(sent.Arguments)
	for name, value := range dialect.Arguments(cmp.Or(call.Changed, call.Arguments)) {
		if reflect.DeepEqual(value, theirs[name]) {
			return true
		}
	}
	return false
}

// hasForm reports whether item is the turn as it was sampled or delivered, or as it first came back.
func (t *Turn) hasForm(item *dialect.Item) bool {
	return slices.Contains([]dialect.Digest{t.key, t.firstForm[item.CallIDs[0]], dialect.Key(t.Node.Entry.Message())}, item.Key)
}

// takesForm is hasForm, but that any form will do the first time.
func (t *Turn) takesForm(item *dialect.Item) bool {
	_, cameBack := t.firstForm[item.CallIDs[0]]
	if cameBack {
		return t.hasForm(item)
	}
	if t.firstForm == nil {
		t.firstForm = map[string]dialect.Digest{}
	}
	t.firstForm[item.CallIDs[0]] = item.Key
	return true
}

// wholeIn reports whether the assistant messages that open items hold every call of
// the turn. One that an interceptor answered may be missing: its result is known.
func (t *Turn) wholeIn(items []dialect.Item) bool {
	sent := map[string]bool{}
	for _, item := range items {
		if item.Role != trace.Assistant {
			continue
		}
		if len(item.CallIDs) == 0 || !t.hasCall(item.CallIDs[0]) {
			break
		}
		for _, id := range item.CallIDs {
			sent[id] = true
		}
	}
	return !slices.ContainsFunc(t.Calls, func(c *Call) bool { return c.Answer == nil && !sent[c.ID] })
}

func (t *Turn) hasCall(id string) bool {
	return slices.ContainsFunc(t.Calls, func(c *Call) bool { return c.ID == id })
}

// lastAssistant returns the last assistant message that has been placed, or nil.
func (p *Placement) lastAssistant() *Step {
	for _, s := range slices.Backward(p.steps) {
		if s.role == trace.Assistant {
			return s
		}
	}
	return nil
}
