package conversation

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/interpose/interpose/trace"
)

// Some harnesses do not send a turn back as they got it. They trim its calls, or
// put calls and results into their own words. The model is then sent what the
// harness wrote, and this file keeps the interceptors' work in force around it.

// mapRetelling maps item i, an assistant message that is no delivered turn.
func (p *Placement) mapRetelling(parent, s *Step, i int) {
	s.retells = parent.lastAnswer()
	if len(s.calls) > 0 {
		s.retells = s.calls[0].Turn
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
	p.mapOwn(s, i, &m)
	s.mapping.foreignEntry = s.mapping.foreignEntry || restored
	s.retells = cmp.Or(s.retells, s.mapping.retells)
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

// RetoldResults returns the calls whose results the request may give as prose, and
// the messages among unseen that may hold them. That is so if the calls have had no
// result, and new text comes instead.
func (p *Placement) RetoldResults(unseen []*Mapping) (calls []*Call, texts []*Mapping) {
	if p.History.SendsResults || len(p.Results) > 0 {
		return nil, nil
	}
	t := p.turnWithoutResults()
	if t == nil {
		return nil, nil
	}
	var systems []*Mapping
	for _, mp := range unseen {
		switch {
		case mp.Entry == nil, mp.Role == trace.Tool, len(mp.Entry.Message().Content) == 0:
		case mp.Entry.Role == trace.System:
			systems = append(systems, mp)
		default:
			texts = append(texts, mp)
		}
	}
	// A system prompt may change for many reasons, such as a clock. It is suspect
	// only if the same agent asks again with nothing else new.
	if len(texts) == 0 && bytes.Equal(p.Tools, t.tools) {
		texts = systems
	}
	calls = t.awaitedCalls()
	if p.Tools != nil && !p.sharesHistory(calls[0], texts) {
		return nil, nil // the same agent at another job, side by side
	}
	return calls, texts
}

// sharesHistory reports whether the request has more than a system prompt in common
// with earlier ones, or its new texts quote them.
func (p *Placement) sharesHistory(call *Call, texts []*Mapping) bool {
	for _, s := range p.steps {
		known := s.mapping != nil && s.mapping.Seen && s.role != trace.System
		if known || s.turn != nil {
			return true
		}
	}
	return slices.ContainsFunc(texts, func(mp *Mapping) bool {
		return quotesHistory(mp.Entry.Message().Text(), call, p.conv.quotes.prompts)
	})
}

// turnWithoutResults returns the turn whose results are due with this request, or nil.
func (p *Placement) turnWithoutResults() *Turn {
	last := p.GoesOnFrom()
	if last != nil && last.awaitedCalls() != nil {
		return last
	}
	// The request may leave the turn out, as one that pastes its history does. One
	// with other tools, or that says so, is another agent's.
	t := p.conv.latest[p.Label.Agent]
	switch {
	case t == nil, t.awaitedCalls() == nil:
		return nil
	case last != nil && last != t.previous:
		return nil
	case p.Tools != nil && !bytes.Equal(p.Tools, t.tools):
		return nil
	case p.Label.Declared != t.label.Declared && slices.Contains([]trace.Branch{trace.Side, trace.Subagent}, p.Label.Declared):
		return nil
	}
	return t
}

// awaitedCalls returns the calls that the harness was left to run, unless it has
// given a result for any call of the turn.
func (t *Turn) awaitedCalls() []*Call {
	var calls []*Call
	for _, call := range t.Calls {
		if call.Reported {
			return nil
		}
		if call.Released && call.Answer == nil {
			calls = append(calls, call)
		}
	}
	return calls
}
