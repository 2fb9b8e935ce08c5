package conversation

import (
	"slices"

	"github.com/interpose/interpose/trace"
)

// Some harnesses read their calls out of a reply's text, and give the results as the
// next user message. Such calls are in the ledger, and in no message of either history.

// AddCallInText enters a call that the harness would read out of a reply's text.
func (c *Conversation) AddCallInText(tc trace.ToolCall) *Call {
	call := c.AddCall(tc)
	call.InText = true
	return call
}

// RanInText returns the calls in the text of the turn that the request goes on from.
func (p *Placement) RanInText() []*Call {
	t := p.GoesOnFrom()
	if t == nil || p.End().role == trace.Assistant || p.Label.Declared == trace.Compaction {
		return nil
	}
	return t.InText
}

// proseForText returns the new user messages that may hold the output of calls in text.
func (p *Placement) proseForText(unseen []*Mapping) Prose {
	latest, from := p.conv.latestInText, p.GoesOnFrom()
	if latest == nil || p.Label.Declared == trace.Side {
		return Prose{}
	}
	var passages []Passage
	for _, mp := range unseen {
		if mp.Entry != nil && mp.Role == trace.User {
			passages = append(passages, Passage{Mapping: mp})
		}
	}
	if ran := p.RanInText(); len(ran) > 0 {
		return Prose{Calls: ran, Results: passages, Expected: true}
	}
	prose := Prose{Calls: latest.InText, Expected: true}
	atWork := from != nil && !slices.Contains([]trace.Branch{p.Label.Declared, from.sender.label.Declared}, trace.Compaction)
	switch {
	case p.History.ShowsScreen && atWork:
		prose.Results = passages
	case p.History.ShowsScreen, !latest.InText[0].Reported:
		prose.Doubts = passages
	}
	return prose
}

// CallsInText returns the calls that were read out of the text of a trace's replies, by node.
func CallsInText(t *trace.Trace) map[int][]trace.ToolCall {
	byNode := map[int][]trace.ToolCall{}
	for _, e := range t.ToolCalls {
		if e.Node != nil && e.Arguments != "" {
			byNode[*e.Node] = append(byNode[*e.Node], trace.ToolCall{ID: e.ID, Name: e.Name, Arguments: e.Arguments})
		}
	}
	return byNode
}
