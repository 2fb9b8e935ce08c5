package conversation

import (
	"strings"

	"github.com/interpose/interpose/trace"
)

// This file is the repair for [Habits.RewritesPrompts]. Such a harness puts notes before
// the user's words, such as the date or a list of files, and writes them anew when it
// resumes. The model is sent the message that it answered, so the conversation only grows.

// answeredPrompt returns the mapping of the message that item i, which is m, was
// rewritten from, or nil. That has the same last line, and the same turns on both sides.
func (p *Placement) answeredPrompt(i int, m *trace.Message) *Mapping {
	if !p.History.RewritesPrompts || i+1 == len(p.Items) || p.Items[i+1].Role != trace.Assistant {
		return nil
	}
	reply := &p.Items[i+1]
	turns := p.conv.said[reply.Key]
	if len(reply.CallIDs) > 0 && p.conv.calls[reply.CallIDs[0]] != nil {
		turns = []*Turn{p.conv.calls[reply.CallIDs[0]].Turn}
	}
	for _, t := range turns {
		if t == nil || t.asked.role != trace.User || t.previous != p.GoesOnFrom() {
			continue
		}
		mp := t.asked.mapping
		if mp.Entry != nil && lastLine(mp.Entry.AsSent().Text()) == lastLine(m.Text()) {
			mp.foreignEntry = true
			return mp
		}
	}
	return nil
}

func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return text[strings.LastIndexByte(text, '\n')+1:]
}
