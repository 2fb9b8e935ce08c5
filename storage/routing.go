package storage

import (
	"slices"
	"sync"

	"github.com/interpose/interpose/trace"
)

// routing describes the expert routing of a node. That can be a hundred megabytes, so
// it is stored in pieces, each a value of its own.
type routing struct {
	Node   int   `json:"node"`
	Start  int   `json:"start"`
	Shape  []int `json:"shape"`
	Pieces int   `json:"pieces"`
}

// pieceSize is the most bytes of [trace.Experts.Data] in one piece.
const pieceSize = 1 << 20

// A piece starts with one of these.
const (
	widePiece   = 2 // the data as it is
	narrowPiece = 1 // only the low byte of each number, which is all that most models need
)

var pieceBuffers = sync.Pool{New: func() any { return new([]byte) }}

func (e *encoder) moveRouting(node int, experts *trace.Experts) routing {
	r := routing{Node: node, Start: experts.Start, Shape: experts.Shape}
	piece := pieceBuffers.Get().(*[]byte)
	defer pieceBuffers.Put(piece)
	for data := range slices.Chunk(experts.Data, pieceSize) {
		*piece = appendPiece((*piece)[:0], data)
		putValue(e, *piece, shareOther)
		r.Pieces++
	}
	return r
}

func appendPiece(piece, data []byte) []byte {
	narrow := slices.Grow(piece, 1+len(data)/2)[:1+len(data)/2]
	narrow[0] = narrowPiece
	var high byte
	for i := range len(data) / 2 {
		narrow[1+i] = data[2*i]
		high |= data[2*i+1]
	}
	if high == 0 && len(data)%2 == 0 {
		return narrow
	}
	return append(append(piece, widePiece), data...)
}

func (d *decoder) routing(r routing) *trace.Experts {
	var pieces [][]byte
	size := 0
	for len(pieces) < r.Pieces && d.err == nil {
		piece := d.value()
		if len(piece) == 0 || piece[0] != narrowPiece && piece[0] != widePiece {
			d.fail()
			return nil
		}
		pieces = append(pieces, piece)
		size += (len(piece) - 1) * 2 / int(piece[0])
	}
	data := make([]byte, size)
	rest := data
	for _, piece := range pieces {
		if piece[0] == widePiece {
			rest = rest[copy(rest, piece[1:]):]
			continue
		}
		for i, low := range piece[1:] {
			rest[2*i] = low
		}
		rest = rest[2*(len(piece)-1):]
	}
	return &trace.Experts{Start: r.Start, Shape: r.Shape, Data: data}
}
