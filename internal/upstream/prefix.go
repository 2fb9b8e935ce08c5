package upstream

import (
	"bytes"
	"encoding/json"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/zeebo/xxh3"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// Prefix is what is remembered of a sampled turn's token sequence, so that a
// later turn stores only what it adds. It never changes, and shares most of its
// memory with the Prefix of the turn before.
type Prefix struct {
	last *block
	routed
	// client is that of the model whose ids these are.
	client *Client

	// These are set for splicing, and where there is routing.
	messages int          // how many made the prompt
	context  xxh3.Uint128 // see contextHash

	// The rest is set only for splicing.
	parent   *Prefix
	tokens   *trace.Tokens // only the ids
	closed   bool          // the model itself ended the turn
	restored bool          // it may be from another model
}

// newPrefix returns the Prefix of a turn that answered out, whose prompt ends with the block given.
func (c *Client) newPrefix(prior *Prefix, prompt *block, t *trace.Tokens, out *dialect.Outbound, finishReason string) *Prefix {
	p := &Prefix{last: prompt.append(t.Completion), client: c}
	if c.cfg.Splice || t.Experts != nil {
		p.messages, p.context = len(out.Messages), contextHash(out, len(out.Messages))
	}
	if c.cfg.Splice {
		p.parent, p.tokens = prior, &trace.Tokens{Shared: t.Shared, Prompt: t.Prompt, Completion: t.Completion}
		p.closed = finishReason == "stop" || finishReason == "tool_calls"
	}
	return p
}

// Restore returns the Prefix of a turn of another rollout, so that a fork can go
// on from its very ids. prompt holds the wire messages before the turn. It
// returns nil if capture is off, or if t does not build on prior.
func (c *Client) Restore(prior *Prefix, t *trace.Tokens, call trace.ModelCall, prompt []string) *Prefix {
	var shared *block
	if prior != nil {
		shared = prior.last
	}
	for shared != nil && shared.count() > t.Shared {
		shared = shared.prev
	}
	out := &dialect.Outbound{Model: call.Model, Messages: prompt, Tools: call.Tools}
	if c.engine == nil || shared.count() != t.Shared || len(t.Completion) == 0 ||
		slices.Min(slices.Concat(t.Prompt, t.Completion)) < 0 || json.Unmarshal(call.Sampling, &out.Settings) != nil {
		return nil
	}
	p := c.newPrefix(prior, shared.append(t.Prompt), t, out, call.FinishReason)
	p.restored = true
	return p
}

// ids returns the whole sequence. p must be set for splicing.
func (p *Prefix) ids() []int32 {
	ids := make([]int32, p.last.count())
	for end := len(ids); end > 0; p = p.parent {
		if t := p.tokens; t.Shared < end {
			n := copy(ids[t.Shared:end], t.Prompt)
			copy(ids[t.Shared+n:end], t.Completion)
			end = t.Shared
		}
	}
	return ids
}

// blockSize is the most ids that are stored again because one beside them changed.
const blockSize = 256

// block stands for some ids of a sequence by a hash of their text in the
// sequence's compact JSON, "1,2,3". An engine returns the whole prompt with each
// reply, and hashing what is known of it costs a fiftieth of parsing it. The nil
// block is the empty sequence.
type block struct {
	prev     *block
	hash     xxh3.Uint128
	from, to int // in the text
	through  int // the ids up to here
}

// hashSeed keeps a policy from making two sequences look equal.
var hashSeed = rand.Uint64()

func (b *block) count() int {
	if b == nil {
		return 0
	}
	return b.through
}

// next returns where the text after b starts, past the comma.
func (b *block) next() int {
	if b == nil {
		return 0
	}
	return b.to + 1
}

// match returns the longest part of the sequence up to b that text starts with.
func (b *block) match(text []byte) *block {
	matched := b
	for ; b != nil; b = b.prev {
		whole := b.to == len(text) || b.to < len(text) && text[b.to] == ','
		if !whole || xxh3.Hash128Seed(text[b.from:b.to], hashSeed) != b.hash {
			matched = b.prev
		}
	}
	return matched
}

var errNotIDs = errors.New("not a list of token ids")

// extend appends the ids in text to the sequence up to b.
func (b *block) extend(text []byte) (*block, []int32, error) {
	ids := make([]int32, 0, bytes.Count(text, []byte{','})+1)
	if len(text) == 0 {
		return b, ids, nil
	}
	base, offset, from, id, digits := b.count(), b.next(), 0, 0, 0
	for i := 0; i <= len(text); i++ {
		if i < len(text) && text[i] != ',' {
			digit := text[i] - '0'
			if id, digits = 10*id+int(digit), digits+1; digit > 9 || id > math.MaxInt32 {
				return nil, nil, errNotIDs
			}
			continue
		}
		if digits == 0 {
			return nil, nil, errNotIDs
		}
		ids, id, digits = append(ids, int32(id)), 0, 0
		if len(ids)%blockSize == 0 || i == len(text) {
			b = &block{b, xxh3.Hash128Seed(text[from:i], hashSeed), offset + from, offset + i, base + len(ids)}
			from = i + 1
		}
	}
	return b, ids, nil
}

// append is extend for ids that are parsed already.
func (b *block) append(ids []int32) *block {
	list := formatIDs(ids)
	b, _, _ = b.extend(list[1 : len(list)-1]) // our own text is well formed
	return b
}

// sequence is a list of ids, of which only those after a known start are held.
type sequence struct {
	last   *block
	shared int
	rest   []int32
}

// readIDs reads a JSON list of ids that may start with the sequence up to known.
func readIDs(list []byte, known *block) (sequence, error) {
	if bytes.IndexByte(list, ' ') >= 0 || bytes.IndexByte(list, '\n') >= 0 {
		var compact bytes.Buffer
		if json.Compact(&compact, list) != nil {
			return sequence{}, errNotIDs
		}
		list = compact.Bytes()
	}
	if len(list) < 2 || list[0] != '[' || list[len(list)-1] != ']' {
		return sequence{}, errNotIDs
	}
	text := list[1 : len(list)-1]
	known = known.match(text)
	last, rest, err := known.extend(text[min(known.next(), len(text)):])
	return sequence{last, known.count(), rest}, err
}

// parseIDs reads a JSON list of at least one id.
func parseIDs(list []byte) ([]int32, error) {
	s, err := readIDs(list, nil)
	if len(s.rest) == 0 {
		return nil, errNotIDs
	}
	return s.rest, err
}

// formatIDs returns ids as a compact JSON list.
func formatIDs(ids []int32) []byte {
	list := append(make([]byte, 0, 7*len(ids)+2), '[')
	for i, id := range ids {
		if i > 0 {
			list = append(list, ',')
		}
		list = strconv.AppendInt(list, int64(id), 10)
	}
	return append(list, ']')
}
