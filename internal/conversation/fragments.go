package conversation

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/aymanbagabas/go-udiff/lcs"
)

// Lengths of fragments, in bytes.
const (
	// shortest is the least that is looked for within a longer word.
	shortest = 6
	// unmistakable is so long that it does not turn up by chance.
	unmistakable = 24
)

// fragment is a stretch of a rewrite's original, and what the model saw in its place.
type fragment struct {
	of            *rewrite
	hidden, shown string
	// whole is true if it is all of the original.
	whole bool
	// telling is true if a prompt that holds it must be quoting the original. The
	// others are replaced only where something else shows that.
	telling bool
}

var (
	word = regexp.MustCompile(`[\pL\pN_]+(?:[-./+@][\pL\pN_]+)*`)
	// piece matches text that a harness would paste as it is, whether into JSON, XML or
	// Python's repr. It is short, so that a paste which starts in mid-text holds whole ones.
	piece = regexp.MustCompile(`[^\s"'\\<>&](?:[^\t\r\n"'\\<>&]{0,62}[^\s"'\\<>&]+)?`)
	// everyday matches words that anyone might write, such as "Success".
	everyday = regexp.MustCompile(`^\pL[\p{Ll} .!]*$`)
)

// fragments returns what a prompt may hold if it quotes the original. For the result
// "key: SECRET-42" shown as "key: ***", that is the whole of it, and "SECRET-42".
func (r *rewrite) fragments() []fragment {
	original, shown := strings.TrimSpace(r.original), strings.TrimSpace(r.shown)
	if original == "" || original == shown {
		return nil
	}
	var all []fragment
	if r.call != nil {
		all = differences(original, shown)
	}
	whole := fragment{hidden: original, shown: shown, whole: true, telling: len(original) >= unmistakable}
	for _, f := range all {
		whole.telling = whole.telling || f.telling
	}
	all = append(all, whole)
	if strings.Contains(shown, original) { // a quote of what was shown must stay as it is
		all = append(all, fragment{hidden: shown, shown: shown, whole: true, telling: true})
	}

	for i := range all {
		all[i].of = r
		for _, quote := range []func(string) string{strconv.Quote, strconv.QuoteToASCII} {
			escaped := all[i]
			escaped.hidden, escaped.shown = inside(quote(escaped.hidden)), inside(quote(escaped.shown))
			if escaped.hidden != all[i].hidden {
				all = append(all, escaped)
			}
		}
	}
	return all
}

func inside(quoted string) string { return quoted[1 : len(quoted)-1] }

// differences returns the fragments of original that shown lacks.
func differences(original, shown string) []fragment {
	before, after := splitWords(original), splitWords(shown)
	var all []fragment
	for _, d := range lcs.DiffLines(before.words, after.words) {
		if d.Start == d.End {
			continue // nothing was hidden here
		}
		hidden, replacement := trimShared(before.between(d.Start-1, d.End), after.between(d.ReplStart-1, d.ReplEnd))
		// Something as short as "42" is known by the word before it.
		if len(hidden) < shortest && d.Start > 0 && d.ReplStart > 0 {
			wider := before.from(d.Start-1, d.End)
			if firstPiece(wider) == wider {
				hidden, replacement = wider, strings.TrimSuffix(wider, before.from(d.Start, d.End))+replacement
			}
		}
		pickedOut := d.End-d.Start < len(before.words)
		all = append(all, pieces(hidden, replacement, pickedOut)...)
	}
	return all
}

// pieces breaks one hidden stretch up. Its first piece stands for all of replacement.
// pickedOut says that the interceptor kept other words of the result.
func pieces(hidden, replacement string, pickedOut bool) []fragment {
	texts := piece.FindAllString(hidden, -1)
	if len(texts) == 1 {
		text := texts[0]
		distinct := pickedOut || !everyday.MatchString(text) || len(text) >= unmistakable
		return []fragment{{hidden: text, shown: replacement, telling: distinct && len(text) >= shortest}}
	}
	var all []fragment
	for _, text := range texts {
		if len(text) >= shortest {
			all = append(all, fragment{hidden: text, shown: replacement, telling: len(text) >= unmistakable})
			replacement = ""
		}
	}
	return all
}

// firstPiece returns the first piece of text, or "".
func firstPiece(text string) string { return piece.FindString(text) }

// lengthIn returns how much of the fragment text starts with, or 0. A long piece
// counts also where the harness has cut it short.
func (f *fragment) lengthIn(text string) int {
	if strings.HasPrefix(text, f.hidden) {
		return len(f.hidden)
	}
	if f.whole {
		return 0
	}
	n := 0
	for n < min(len(text), len(f.hidden)) && text[n] == f.hidden[n] {
		n++
	}
	if n < unmistakable {
		return 0
	}
	return len(strings.ToValidUTF8(text[:n], ""))
}

// wordList is a text with the places of its words.
type wordList struct {
	text   string
	words  []string
	places [][]int
}

func splitWords(text string) wordList {
	list := wordList{text: text, places: word.FindAllStringIndex(text, -1)}
	for _, at := range list.places {
		list.words = append(list.words, text[at[0]:at[1]])
	}
	return list
}

// between returns the text after word i and before word j, either of which may be past an end.
func (l wordList) between(i, j int) string {
	start, end := 0, len(l.text)
	if i >= 0 {
		start = l.places[i][1]
	}
	if j < len(l.places) {
		end = l.places[j][0]
	}
	return l.text[start:end]
}

// from returns the text of the words from i up to, and without, j.
func (l wordList) from(i, j int) string { return l.text[l.places[i][0]:l.places[j-1][1]] }

// trimShared removes the spaces and punctuation with which both texts start, or end.
func trimShared(a, b string) (string, string) {
	for a != "" && b != "" && a[0] == b[0] && !inWord(a[0]) {
		a, b = a[1:], b[1:]
	}
	for a != "" && b != "" && a[len(a)-1] == b[len(b)-1] && !inWord(a[len(a)-1]) {
		a, b = a[:len(a)-1], b[:len(b)-1]
	}
	return a, b
}

// inWord reports whether a byte may be part of a word.
func inWord(b byte) bool {
	switch {
	case 'a' <= b && b <= 'z', 'A' <= b && b <= 'Z', '0' <= b && b <= '9':
		return true
	}
	return b == '_' || b >= 0x80
}

// startsWord reports whether no word runs into text[at:]. An escape such as \n is none.
func startsWord(text string, at int) bool {
	if at == 0 || !inWord(text[at-1]) {
		return true
	}
	return at > 1 && text[at-2] == '\\'
}

func endsWord(text string, at int) bool { return at == len(text) || !inWord(text[at]) }
