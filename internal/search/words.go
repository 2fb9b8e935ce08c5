// Package search is the one rule by which text is found, in the index of a store and within a rollout.
//
// Text is read as words, without case or accents. All else only parts words. In a script
// that has no spaces, each character is a word. A query is phrases, and each must occur.
package search

import (
	"iter"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// word is one word of a text, folded, and the bytes of the text that spell it.
type word struct {
	folded     []byte // valid until the next word
	start, end int
}

var unspaced = []*unicode.RangeTable{
	unicode.Han, unicode.Hiragana, unicode.Katakana, unicode.Hangul, unicode.Thai, unicode.Lao, unicode.Khmer, unicode.Myanmar,
}

// colour is a terminal's code, whose last letter would join the word after it.
var colour = regexp.MustCompile(`^\x1b\[[0-9;?]{0,64}[A-Za-z]`)

func words(text string) iter.Seq[word] {
	return func(yield func(word) bool) {
		var w word
		alone := false // w is a character of a script without spaces
		for at := 0; at < len(text); {
			r, size := utf8.DecodeRuneInString(text[at:])
			if r == '\x1b' {
				size = max(size, len(colour.FindString(text[at:])))
			}
			isMark := r >= utf8.RuneSelf && unicode.IsMark(r)
			isLetter := unicode.IsLetter(r) || unicode.IsNumber(r)
			standsAlone := r >= utf8.RuneSelf && isLetter && unicode.In(r, unspaced...)
			if len(w.folded) > 0 && !isMark && (!isLetter || alone || standsAlone) {
				if !yield(w) {
					return
				}
				w.folded = w.folded[:0]
			}
			if len(w.folded) == 0 {
				w.start, alone = at, standsAlone
			}
			at += size
			if isLetter || isMark && len(w.folded) > 0 {
				w.folded, w.end = appendFolded(w.folded, r), at
			}
		}
		if len(w.folded) > 0 {
			yield(w)
		}
	}
}

// appendFolded adds a letter or a mark in lower case, without the accents of Latin, Greek and Cyrillic.
func appendFolded(b []byte, r rune) []byte {
	if r < utf8.RuneSelf {
		return append(b, byte(unicode.ToLower(r)))
	}
	for _, part := range norm.NFKD.String(string(r)) {
		isAccent := part >= 0x300 && part <= 0x36f
		if !isAccent && unicode.In(part, unicode.L, unicode.N, unicode.M) {
			b = utf8.AppendRune(b, unicode.ToLower(unicode.ToUpper(part)))
		}
	}
	return b
}

// Document returns the words of some texts, parted by spaces, for an index. No phrase can lead from one text into the next.
func Document(texts []string) string {
	var b strings.Builder
	for _, text := range texts {
		before := b.Len()
		for w := range words(text) {
			b.Write(w.folded)
			b.WriteByte(' ')
		}
		if b.Len() > before {
			b.WriteString("¶ ") // an index takes this for a word, and a query does not
		}
	}
	return b.String()
}

// Holds reports whether a short text has the query's words in a row. The first and the last may be parts of words.
func Holds(text, query string) bool {
	sought := strings.TrimSuffix(Document([]string{query}), " ¶ ")
	return sought != "" && strings.Contains(Document([]string{text}), sought)
}

// Phrase is words that must follow each other.
type Phrase struct {
	Words []string
	// Open lets the last word have any ending.
	Open bool
}

// Parse reads what a person typed. Each quoted part is a phrase, and so is each other run
// of characters without a space. A final * leaves it open.
func Parse(query string) (phrases []Phrase) {
	for i, part := range strings.Split(query, `"`) {
		terms := strings.Fields(part)
		if quoted := i%2 == 1; quoted {
			terms = []string{part}
		}
		for _, term := range terms {
			p := Phrase{Open: strings.HasSuffix(term, "*")}
			for w := range words(term) {
				p.Words = append(p.Words, string(w.folded))
			}
			if p.Words != nil {
				phrases = append(phrases, p)
			}
		}
	}
	return phrases
}

// In returns each occurrence of the phrase, as the text spells it.
func (p Phrase) In(text string) (spellings []string) {
	type attempt struct{ start, matched int }
	var attempts []attempt
	for w := range words(text) {
		going := attempts[:0]
		for _, a := range append(attempts, attempt{start: w.start}) {
			want, isLast := p.Words[a.matched], a.matched == len(p.Words)-1
			got := w.folded
			if isLast && p.Open {
				got = got[:min(len(got), len(want))]
			}
			switch {
			case string(got) != want:
			case isLast:
				spellings = append(spellings, text[a.start:w.end])
			default:
				going = append(going, attempt{a.start, a.matched + 1})
			}
		}
		attempts = going
	}
	return spellings
}
