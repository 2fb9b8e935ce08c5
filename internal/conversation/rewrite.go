package conversation

import (
	"regexp"
	"strings"
	"unicode"

	"github.com/aymanbagabas/go-udiff/lcs"
)

// rewrite is a text that an interceptor changed.
type rewrite struct {
	original, shown string
	// call is set if the text is its result.
	call *Call
	// secret is true if the text is one that was picked out of a result.
	secret bool

	// These are filled by compare.
	words   wordList
	changes []change
}

// change says that the model saw shown in place of the original's words from up to to.
// before and after are the punctuation that went with them.
type change struct {
	from, to             int
	shown, before, after string
}

// compare finds the changes. "key: SECRET-42" shown as "key: ***" has one, of two words.
func (r *rewrite) compare() {
	r.words = splitWords(r.original)
	after := splitWords(r.shown)
	if len(r.words.words) == 0 {
		return
	}
	for _, d := range anchored(differences(r.words.plain(), after.plain(), 0)) {
		hidden, shown := trimShared(r.words.gap(d.Start, d.End), after.gap(d.ReplStart, d.ReplEnd))
		c := change{from: d.Start, to: d.End, shown: shown}
		if before, after, found := strings.Cut(hidden, r.words.span(d.Start, d.End)); found {
			c.before, c.after = before, after
		}
		r.changes = append(r.changes, c)
	}
}

// differences is a diff of two lists. The library gives up after a hundred edits and
// leaves the rest as one, so what is large is compared again.
func differences(a, b []string, depth int) []lcs.Diff {
	const large, deepest = 20, 200
	var all []lcs.Diff
	for _, d := range lcs.DiffLines(a, b) {
		hidden, shown := a[d.Start:d.End], b[d.ReplStart:d.ReplEnd]
		noProgress := len(hidden) == len(a) && len(shown) == len(b)
		if min(len(hidden), len(shown)) < large || noProgress || depth == deepest {
			all = append(all, d)
			continue
		}
		for _, inner := range differences(hidden, shown, depth+1) {
			all = append(all, lcs.Diff{
				Start: d.Start + inner.Start, End: d.Start + inner.End,
				ReplStart: d.ReplStart + inner.ReplStart, ReplEnd: d.ReplStart + inner.ReplEnd,
			})
		}
	}
	return all
}

// anchored returns differences that each hide a word, and do not touch. Words that
// were only added go with a neighbour.
func anchored(diffs []lcs.Diff) []lcs.Diff {
	var all []lcs.Diff
	for _, d := range diffs {
		if d.Start == d.End && d.Start > 0 {
			d.Start--
			d.ReplStart--
		} else if d.Start == d.End {
			d.End++
			d.ReplEnd++
		}
		last := len(all) - 1
		if last >= 0 && d.Start <= all[last].End {
			all[last].End, all[last].ReplEnd = d.End, d.ReplEnd
		} else {
			all = append(all, d)
		}
	}
	return all
}

// trimShared removes the spaces and punctuation with which both texts start, or end.
func trimShared(a, b string) (string, string) {
	separator := func(c byte) bool {
		return c < unicode.MaxASCII && !unicode.IsLetter(rune(c)) && !unicode.IsDigit(rune(c))
	}
	for a != "" && b != "" && a[0] == b[0] && separator(a[0]) {
		a, b = a[1:], b[1:]
	}
	for a != "" && b != "" && a[len(a)-1] == b[len(b)-1] && separator(a[len(a)-1]) {
		a, b = a[:len(a)-1], b[:len(b)-1]
	}
	return a, b
}

// everyday matches a word that anyone might write, such as "postgres" or "Success".
var everyday = regexp.MustCompile(`^\pL\p{Ll}*$`)

// secrets returns the hidden stretches that are worth looking for by themselves,
// such as keys: those that have no spaces, and are no everyday word.
func (r *rewrite) secrets() []*rewrite {
	var all []*rewrite
	for _, c := range r.changes {
		hidden := c.before + r.words.span(c.from, c.to) + c.after
		distinct := len(hidden) >= shortest && !everyday.MatchString(r.words.span(c.from, c.to))
		if distinct && !strings.ContainsFunc(hidden, unicode.IsSpace) && !strings.Contains(c.shown, hidden) {
			all = append(all, &rewrite{original: hidden, shown: c.shown, call: r.call, secret: true})
		}
	}
	return all
}
