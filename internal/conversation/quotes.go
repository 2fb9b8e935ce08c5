package conversation

import (
	"slices"
	"strings"

	"github.com/interpose/interpose/trace"
)

// A harness keeps the original of what an interceptor rewrote, and may paste it into
// a later prompt: a request for a summary, above all. It may cut or escape the text on
// the way. So each rewrite is broken into fragments (fragments.go), which this file
// looks for in new prompts.

// quotes knows what interceptors have hidden from the model.
type quotes struct {
	// waiting holds the rewrites whose fragments have not been needed yet.
	waiting []*rewrite
	// byOpening finds fragments by their first bytes, and byText by all of them.
	byOpening map[string][]*fragment
	byText    map[string]*fragment
	// prompts holds the first system and user messages of the rollout.
	prompts []*Mapping
}

// mostPrompts bounds quotes.prompts. It is enough to take in the task.
const mostPrompts = 8

// rewrite is one change of a text.
type rewrite struct {
	original, shown string
	// call is set if the text is its result. Any other text is known only whole,
	// because the interceptor that changed it sees the new prompt too.
	call *Call
	// prompts is quotes.prompts at the time.
	prompts []*Mapping
}

func (q *quotes) notePrompt(mp *Mapping) {
	isPrompt := mp.Role == trace.System || mp.Role == trace.User
	if isPrompt && len(q.prompts) < mostPrompts {
		q.prompts = append(q.prompts, mp)
	}
}

// noteRewrite takes in a rewritten entry, which is the result of call unless that is nil.
func (q *quotes) noteRewrite(e *Entry, call *Call) {
	switch {
	case call != nil:
		q.waiting = append(q.waiting, &rewrite{e.Original.Text(), e.Message().Text(), call, q.prompts})
	case e.Role != trace.System:
		q.noteWhole(e.Original.Text(), e.Message().Text())
	}
}

func (q *quotes) noteWhole(original, shown string) {
	if len(strings.TrimSpace(original)) >= unmistakable {
		q.waiting = append(q.waiting, &rewrite{original: original, shown: shown})
	}
}

// HideQuotes rewrites a new prompt message that quotes what was hidden before.
func (c *Conversation) HideQuotes(mp *Mapping) {
	q := &c.quotes
	if mp.Entry == nil || mp.Role == trace.Tool || len(q.waiting)+len(q.byText) == 0 {
		return
	}
	q.index()
	content := slices.Clone(mp.Entry.Message().Content)
	changed := false
	for i, part := range content {
		content[i].Text = q.hide(part.Text)
		changed = changed || content[i].Text != part.Text
	}
	if changed {
		mp.Entry = mp.Entry.withContent(content, false)
	}
}

// index takes in the waiting rewrites.
func (q *quotes) index() {
	if q.byText == nil {
		q.byOpening, q.byText = map[string][]*fragment{}, map[string]*fragment{}
	}
	for _, r := range q.waiting {
		for _, f := range r.fragments() {
			known := q.byText[f.hidden]
			if known != nil {
				// Of two rewrites the later is likelier to be quoted. Within one, the first
				// fragment has the replacement.
				telling := f.telling || known.telling
				if known.of != r || f.whole {
					*known = f
				}
				known.telling = telling
				continue
			}
			opening := f.hidden[:min(len(f.hidden), shortest)]
			q.byOpening[opening] = append(q.byOpening[opening], &f)
			q.byText[f.hidden] = &f
		}
	}
	q.waiting = nil
}

// match is a fragment, or the start of one, at text[start:end].
type match struct {
	*fragment
	start, end int
}

// hide returns text with the model's version of each rewrite that it quotes.
func (q *quotes) hide(text string) string {
	matches := q.find(text)
	quoted, quotedWhole := map[*rewrite]bool{}, map[*rewrite]bool{}
	for _, m := range matches {
		_, checked := quoted[m.of]
		if m.telling {
			quoted[m.of] = true
		} else if !checked {
			quoted[m.of] = quotesHistory(text, m.of.call, m.of.prompts)
		}
		quotedWhole[m.of] = quotedWhole[m.of] || m.whole
	}

	var out strings.Builder
	copied := 0
	for _, m := range matches {
		// Beside a whole quote, a common line of it is more likely another result's.
		bystander := quotedWhole[m.of] && !m.whole && !m.telling
		if quoted[m.of] && !bystander {
			out.WriteString(text[copied:m.start])
			out.WriteString(m.shown)
			copied = m.end
		}
	}
	return out.String() + text[copied:]
}

// find returns the longest matches in text, from left to right.
func (q *quotes) find(text string) []match {
	var matches []match
	for at := 0; at < len(text); {
		m := q.longestAt(text, at)
		if m.fragment != nil && !m.of.taskHolds(m.hidden) {
			matches = append(matches, m)
			at = m.end
		} else {
			at++
		}
	}
	return matches
}

func (q *quotes) longestAt(text string, at int) match {
	best := match{start: at, end: at}
	rest := text[at:]
	if len(rest) >= shortest {
		for _, f := range q.byOpening[rest[:shortest]] {
			n := f.lengthIn(rest)
			if at+n > best.end {
				best.fragment, best.end = f, at+n
			}
		}
	}
	if best.fragment != nil || !startsWord(text, at) {
		return best
	}
	// A shorter fragment counts only between the ends of words.
	for n := min(shortest-1, len(rest)); n > 0; n-- {
		f := q.byText[rest[:n]]
		if f != nil && endsWord(rest, n) {
			return match{f, at, at + n}
		}
	}
	return best
}

// quotesHistory reports whether text quotes what lies around a call's result: the
// call's ID, or the opening of a prompt that the model has read.
func quotesHistory(text string, call *Call, prompts []*Mapping) bool {
	if len(call.ID) >= shortest && strings.Contains(text, call.ID) {
		return true
	}
	return slices.ContainsFunc(prompts, func(mp *Mapping) bool {
		if mp.Role != trace.User || !mp.Seen || mp.Entry == nil {
			return false
		}
		opening := firstPiece(mp.Entry.AsSent().Text())
		return opening != "" && strings.Contains(text, opening)
	})
}

// taskHolds reports whether the model read text in the task's own prompts. It is then no secret.
func (r *rewrite) taskHolds(text string) bool {
	return slices.ContainsFunc(r.prompts, func(mp *Mapping) bool {
		return mp.Seen && mp.Entry != nil && strings.Contains(mp.Entry.Message().Text(), text)
	})
}
