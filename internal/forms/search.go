package forms

import (
	"slices"
	"strings"
)

// Search looks for the forms in which a server takes a request that it has refused.
//
// It tries one form at a time, first those that the refusal's words ask for. If the
// refusal then changes, the form has mended something and is kept. If no form helps
// alone, it tries them together, since a server may have one wording for every fault.
type Search struct {
	request Request
	// known is what the server was known to want, kept adds what has helped, and
	// trying is what the latest try was in.
	known, kept, trying Set
	// refusal is the one that kept met, and useless holds the forms that did not change it.
	refusal string
	useless Set
	// helped holds every form that was ever kept, and is not tried again.
	helped Set
	// together holds the useless forms that have been tried at once. It grows by one each time.
	together Set
	// over is true if no form helped with the refusal that began the search, which is first.
	over  bool
	first string
}

// NewSearch returns the search for a request that is first sent in the known forms.
func NewSearch(r Request, known Set) *Search {
	return &Search{request: r, known: known, kept: known, trying: known}
}

// Forms returns those that the request is to be sent in now.
func (s *Search) Forms() Set { return s.trying }

// Begun reports whether a form is being tried.
func (s *Search) Begun() bool { return s.trying != s.known }

// Refusal is what a server said to a request.
type Refusal struct {
	Text string
	// OfSample is true if the words are also those for a sample that could not be parsed.
	OfSample bool
}

// Next takes the refusal of the latest try, and reports whether there is another to
// make. If not, [Search.Forms] are the known ones again.
func (s *Search) Next(r Refusal) bool {
	if r.OfSample { // the request was taken, unless it is old arguments that were not parsed
		return s.nextForArguments(r.Text)
	}
	if s.over && r.Text == s.first {
		return false
	}
	if !s.Begun() {
		*s = *NewSearch(s.request, s.known)
		s.first = r.Text
	}
	if r.Text != s.refusal {
		s.kept, s.refusal, s.useless, s.together = s.trying, r.Text, 0, 0
		s.helped |= s.trying
	}
	s.useless |= s.trying &^ s.kept

	for _, hinted := range []bool{true, false} {
		for i, f := range all {
			untried := !(s.useless | s.helped).has(i)
			worthTrying := f.ofMistakes
			if hinted {
				worthTrying = f.hint.MatchString(r.Text)
			}
			if untried && worthTrying && s.changes(s.kept, i) {
				s.trying = s.kept.with(i)
				return true
			}
		}
	}
	for i := range all {
		if !s.useless.has(i) || s.together.has(i) {
			continue
		}
		s.together |= 1 << i
		if s.together != 1<<i { // that one has been tried alone
			s.trying = s.kept.Union(s.together)
			return true
		}
	}
	s.trying, s.over = s.known, true
	return false
}

func (s *Search) nextForArguments(refusal string) bool {
	for i := range all {
		if forArguments.has(i) && strings.Contains(refusal, "arguments") && s.changes(s.trying, i) {
			s.trying = s.trying.with(i)
			return true
		}
	}
	return false
}

// changes reports whether form i makes a difference to the request in these forms.
func (s *Search) changes(set Set, i int) bool {
	return !slices.Equal(s.request.In(set).Messages, s.request.In(set.with(i)).Messages)
}
