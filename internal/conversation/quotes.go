package conversation

import (
	"regexp"
	"slices"
	"sort"
	"strings"

	"github.com/interpose/interpose/trace"
)

// A harness keeps the original of what an interceptor rewrote, and may paste it into
// a later prompt: a request for a summary, above all. This file finds such quotes, as
// runs of the original's words, and makes the same changes in them. A prompt may also
// share words with a result by chance, and isQuote tells the two apart.

const (
	// shortest is the length in bytes of the shortest text that is known by itself, and
	// unmistakable one that does not turn up by chance.
	shortest, unmistakable = 6, 24
	// manyWords in a row do not turn up by chance either.
	manyWords = 12
	// mostPlaces bounds the places kept for one pair of words, so that a search stays
	// linear. A quote is found by any pair in it that is rare.
	mostPlaces = 8
	// mostPrompts is enough messages to take in the task.
	mostPrompts = 8
)

// quotes knows what interceptors have hidden from the model.
type quotes struct {
	// waiting holds the rewrites that have not been needed yet, and places the rest:
	// where each pair of words stands in or beside a change.
	waiting []*rewrite
	places  map[pair][]place
	// prompts holds the first system and user messages of the rollout.
	prompts []*Mapping
}

type place struct {
	*rewrite
	word int
}

func (q *quotes) notePrompt(mp *Mapping) {
	isPrompt := mp.Role == trace.System || mp.Role == trace.User
	if isPrompt && len(q.prompts) < mostPrompts {
		q.prompts = append(q.prompts, mp)
	}
}

// note takes in a rewrite, which is of the result of call unless that is nil.
func (q *quotes) note(original, shown string, call *Call) {
	q.waiting = append(q.waiting, &rewrite{original: strings.TrimSpace(original), shown: strings.TrimSpace(shown), call: call})
}

// Setting is the request that a new message stands in.
type Setting struct {
	// Afresh is true if it goes on from no turn, and Tools if it offers any.
	Afresh, Tools bool
}

// HideQuotes rewrites a new prompt message that quotes what was hidden before.
func (c *Conversation) HideQuotes(mp *Mapping, in Setting) {
	q := &c.quotes
	if mp.Entry == nil || mp.Role == trace.Tool || len(q.waiting)+len(q.places) == 0 {
		return
	}
	for _, r := range q.waiting {
		q.index(r)
	}
	q.waiting = nil

	content := slices.Clone(mp.Entry.Message().Content)
	changed := false
	for i, part := range content {
		content[i].Text = q.hide(part.Text, in)
		changed = changed || content[i].Text != part.Text
	}
	if changed {
		mp.Entry = mp.Entry.withContent(content, false)
	}
}

func (q *quotes) index(r *rewrite) {
	r.compare()
	for _, c := range r.changes {
		for i := max(0, c.from-2); i < c.to; i++ {
			q.addPlace(r, i)
		}
	}
	if r.call == nil || r.secret {
		return
	}
	for _, secret := range r.secrets() {
		if !q.taskHolds(secret.original) {
			q.index(secret)
		}
	}
	// A harness that was told the rewrite quotes that, and it must stay as it is.
	if len(r.changes) > 0 && strings.Contains(r.shown, r.original) {
		q.addPlace(&rewrite{original: r.shown, call: r.call, words: splitWords(r.shown)}, 0)
	}
}

func (q *quotes) addPlace(r *rewrite, word int) {
	if q.places == nil {
		q.places = map[pair][]place{}
	}
	key := r.words.pairAt(word)
	if key[1] == "" && word > 0 {
		return // a last word is found with the one before it
	}
	places := q.places[key]
	if len(places) == mostPlaces {
		if places[0].rewrite == r {
			return // in a text that repeats itself, the first places give the longest runs
		}
		places = places[1:]
	}
	q.places[key] = append(places, place{r, word})
}

// run is n words of a prompt, from word at, that are a rewrite's from word from.
type run struct {
	*rewrite
	at, from, n int
}

func (r run) whole() bool { return r.n == len(r.words.words) }

