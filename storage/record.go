package storage

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"reflect"
	"sync"

	"github.com/interpose/interpose/trace"
)

// A record is what one commit adds to a rollout. Stored, it is a sequence of
// values, each a uvarint (length<<1 | shared) and that many bytes; the bytes of
// a shared value are the hash of a blob.
//
// The first value is a compressed block. Each node's packed tokens follow, as
// they would gain little from it, and then the pieces of each routing. The block holds
// values too: the outline as JSON, and then the bulky fields, which spares them JSON's escaping.
// They are the content of each node and of each waiting result, and the tools of
// each model call. A result that waited in an earlier record is not stored again
// when it becomes a node.
type record struct {
	Nodes      []trace.Node        `json:"nodes,omitempty"`
	ToolCalls  []trace.LedgerEntry `json:"tool_calls,omitempty"`
	ModelCalls []trace.ModelCall   `json:"model_calls,omitempty"`
	Receipts   []trace.Receipt     `json:"receipts,omitempty"`
	Files      []trace.FileStep    `json:"files,omitempty"`
}

// outline is a record without its bulky fields, and without what it repeats of earlier ones.
type outline struct {
	record
	Copies   []copyRun `json:"copies,omitempty"`
	Loans    []loan    `json:"loans,omitempty"`
	Routings []routing `json:"routings,omitempty"`
}

func (r *record) empty() bool {
	return len(r.Nodes)+len(r.ToolCalls)+len(r.ModelCalls)+len(r.Receipts)+len(r.Files) == 0
}

// The sizes from which a value becomes a blob. Prompts, tasks and tools usually
// repeat; anything else is looked up only if a repeat would be costly.
const (
	sharePrompt = 512
	shareOther  = 32 << 10
)

// The kinds of content part.
const (
	textPart = iota
	imagePart
	opaquePart
)

// waitingResults holds the content of each result in the ledger, by call ID, as
// of the last record.
type waitingResults map[string]trace.Content

func (w waitingResults) update(call trace.LedgerEntry) {
	if call.Result != nil && call.Node != nil {
		w[call.ID] = call.Result.Message.Content
	} else {
		delete(w, call.ID)
	}
}

// asWaiting stands for content that is in waitingResults. Any other content
// starts with its number of parts plus one.
const asWaiting = 0

// encoder writes the records of one rollout.
type encoder struct {
	// tools is the last list of tools: the next is nearly always the same.
	tools     []byte
	toolsHash blobHash
	waiting   waitingResults
	copies    latestCopies
	lenders   lenders

	buf   []byte
	blobs []blob
}

func newEncoder() *encoder {
	return &encoder{waiting: waitingResults{}, copies: latestCopies{}, lenders: lenders{}}
}

var scratch = sync.Pool{New: func() any { return new([]byte) }}

// encode returns r as stored, and the blobs that must be stored with it. It
// overwrites the elements of r's slices, but nothing that they point to.
func (e *encoder) encode(r *record) (data []byte, blobs []blob, err error) {
	buf := scratch.Get().(*[]byte)
	defer func() {
		*buf, e.buf, e.blobs = e.buf[:0], nil, nil
		scratch.Put(buf)
	}()
	e.buf = *buf
	o := &outline{record: *r}
	o.Copies, o.Nodes = e.copies.fold(r.Nodes)
	if err := e.moveTokens(o); err != nil {
		return nil, nil, err
	}
	tokensEnd := len(e.buf)
	e.moveBulk(&o.record)
	bulkEnd := len(e.buf)
	text, err := marshal(o)
	if err != nil {
		return nil, nil, err
	}
	e.buf = append(appendValue(e.buf, text), e.buf[tokensEnd:bulkEnd]...)
	plain := e.buf[bulkEnd:]
	if len(plain) > maxValue {
		return nil, nil, tooLarge(len(plain))
	}
	e.buf = compress(e.buf, plain)
	block := e.buf[bulkEnd+len(plain):]
	data = make([]byte, 0, binary.MaxVarintLen64+len(block)+tokensEnd)
	return append(appendValue(data, block), e.buf[:tokensEnd]...), e.blobs, nil
}

