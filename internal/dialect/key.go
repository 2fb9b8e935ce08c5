package dialect

import (
	"encoding/binary"
	"math/rand/v2"
	"sync"
	"unicode"
	"unicode/utf8"

	"github.com/zeebo/xxh3"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// Digest is a 128-bit hash. It is seeded anew in each process, so that a policy
// cannot prepare a collision, and it means nothing to another process.
type Digest [16]byte

var seed = rand.Uint64()

func sum(b []byte) Digest { return xxh3.Hash128Seed(b, seed).Bytes() }

// fold returns the digest of two digests, in order.
func fold(a, b Digest) Digest {
	var both [32]byte
	copy(both[:], a[:])
	copy(both[16:], b[:])
	return sum(both[:])
}

// scratch lends buffers for what is hashed or copied at once.
var scratch = sync.Pool{New: func() any { return new([]byte) }}

// Key returns the identity of a message: what stays the same however a harness
// respells it. Text parts count as joined by [trace.Content.Text]. An assistant
// turn is its text without white space, and its calls' IDs, names and canonical
// arguments. A tool result is its content alone.
func Key(m *trace.Message) Digest {
	buf := scratch.Get().(*[]byte)
	defer scratch.Put(buf)
	b := field((*buf)[:0], string(m.Role))
	if m.Role != trace.Tool {
		b = field(b, m.Name)
	}
	// Valid text never holds a byte above 0xf4, so those can mark what is not text.
	for i, p := range m.Content {
		switch {
		case p.Opaque != nil:
			b = append(appendCanonical(append(b, 0xff), p.Opaque), 0xff)
		case p.ImageURL != "":
			b = field(field(append(b, 0xfe), p.ImageURL), p.Detail)
		case m.Role == trace.Assistant:
			b = appendWithoutSpace(b, p.Text)
		default:
			if i > 0 && m.Content[i-1].IsText() {
				b = append(b, '\n')
			}
			b = appendValid(b, p.Text)
		}
	}
	for _, c := range m.ToolCalls {
		b = field(field(append(b, 0xfd), c.ID), c.Name)
		b = inputOf(c.Arguments).AppendCanonical(b)
	}
	*buf = b
	return sum(b)
}

// Spelling tells apart assistant turns that have one [Key]. It holds hashes of the
// exact text, and of the reasoning.
type Spelling struct{ Text, Reasoning uint64 }

// SpellingOf returns the spelling of an assistant turn.
func SpellingOf(m *trace.Message) Spelling {
	return Spelling{xxh3.HashStringSeed(m.Text(), seed), xxh3.HashStringSeed(m.Reasoning, seed)}
}

func field(b []byte, s string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(s))), s...)
}

// appendValid appends s as it reads after a trip through JSON.
func appendValid(b []byte, s string) []byte {
	if !utf8.ValidString(s) {
		s = string([]rune(s))
	}
	return append(b, s...)
}

func appendWithoutSpace(b []byte, s string) []byte {
	for _, r := range s {
		if !unicode.IsSpace(r) {
			b = utf8.AppendRune(b, r)
		}
	}
	return b
}

func appendCanonical(b, raw []byte) []byte {
	if v, err := rawjson.ParseLastWins(raw); err == nil {
		return v.AppendCanonical(b)
	}
	return append(b, raw...)
}
