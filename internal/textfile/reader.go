package textfile

import (
	"bytes"
	"fmt"
	"io"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// NotText is the error for bytes that are not text. It is the number of their line.
type NotText int

func (line NotText) Error() string {
	return fmt.Sprintf("line %d is not UTF-8 text; save the file as UTF-8, or as UTF-16 with a byte order mark", int(line))
}

// NewReader decodes a stream of any length as [Decode] does.
func NewReader(r io.Reader) io.Reader { return transform.NewReader(r, decoder()) }

func decoder() transform.Transformer {
	return transform.Chain(unicode.BOMOverride(transform.Nop), &tidier{})
}

// tidier checks UTF-8, and makes "\n" of every line end. It also drops the byte
// order marks that joining files leaves at the starts of lines.
type tidier struct {
	lines int
	// last is the character before, or 0 at the start.
	last rune
}

func (t *tidier) Reset() { *t = tidier{} }

func (t *tidier) Transform(dst, src []byte, atEOF bool) (written, read int, err error) {
	for read < len(src) {
		if !atEOF && !utf8.FullRune(src[read:]) {
			return written, read, transform.ErrShortSrc
		}
		if len(dst)-written < utf8.UTFMax {
			return written, read, transform.ErrShortDst
		}
		char, size := utf8.DecodeRune(src[read:])
		invalid := char == utf8.RuneError && size == 1
		if invalid || char == 0 {
			return written, read, NotText(t.lines + 1)
		}
		atLineStart := t.last == 0 || t.last == '\n' || t.last == '\r'
		switch {
		case atLineStart && bytes.HasPrefix(src[read:], []byte(bom)):
			char = '\n' // the line has still not begun
		case char == '\n' && t.last == '\r':
		case char == '\n' || char == '\r':
			dst[written] = '\n'
			written++
			t.lines++
		default:
			written += utf8.EncodeRune(dst[written:], char)
		}
		t.last = char
		read += size
	}
	return written, read, nil
}
