package conversation

import (
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// This file is the repair for [Habits.AppendsToSentMessages]. Such a harness sends
// [A], discards the reply R, and sends [A B] as one message. The model is sent A as
// it was judged, then R, then B, so that the conversation only grows.

// mostAppended bounds the blocks that are added at once. It keeps the search for
// the earlier message linear.
const mostAppended = 16

// mapUser maps item i, a user message.
func (p *Placement) mapUser(parent, s *Step, i int) {
	m := p.Message(i)
	s.mapping = p.answeredPrompt(i, &m)
	if s.mapping != nil {
		return
	}
	if !p.History.AppendsToSentMessages {
		p.mapOwn(s, i, &m)
		return
	}
	earlier, blocks := parent.opening(m)
	if earlier == nil {
		if p.Items[i].Joined { // the blocks were added to a message of results
			p.putDiscardedReply(parent, s, i)
		}
		p.mapOwn(s, i, &m)
		return
	}
	s.before = []*Step{earlier}
	p.putDiscardedReply(earlier, s, i)
	m.Content = m.Content[blocks:]
	added := occurrence{identity: identity{role: trace.User, key: dialect.Key(&m)}}
	s.mapping = p.conv.NewMapping(&m)
	s.mapping.replyTo = s.replyTo
	p.conv.carried[added] = s.mapping
}

// opening returns the step after s whose message is the first blocks of m, for the
// most blocks short of all. The last of them may have gained a newline.
func (s *Step) opening(m trace.Message) (earlier *Step, blocks int) {
	if !slices.ContainsFunc(s.next, func(next *Step) bool { return next.role == trace.User }) {
		return nil, 0
	}
	all := m.Content
	for n := len(all) - 1; n > 0 && n >= len(all)-mostAppended; n-- {
		m.Content = slices.Clone(all[:n])
		for range 2 {
			earlier = s.follow([]dialect.Item{{Role: trace.User, Key: dialect.Key(&m)}})
			if earlier != nil {
				return earlier, n
			}
			m.Content[n-1].Text = strings.TrimSuffix(m.Content[n-1].Text, "\n")
		}
	}
	return nil, 0
}

// putDiscardedReply makes s, which is item i, stand after the reply to the request
// that ended at end, if the harness discarded that.
func (p *Placement) putDiscardedReply(end, s *Step, i int) {
	// That request may have gone on with system messages, as this one does.
	var systems []*Step
	for j := i + 1; end.answer == nil && j < len(p.Items) && p.Items[j].Role == trace.System; j++ {
		end = end.follow(p.Items[j:])
		if end == nil {
			return
		}
		systems = append(systems, end)
	}
	reply := end.answer
	if reply == nil || reply.sentBack || len(reply.Calls) > 0 {
		return
	}
	// A request for a summary extends an old message too, but does not answer the reply.
	if p.Label.Declared == trace.Compaction {
		return
	}
	s.before = slices.Concat(s.before, systems, []*Step{{turn: reply}})
	s.replyTo = reply

	// The system messages now stand before the reply, so after s they stand for nothing.
	at := s
	for _, system := range systems {
		at.next = []*Step{{identity: system.identity, replyTo: reply}}
		at = at.next[0]
	}
}
