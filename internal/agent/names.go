package agent

import (
	"regexp"
	"slices"
)

// givenName is something that an agent names at random, such as a subagent.
type givenName struct {
	// given captures the name in the result of the call that made the thing.
	given *regexp.Regexp
	// after is a regular expression for what stands before each use of the name. It
	// is needed where the name alone is too short to be sure of.
	after string
}

// Renaming maps the names in a recorded rollout to those of the rollout that
// replays it. The model knows only the recorded ones. The zero value is empty.
type Renaming struct{ renames []rename }

type rename struct {
	// recorded captures what stands before the name, which stays.
	recorded *regexp.Regexp
	current  string
}

// Add makes current stand for recorded.
func (r *Renaming) Add(recorded, current string) {
	r.renames = append(r.renames, rename{regexp.MustCompile("()" + regexp.QuoteMeta(recorded)), current})
}

// Learn takes the names that a call gave out, from its recorded and its new result.
func (r *Renaming) Learn(p *Profile, recorded, replayed string) {
	for _, name := range p.givenNames {
		was := name.given.FindStringSubmatch(recorded)
		is := name.given.FindStringSubmatch(replayed)
		if was != nil && is != nil {
			use := regexp.MustCompile("(" + name.after + ")" + regexp.QuoteMeta(was[1]) + `\b`)
			r.renames = append(r.renames, rename{use, is[1]})
		}
	}
}

// Apply returns text with the current names in place of the recorded ones. It
// finds them all before it changes any, so that no name is changed twice.
func (r *Renaming) Apply(text string) string {
	type use struct {
		start, end int
		current    string
	}
	var uses []use
	for _, rename := range slices.Backward(r.renames) {
		for _, at := range rename.recorded.FindAllStringSubmatchIndex(text, -1) {
			uses = append(uses, use{start: at[3], end: at[1], current: rename.current})
		}
	}
	slices.SortStableFunc(uses, func(a, b use) int { return a.start - b.start })

	var out []byte
	copied := 0
	for _, u := range uses {
		if u.start >= copied {
			out = append(out, text[copied:u.start]...)
			out = append(out, u.current...)
			copied = u.end
		}
	}
	return string(out) + text[copied:]
}

// Alike reports whether two results differ in nothing but names and timings.
func (r *Renaming) Alike(p *Profile, recorded, replayed string) bool {
	recorded = r.Apply(recorded)
	if p.incidental == nil {
		return recorded == replayed
	}
	return p.incidental.ReplaceAllString(recorded, "") == p.incidental.ReplaceAllString(replayed, "")
}
