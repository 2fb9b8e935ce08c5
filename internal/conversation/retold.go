package conversation

import (
	"cmp"
	"slices"

	"github.com/interpose/interpose/trace"
)

// Some harnesses do not send a turn back as they got it. They trim its calls, put it
// into their own words, or leave it out. The model is then sent what the harness
// wrote, and this file keeps the interceptors' work in force around it.

// mapRetelling maps item i, an assistant message that is no delivered turn.
func (p *Placement) mapRetelling(parent, s *Step, i int) {
	var byID *Turn
	if len(s.calls) > 0 {
		byID = s.calls[0].Turn
	}
	m := p.Message(i)
	restored := false
	for j := range m.ToolCalls {
		sent := &m.ToolCalls[j]
		call := p.conv.calls[sent.ID]
		if call == nil {
			p.conv.addForeign(*sent)
			continue
		}
		sent.NativeID = call.NativeID
		if call.Changed != "" {
			sent.Arguments = call.Arguments // the model never learns of the change
			restored = true
		}
	}
	s.retells = cmp.Or(byID, parent.lastAnswer())
	p.mapOwn(s, i, &m)
	s.mapping.foreignEntry = s.mapping.foreignEntry || restored
	s.retells = cmp.Or(byID, s.mapping.retells, s.retells) // a message that has moved retells what it did
}

// leftOut returns the turn whose calls were delivered after parent, if the same agent
// goes on from there without it and without their results. Otherwise it returns nil.
func (p *Placement) leftOut(parent *Step) *Turn {
	t := parent.lastAnswer()
	if p.History.SendsResults || t == nil || len(t.awaitedCalls()) == 0 || !p.SameAgent(t.sender) {
		return nil
	}
	if slices.ContainsFunc(t.Calls, func(call *Call) bool { return call.Reported }) {
		return nil
	}
	return t
}

// awaitedCalls returns the calls that the harness was left to run, and has given no result for.
func (t *Turn) awaitedCalls() []*Call {
	return slices.DeleteFunc(slices.Clone(t.Calls), func(call *Call) bool {
		return !call.Released || call.Answer != nil || call.Reported
	})
}

// withheldCalls returns the answered calls of the turn that the harness never got.
func (t *Turn) withheldCalls() []*Call {
	var calls []*Call
	for _, call := range t.Calls {
		if !call.Released && call.Answer != nil {
			calls = append(calls, call)
		}
	}
	return calls
}

// withheldEntry returns an assistant message that makes the withheld calls alone.
func (t *Turn) withheldEntry() *Entry {
	if t.withheld == nil {
		m := &trace.Message{Role: trace.Assistant}
		for _, call := range t.withheldCalls() {
			m.ToolCalls = append(m.ToolCalls, call.ToolCall)
		}
		t.withheld = NewEntry(m, trace.FromInterceptor, nil)
		t.withheld.hidden = true
	}
	return t.withheld
}

// Unasked returns a call that a hook was relied on for, if the request tells of its
// turn as done, and the harness has said nothing to /tool about any call of that turn.
func (p *Placement) Unasked() *Call {
	last := p.lastAssistant()
	if p.History.SendsResults || last == nil || last == p.End() {
		return nil
	}
	t := cmp.Or(last.turn, last.retells)
	if t == nil || t.Agent() != p.Label.Agent {
		return nil
	}
	var unasked *Call
	for _, call := range t.Calls {
		if call.Asked || call.Reported {
			return nil
		}
		if call.Hooked && call.Released {
			unasked = call
		}
	}
	return unasked
}