// hide returns text with the model's version of each rewrite that it quotes.
func (q *quotes) hide(text string, in Setting) string {
	prompt := splitWords(text)
	aboutHistory := !in.Tools || q.quotesTask(text)
	var out strings.Builder
	copied, done := 0, 0
	// tried holds where each run ends, by how it lines up, so that none is followed twice.
	tried := map[place]int{}
	for at := 0; at < len(prompt.words); at++ {
		var best run
		for _, p := range slices.Concat(q.places[pair{prompt.words[at].plain}], q.places[prompt.pairAt(at)]) {
			alignment := place{p.rewrite, p.word - at}
			if at < tried[alignment] {
				continue
			}
			r := prompt.extend(run{p.rewrite, at, p.word, 0}, done)
			tried[alignment] = r.at + r.n
			if r.n >= best.n && prompt.isQuote(r, in.Afresh, aboutHistory) {
				best = r
			}
		}
		if best.n == 0 {
			continue
		}
		for _, e := range prompt.edits(best) {
			out.WriteString(text[copied:max(copied, e.start)])
			out.WriteString(e.text)
			copied = max(copied, e.end)
		}
		done = best.at + best.n
		at = done - 1
	}
	return out.String() + text[copied:]
}

// extend returns the longest run around r's start, going no further back than word
// first. It takes in a word at either end that the harness has cut in two.
func (l wordList) extend(r run, first int) run {
	mine, theirs := l.words, r.words.words
	for r.at+r.n < len(mine) && r.from+r.n < len(theirs) {
		got, want := mine[r.at+r.n].plain, theirs[r.from+r.n].plain
		if !strings.HasPrefix(want, got) {
			break
		}
		r.n++
		if got != want {
			if !cutMark.MatchString(l.text[mine[r.at+r.n-1].end:]) {
				r.n--
			}
			break
		}
	}
	for r.at > first && r.from > 0 && mine[r.at-1].plain == theirs[r.from-1].plain {
		r.at, r.from, r.n = r.at-1, r.from-1, r.n+1
	}
	return r
}

var (
	// cutMark matches what follows a text that was cut short.
	cutMark = regexp.MustCompile(`^(?:\\+n|[^\pL\pN]){0,8}?(?:\.\.\.|…|\[|<|\(trunc)`)
	// opensValue and endsValue match the two sides of a text that stands by itself.
	opensValue = regexp.MustCompile(`(?:^|[\n:>"']|\\n) *$`)
	endsValue  = regexp.MustCompile(`^ *(?:$|[\r\n<"']|\\+[n"])`)
)

// isQuote reports whether a run is there because the harness pasted the original.
func (l wordList) isQuote(r run, afresh, aboutHistory bool) bool {
	long := r.whole() && len(r.original) >= unmistakable
	start, end := l.words[r.at].start, l.words[r.at+r.n-1].end
	switch {
	case r.secret:
		return r.whole()
	case r.call == nil:
		// A prompt that comes again by itself is judged again.
		return long && afresh && r.n < len(l.words)
	case long:
		return true
	case !afresh:
		return false // the result is in its own place, so this is the task's next turn
	case r.n >= manyWords:
		return true
	case !aboutHistory:
		return false
	case r.whole() && r.n > 2:
		return true
	case r.whole():
		return opensValue.MatchString(l.text[max(0, start-16):start]) && endsValue.MatchString(l.text[end:])
	}
	return r.from == 0 && cutMark.MatchString(l.text[end:])
}

// edit puts text in place of a prompt's bytes from start to end.
type edit struct {
	start, end int
	text       string
}

// edits returns the changes of a rewrite that fall within a run.
func (l wordList) edits(r run) []edit {
	var all []edit
	first := sort.Search(len(r.changes), func(i int) bool { return r.changes[i].to > r.from })
	for _, c := range r.changes[first:] {
		from, to := max(c.from, r.from), min(c.to, r.from+r.n)
		if from >= to {
			break
		}
		e := edit{l.words[r.at+from-r.from].start, l.words[r.at+to-r.from-1].end, c.shown}
		if strings.HasSuffix(l.text[:e.start], c.before) {
			e.start -= len(c.before)
		}
		if strings.HasPrefix(l.text[e.end:], c.after) {
			e.end += len(c.after)
		}
		all = append(all, e)
	}
	return all
}

// opening matches as much of a prompt's start as any paste leaves unchanged.
var opening = regexp.MustCompile(`[^\s"'\\<>&][^\t\r\n"'\\<>&]{0,62}`)

// quotesTask reports whether text holds the opening of a prompt that the model has read.
func (q *quotes) quotesTask(text string) bool {
	return slices.ContainsFunc(q.prompts, func(mp *Mapping) bool {
		if mp.Role != trace.User || !mp.Seen || mp.Entry == nil {
			return false
		}
		start := opening.FindString(mp.Entry.AsSent().Text())
		return start != "" && strings.Contains(text, start)
	})
}

// taskHolds reports whether the model read text in the task's own prompts. It is then no secret.
func (q *quotes) taskHolds(text string) bool {
	return slices.ContainsFunc(q.prompts, func(mp *Mapping) bool {
		return mp.Seen && mp.Entry != nil && strings.Contains(mp.Entry.Message().Text(), text)
	})
}
