package conversation

import (
	"html"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// wordList is a text as its words: runs of letters and digits. A harness that pastes
// a text may escape, indent or wrap it, and its words stay the same.
type wordList struct {
	text  string
	words []word
}

// word is text[start:end], without its escapes.
type word struct {
	plain      string
	start, end int
}

// escape matches one character as JSON, Python, XML or HTML may write it.
var escape = regexp.MustCompile(`^(?:\\(?:u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2})|&#?\w{2,8};)`)

func splitWords(text string) wordList {
	list := wordList{text: text}
	var plain []byte
	start := 0
	for at := 0; at <= len(text); {
		r, size := nextCharacter(text[at:])
		switch {
		case unicode.IsLetter(r), unicode.IsDigit(r):
			plain = utf8.AppendRune(plain, r)
		case len(plain) > 0:
			list.words = append(list.words, word{string(plain), start, at})
			plain = plain[:0]
			fallthrough
		default:
			start = at + size
		}
		at += size
	}
	return list
}

// nextCharacter reads one character, escaped or not. The end of the text reads as a space.
func nextCharacter(text string) (r rune, size int) {
	if text == "" {
		return ' ', 1
	}
	if text[0] != '\\' && text[0] != '&' {
		return utf8.DecodeRuneInString(text)
	}
	// Each layer of escaping doubles the backslashes, so any number of them count as one.
	doubled := max(0, len(text)-len(strings.TrimLeft(text, `\`))-1)
	text = text[doubled:]
	escaped := escape.FindString(text)
	switch {
	case escaped != "" && text[0] == '&':
		r, _ = utf8.DecodeRuneInString(html.UnescapeString(escaped))
		return r, len(escaped)
	case escaped != "":
		code, _ := strconv.ParseInt(escaped[2:], 16, 32)
		return rune(code), doubled + len(escaped)
	case text[0] == '\\' && len(text) > 1 && strings.Contains("nrt", text[1:2]):
		return ' ', doubled + 2
	}
	return ' ', doubled + 1
}

func (l wordList) plain() []string {
	all := make([]string, len(l.words))
	for i, w := range l.words {
		all[i] = w.plain
	}
	return all
}

// span returns the text from word i up to, and without, word j.
func (l wordList) span(i, j int) string { return l.text[l.words[i].start:l.words[j-1].end] }

// gap is span with all that lies between those words and their neighbours.
func (l wordList) gap(i, j int) string {
	start, end := 0, len(l.text)
	if i > 0 {
		start = l.words[i-1].end
	}
	if j < len(l.words) {
		end = l.words[j].start
	}
	return l.text[start:end]
}

// pair is two words in a row. At the end of a text the second is empty.
type pair [2]string

func (l wordList) pairAt(i int) pair {
	if i+1 == len(l.words) {
		return pair{l.words[i].plain}
	}
	return pair{l.words[i].plain, l.words[i+1].plain}
}
