package conversation

import (
	"slices"
	"strings"

	"github.com/interpose/interpose/trace"
)

// Prose is new text that came where the results of some calls were due.
type Prose struct {
	Calls []*Call
	// Results holds the text that stands in the results' place. Doubts holds text that
	// may hold them, and may be something else, such as a helper's prompt.
	Results, Doubts []Passage
	// Expected is true if the harness's profile says that it gives results so.
	Expected bool
}

// Passage is a message, but for the bytes at its start and end that the model has read before.
type Passage struct {
	*Mapping
	head, tail int
}

// Content returns the passage's own content.
func (p Passage) Content() trace.Content {
	m := p.Entry.Message()
	if p.head+p.tail == 0 {
		return m.Content
	}
	text := m.Text()
	return trace.Text(text[p.head : len(text)-p.tail])
}

// RewritePassage gives a passage other content, as the result of a call.
func (c *Conversation) RewritePassage(p Passage, call *Call, content trace.Content) {
	c.quotes.note(p.Content().Text(), content.Text(), call)
	if p.head+p.tail > 0 {
		text := p.Entry.Message().Text()
		content = trace.Text(text[:p.head] + content.Text() + text[len(text)-p.tail:])
	}
	p.Entry = p.Entry.withContent(content, false)
}

// Prose returns the text among the request's unseen messages that may give results.
func (p *Placement) Prose(unseen []*Mapping) Prose {
	t, inPlace := p.turnDue()
	if t == nil {
		return p.proseForText(unseen)
	}
	prose := Prose{Calls: t.awaitedCalls()}
	someCame := len(p.Results) > 0 || slices.ContainsFunc(t.Calls, func(call *Call) bool { return call.Reported })
	for _, mp := range unseen {
		if mp.Entry == nil || mp.Role == trace.Tool || len(mp.Entry.Message().Content) == 0 {
			continue
		}
		text := mp.Entry.Message().Text()
		switch {
		case someCame && !namesOneOf(text, prose.Calls):
		case mp.Role == trace.Assistant && t.endsWithOwnWord(text):
		case mp.Entry.Role == trace.System && inPlace:
			prose.Doubts = append(prose.Doubts, p.passage(mp, t.sender.system))
		case mp.Entry.Role == trace.System:
		case someCame, mp.Role == trace.Assistant, !inPlace:
			prose.Doubts = append(prose.Doubts, Passage{Mapping: mp})
		default:
			prose.Results = append(prose.Results, p.passage(mp, t.asked.mapping))
		}
	}
	return prose
}

// turnDue returns the turn whose results are due, or nil. inPlace says that the
// request is the same agent's next one, and no helper's.
func (p *Placement) turnDue() (t *Turn, inPlace bool) {
	if p.History.SendsResults {
		return nil, false
	}
	last := p.GoesOnFrom()
	if last != nil && len(last.awaitedCalls()) > 0 {
		return last, p.Tools != nil
	}
	// The request may leave the turn out, as one does that writes its history as a single text.
	t = p.conv.latest[p.Label.Agent]
	switch {
	case t == nil, len(t.awaitedCalls()) == 0:
		return nil, false
	case last != nil && last != t.previous:
		return nil, false
	case p.Label.Declared != t.sender.label.Declared && p.Label.Declared != trace.Compaction:
		return nil, false
	case p.Tools == nil:
		return t, false
	case p.SameAgent(t.sender) && p.sharesHistory():
		return t, true
	}
	return nil, false // another agent, or the same one at another job
}

// sharesHistory reports whether the request has more than a system prompt in common
// with earlier ones, or quotes the task.
func (p *Placement) sharesHistory() bool {
	return slices.ContainsFunc(p.steps, func(s *Step) bool {
		switch {
		case s.mapping == nil:
			return true
		case s.role == trace.System, s.mapping.Entry == nil:
			return false
		}
		return s.mapping.Seen || p.conv.quotes.quotesTask(s.mapping.Entry.AsSent().Text())
	})
}

// passage returns what is new in a message that has taken the place of an earlier
// one, by whole lines. If that is still in the request, all of the message is new.
func (p *Placement) passage(mp, earlier *Mapping) Passage {
	stillThere := slices.ContainsFunc(p.steps, func(s *Step) bool { return s.mapping == earlier })
	if earlier == nil || earlier.Entry == nil || stillThere || !mp.Entry.Message().Content.IsText() {
		return Passage{Mapping: mp}
	}
	now := strings.Split(mp.Entry.Message().Text(), "\n")
	was := strings.Split(earlier.Entry.Message().Text(), "\n")
	passage := Passage{Mapping: mp}
	for len(now) > 1 && len(was) > 0 && now[0] == was[0] {
		passage.head += len(now[0]) + 1
		now, was = now[1:], was[1:]
	}
	for len(now) > 1 && len(was) > 0 && now[len(now)-1] == was[len(was)-1] {
		passage.tail += len(now[len(now)-1]) + 1
		now, was = now[:len(now)-1], was[:len(was)-1]
	}
	return passage
}

func namesOneOf(text string, calls []*Call) bool {
	return slices.ContainsFunc(calls, func(call *Call) bool { return len(call.ID) >= shortest && strings.Contains(text, call.ID) })
}

// endsWithOwnWord reports whether text ends in a word that the model wrote in this
// turn. It then retells the turn, and has no result after that.
func (t *Turn) endsWithOwnWord(text string) bool {
	own := t.Node.Entry.Message().Text()
	for _, call := range t.Calls {
		own += " function " + call.ID + " " + call.Name + " " + call.Arguments
	}
	words := splitWords(text).plain()
	return len(words) == 0 || slices.Contains(splitWords(own).plain(), words[len(words)-1])
}
