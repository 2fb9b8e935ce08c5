package conversation

import (
	"time"

	"github.com/interpose/interpose/trace"
)

// An environment's results and its user's messages never pass the harness. They have
// mappings all the same, so that interceptors can judge them like the harness's.

// SetServed gives the call the result that an environment's tool returned.
func (call *Call) SetServed(content trace.Content, isError bool) {
	call.AdoptAnswer(NewEntry(call.resultMessage(content, isError), trace.FromEnvironment, nil))
	call.ServedResult = &Mapping{Role: trace.Tool, Entry: call.Answer}
	call.Outcome, call.Ended = trace.Executed, time.Now()
}

// followRewrite keeps a served call's answer up with a rewrite of mp.
func (c *Conversation) followRewrite(mp *Mapping) {
	call := mp.Entry.Call
	if call == nil || call.ServedResult != mp {
		return
	}
	call.Answer = mp.Entry
	if call.waiting != nil {
		call.waiting = mp.Entry
	}
}

// Spoken returns the mapping of what an environment's user says.
func Spoken(text string) *Mapping {
	return &Mapping{Role: trace.User, Entry: NewEntry(&trace.Message{Role: trace.User, Content: trace.Text(text)}, trace.FromEnvironment, nil)}
}

// Settled returns a mapping for an entry that an interceptor wrote, and that none is to judge.
func Settled(e *Entry) *Mapping { return &Mapping{Role: e.Role, Entry: e, Seen: true} }

// Follow adds the messages that answer a hidden turn, and then their notes.
func (v *View) Follow(answers []*Mapping) {
	if len(answers) == 0 {
		return
	}
	v.answerable, v.dropped = false, nil
	var notes []*Entry
	for _, mp := range answers {
		notes = append(notes, mp.notes...)
		if mp.Entry == nil {
			v.dropped = mp
			continue
		}
		v.answerable = true
		v.Append(mp.Entry)
	}
	for _, note := range notes {
		v.Append(note)
	}
}

// WithinCall reports whether the conversation that ends at tip began while a call of
// another was running, and that call still is. So it is with a subagent.
func (c *Conversation) WithinCall(tip *Node) bool {
	above := map[*Node]bool{}
	began := tip.id
	for n := tip; n.Entry != nil; n = n.Parent {
		above[n] = true
		if n.Entry.Role == trace.Assistant {
			began = n.id
		}
	}
	for _, call := range c.calls {
		running := call.Outcome == trace.Pending && call.Turn != nil
		if running && !above[call.Turn.Base] && call.Turn.Node.id < began {
			return true
		}
	}
	return false
}
