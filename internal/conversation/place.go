package conversation

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// Placement is one request laid over the history.
type Placement struct {
	Request
	// Results holds the results that the request is the first to bring.
	Results []Arrival

	conv *Conversation
	// steps has one step for each item of the request.
	steps []*Step
	// counts is filled on demand, for the items before counted.
	counts  map[identity]int
	counted int
}

// Arrival is a result that is new to the ledger or to the interceptors.
type Arrival struct {
	Call    *Call
	Message *trace.Message
	// Mapping is nil if there is nothing to judge.
	Mapping *Mapping
}

// occurrence is the nth message of a request with some identity. Counting keeps
// a second "go on" from passing as a copy of the first.
type occurrence struct {
	identity
	n       int
	leading bool
}

// Place finds or makes a step for each message of a request. Afterwards it needs
// the request's body no more. The error leaves the history as it was.
func (c *Conversation) Place(req Request) (*Placement, *dialect.Error) {
	p := &Placement{Request: req, conv: c, steps: make([]*Step, 0, len(req.Items))}
	for i := range req.Items {
		next := p.End().follow(req.Items[i:])
		if next == nil {
			break
		}
		p.steps = append(p.steps, next)
	}
	if err := c.checkResults(req.Items[len(p.steps):]); err != nil {
		return nil, err
	}
	for i := len(p.steps); i < len(req.Items); i++ {
		parent := p.End()
		next := parent.follow(req.Items[i:])
		if next == nil {
			next = p.newStep(parent, i)
			parent.next = append(parent.next, next)
		}
		p.steps = append(p.steps, next)
	}
	for _, step := range p.steps {
		if step.turn != nil {
			step.turn.sentBack = true
		}
	}
	p.End().asked = true
	return p, nil
}

// End returns the step with which the request ends.
func (p *Placement) End() *Step {
	if len(p.steps) == 0 {
		return &p.conv.root
	}
	return p.steps[len(p.steps)-1]
}

// EndsWith reports whether the request's last message is that of an earlier step.
func (p *Placement) EndsWith(s *Step) bool { return p.End().sameMessage(s) }

// Holds reports whether one of the request's messages has this key.
func (p *Placement) Holds(key dialect.Digest) bool {
	return slices.ContainsFunc(p.steps, func(s *Step) bool { return s.key == key })
}

// Pin fixes the model view of the request, and of all that go on from it, as the path to n.
func (p *Placement) Pin(n *Node) { p.End().pinned = n }

// Pinned returns what Pin was given, or nil.
func (p *Placement) Pinned() *Node { return p.End().pinned }

// Unseen returns the messages that the request would show the model, and that have
// not been judged as part of a prompt.
func (p *Placement) Unseen() []*Mapping {
	var all []*Mapping
	listed := map[*Mapping]bool{}
	var visit func([]*Step)
	visit = func(steps []*Step) {
		for _, s := range steps {
			visit(s.before)
			switch {
			case s.pinned != nil:
				all = nil
				clear(listed)
			case s.mapping != nil && !s.mapping.Seen && !listed[s.mapping]:
				all = append(all, s.mapping)
				listed[s.mapping] = true
			}
		}
	}
	visit(p.steps)
	return all
}

// LastAfterTurn returns the last of these messages that follows the harness's last
// assistant message, or nil.
func (p *Placement) LastAfterTurn(among []*Mapping) *Mapping {
	for _, s := range slices.Backward(p.steps) {
		if s.role == trace.Assistant {
			break
		}
		if s.mapping != nil && slices.Contains(among, s.mapping) {
			return s.mapping
		}
	}
	return nil
}

// checkResults refuses a result, among the new items, that answers no call.
func (c *Conversation) checkResults(items []dialect.Item) *dialect.Error {
	made := map[string]bool{}
	for _, item := range items {
		for _, id := range item.CallIDs {
			if item.Role == trace.Assistant {
				made[id] = true
			} else if !made[id] && !c.anyCall(id).Known() {
				return &dialect.Error{Kind: dialect.Invalid, Param: "tool_call_id", Message: fmt.Sprintf(
					"tool_call_id %q answers no call of this rollout; send a result with the ID that its call was given", id)}
			}
		}
	}
	return nil
}

// newStep returns the step for item i, which has not stood after parent before.
func (p *Placement) newStep(parent *Step, i int) *Step {
	item := &p.Items[i]
	s := &Step{identity: identify(item), replyTo: parent.replyTo, followsAsked: parent.asked}
	switch item.Role {
	case trace.Assistant:
		p.mapAssistant(parent, s, i)
	case trace.Tool:
		p.mapResult(s, i)
	case trace.User:
		s.retells = p.leftOut(parent)
		p.mapUser(parent, s, i)
		s.retells = cmp.Or(s.mapping.retells, s.retells)
	default:
		p.mapOwn(s, i, new(p.Message(i)))
	}
	return s
}

// mapResult recognises a result by its call's ID and its text, wherever it stands.
func (p *Placement) mapResult(s *Step, i int) {
	call := p.conv.anyCall(s.callID)
	if !call.foreign {
		s.call = call
	}
	s.mapping = call.results[s.key]
	unjudged := s.mapping == nil && call.Answer == nil
	if !unjudged && call.Reported {
		return
	}
	arrival := Arrival{Call: call, Message: new(p.Message(i))}
	if unjudged {
		s.mapping = call.newResult(arrival.Message, s.key)
		arrival.Mapping = s.mapping
	}
	p.Results = append(p.Results, arrival)
}

// mapOwn maps m, which is item i and is of the harness's own making. An equal
// message that was judged at another place lends its mapping, unless this one
// replies to a turn that the other did not.
func (p *Placement) mapOwn(s *Step, i int, m *trace.Message) {
	at := occurrence{s.identity, p.equalBefore(i), p.leadingSystem(i)}
	s.mapping = p.conv.carried[at]
	if s.mapping != nil {
		if s.replyTo == nil || s.replyTo == s.mapping.replyTo {
			return
		}
	}
	role := m.Role
	if role == trace.System && !at.leading && p.ToChat {
		m.Role = trace.User // most chat templates allow a system message only at the start
	}
	s.mapping = p.conv.NewMapping(m)
	s.mapping.Role, s.mapping.replyTo, s.mapping.retells = role, s.replyTo, s.retells
	p.conv.carried[at] = s.mapping
}

// leadingSystem reports whether item i is a system prompt. Some templates allow
// only one, but a chat client that opens with several is taken to know its template.
func (p *Placement) leadingSystem(i int) bool {
	if i > 0 && p.Dialect != dialect.Chat {
		return false
	}
	return !slices.ContainsFunc(p.Items[:i+1], func(item dialect.Item) bool { return item.Role != trace.System })
}

// equalBefore returns how many items before the ith are equal to it.
func (p *Placement) equalBefore(i int) int {
	if p.counts == nil {
		p.counts = map[identity]int{}
	}
	for ; p.counted < i; p.counted++ {
		item := &p.Items[p.counted]
		if item.Role != trace.Tool {
			p.counts[identify(item)]++
		}
	}
	return p.counts[identify(&p.Items[i])]
}
