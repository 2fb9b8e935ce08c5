package storage

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/interpose/interpose/trace"
)

var errBadRecord = fmt.Errorf("a record is %w", errDamaged)

// decoder reads one record. After an error it returns only zero values.
type decoder struct {
	rest  []byte
	blobs *blobReader
	err   error
}

// history is what the records of a rollout refer back to.
type history struct {
	nodes   []trace.Node
	waiting waitingResults
}

// read decodes the rollout's next record.
func (h *history) read(data []byte, blobs *blobReader) (*record, error) {
	o, tokens, err := decodeTexts(data, blobs, h.waiting)
	if err != nil {
		return nil, err
	}
	if err := o.decodeTokens(tokens); err != nil {
		return nil, err
	}
	first := len(h.nodes)
	if h.nodes, err = unfold(h.nodes, o.Copies, o.Nodes); err != nil {
		return nil, err
	}
	o.Nodes = h.nodes[first:]
	return &o.record, repay(h.nodes, o.Loans)
}

// decodeTexts reads a record but for its tokens, which the decoder that it returns is
// at. It updates waiting, which the rollout's earlier records must have been through.
// Without them, a result that has waited comes back empty.
func decodeTexts(data []byte, blobs *blobReader, waiting waitingResults) (*outline, *decoder, error) {
	outer := &decoder{rest: data, blobs: blobs}
	plain, err := decompress(outer.value())
	d, o := decoder{rest: plain, blobs: blobs}, new(outline)
	if err != nil || json.Unmarshal(d.value(), o) != nil {
		return nil, nil, errBadRecord
	}
	for i := range o.Nodes {
		m := &o.Nodes[i].Message
		m.Content = d.content(waiting[m.ToolCallID])
	}
	for _, call := range o.ToolCalls {
		if call.Result != nil {
			call.Result.Message.Content = d.content(nil)
		}
		waiting.update(call)
	}
	for i := range o.ModelCalls {
		call := &o.ModelCalls[i]
		call.Tools = d.value()
		if string(call.Sampling) == "null" {
			call.Sampling = nil
		}
	}
	return o, outer, d.err
}

func (o *outline) decodeTokens(d *decoder) error {
	for i := range o.Nodes {
		n := &o.Nodes[i]
		packed := d.value()
		if packed == nil {
			continue
		}
		n.Tokens = new(trace.Tokens)
		if n.Tokens.UnmarshalBinary(packed) != nil {
			return errBadRecord
		}
	}
	for _, r := range o.Routings {
		i := slices.IndexFunc(o.Nodes, func(n trace.Node) bool { return n.ID == r.Node })
		if i < 0 || o.Nodes[i].Tokens == nil {
			return cmp.Or(d.err, errBadRecord)
		}
		o.Nodes[i].Tokens.Experts = d.routing(r)
	}
	return d.err
}

func (d *decoder) fail() { d.err = cmp.Or(d.err, errBadRecord) }

func (d *decoder) number() uint64 {
	if d.err != nil {
		return 0
	}
	v, size := binary.Uvarint(d.rest)
	if size <= 0 {
		d.err = errBadRecord
		return 0
	}
	d.rest = d.rest[size:]
	return v
}

// value returns nil for an empty value.
func (d *decoder) value() (v []byte) {
	head := d.number()
	size := head >> 1
	if size > uint64(len(d.rest)) {
		d.err = errBadRecord
	}
	if size == 0 || d.err != nil {
		return nil
	}
	v, d.rest = d.rest[:size:size], d.rest[size:]
	if head&1 == 1 {
		v, d.err = d.blobs.get(v)
	}
	return v
}

func (d *decoder) content(waiting trace.Content) (c trace.Content) {
	head := d.number()
	if head == asWaiting {
		return waiting
	}
	for parts := head - 1; parts > 0 && d.err == nil; parts-- {
		switch kind, body := d.number(), d.value(); kind {
		case imagePart:
			c = append(c, trace.Part{ImageURL: string(body), Detail: string(d.value())})
		case opaquePart:
			c = append(c, trace.Part{Opaque: body})
		default:
			c = append(c, trace.Part{Text: string(body)})
		}
	}
	return c
}