func (e *encoder) moveTokens(o *outline) error {
	for _, n := range o.Nodes {
		if n.Tokens == nil {
			putValue(e, "", shareOther)
			continue
		}
		loans, ownIDs := e.lenders.borrow(n.ID, n.Tokens.Prompt)
		o.Loans = append(o.Loans, loans...)
		own := *n.Tokens
		own.Prompt, own.Experts = ownIDs, nil
		packed, err := own.MarshalBinary()
		if err != nil {
			return fmt.Errorf("tokens of node %d: %w", n.ID, err)
		}
		putValue(e, packed, shareOther)
	}
	for i := range o.Nodes {
		n := &o.Nodes[i]
		if n.Tokens != nil && n.Tokens.Experts != nil {
			o.Routings = append(o.Routings, e.moveRouting(n.ID, n.Tokens.Experts))
		}
		n.Tokens = nil
	}
	return nil
}

func (e *encoder) moveBulk(r *record) {
	for i := range r.Nodes {
		m := &r.Nodes[i].Message
		if content, ok := e.waiting[m.ToolCallID]; ok && reflect.DeepEqual(content, m.Content) {
			e.buf, m.Content = append(e.buf, asWaiting), nil
		} else {
			e.moveContent(m)
		}
	}
	for i := range r.ToolCalls {
		call := &r.ToolCalls[i]
		if e.waiting.update(*call); call.Result != nil {
			call.Result = new(*call.Result)
			e.moveContent(&call.Result.Message)
		}
	}
	for i := range r.ModelCalls {
		call := &r.ModelCalls[i]
		if len(call.Tools) < sharePrompt {
			e.buf = appendValue(e.buf, call.Tools)
		} else {
			if !bytes.Equal(call.Tools, e.tools) {
				e.tools, e.toolsHash = call.Tools, e.share(call.Tools)
			}
			e.reference(e.toolsHash)
		}
		call.Tools = nil
	}
}

func (e *encoder) moveContent(m *trace.Message) {
	shareFrom := shareOther
	if m.Role == trace.System || m.Role == trace.User {
		shareFrom = sharePrompt
	}
	e.buf = binary.AppendUvarint(e.buf, uint64(len(m.Content))+1)
	for _, p := range m.Content {
		kind, body := byte(textPart), p.Text
		switch {
		case p.Opaque != nil:
			kind, body = opaquePart, string(p.Opaque)
		case p.ImageURL != "":
			kind, body = imagePart, p.ImageURL
		}
		e.buf = append(e.buf, kind)
		putValue(e, body, shareFrom)
		if kind == imagePart {
			e.buf = appendValue(e.buf, p.Detail)
		}
	}
	m.Content = nil
}

// putValue writes v, or from a size of shareFrom a reference to it.
func putValue[V ~string | ~[]byte](e *encoder, v V, shareFrom int) {
	if len(v) < shareFrom {
		e.buf = appendValue(e.buf, v)
		return
	}
	e.reference(e.share([]byte(v)))
}

// share has data stored as a blob. It keeps no reference to it.
func (e *encoder) share(data []byte) blobHash {
	b := newBlob(data)
	e.blobs = append(e.blobs, b)
	return b.hash
}

func (e *encoder) reference(hash blobHash) {
	e.buf = append(binary.AppendUvarint(e.buf, uint64(len(hash))<<1|1), hash[:]...)
}

func appendValue[V ~string | ~[]byte](buf []byte, v V) []byte {
	return append(binary.AppendUvarint(buf, uint64(len(v))<<1), v...)
}

// marshal leaves <, > and & alone, so that raw JSON comes back as it was given.
func marshal(v any) ([]byte, error) {
	var b bytes.Buffer
	enc := json.NewEncoder(&b)
	enc.SetEscapeHTML(false)
	err := enc.Encode(v)
	return bytes.TrimSuffix(b.Bytes(), []byte("\n")), err
}
