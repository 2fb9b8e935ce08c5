package storage

import (
	"encoding/binary"
	"iter"
	"math/rand/v2"

	"github.com/zeebo/xxh3"

	"github.com/interpose/interpose/trace"
)

// After a change early in a conversation, the next prompt shares no start with the one
// before, though nearly all of its ids stand somewhere in earlier prompts. Those are
// stored as loans.

// A loan says that Count ids of the Prompt of a node, from its position At, are those of
// the Prompt of the node From, from its position Start.
type loan struct {
	Node  int `json:"node"`
	At    int `json:"at"`
	From  int `json:"from"`
	Start int `json:"start"`
	Count int `json:"count"`
}

// Prompts are compared in stretches of about a hundred ids.
const (
	minStretch = 32
	maxStretch = 512
)

// stretches yields where each stretch of ids starts and ends. It cuts where the last
// four ids say so, and so finds the same cuts in the same text at any position.
func stretches(ids []int32) iter.Seq2[int, int] {
	const mixer = 0x9e3779b97f4a7c15
	return func(yield func(int, int) bool) {
		var lastFour uint64
		start := 0
		for i, id := range ids {
			lastFour = lastFour<<16 | uint64(uint16(id))
			end := i + 1
			oneIn64 := lastFour*mixer>>58 == 0
			cuts := oneIn64 && end-start >= minStretch
			if !cuts && end-start < maxStretch && end < len(ids) {
				continue
			}
			if !yield(start, end) {
				return
			}
			start = end
		}
	}
}

// lenders knows where each stretch of a rollout's prompts last stood, by its hash.
type lenders map[xxh3.Uint128]stretchPlace

type stretchPlace struct{ node, start int32 }

// stretchSeed keeps a policy from making two stretches look equal.
var stretchSeed = rand.Uint64()

// borrow returns the loans that a node's prompt can take, and its other ids.
func (l lenders) borrow(node int, prompt []int32) (loans []loan, own []int32) {
	type found struct {
		hash xxh3.Uint128
		at   int
	}
	var all []found
	var text []byte
	for start, end := range stretches(prompt) {
		ids := prompt[start:end]
		if len(ids) < minStretch {
			own = append(own, ids...)
			continue
		}
		text, _ = binary.Append(text[:0], binary.LittleEndian, ids) // it takes any []int32
		hash := xxh3.Hash128Seed(text, stretchSeed)
		all = append(all, found{hash, start})

		place, known := l[hash]
		next := loan{Node: node, At: start, From: int(place.node), Start: int(place.start), Count: len(ids)}
		switch {
		case !known:
			own = append(own, ids...)
		case len(loans) > 0 && loans[len(loans)-1].goesOnWith(next):
			loans[len(loans)-1].Count += next.Count
		default:
			loans = append(loans, next)
		}
	}
	// The next prompt is most like this one, so that one loan will cover many stretches.
	for _, f := range all {
		l[f.hash] = stretchPlace{int32(node), int32(f.at)}
	}
	return loans, own
}

func (l loan) goesOnWith(next loan) bool {
	return next.From == l.From && next.At == l.At+l.Count && next.Start == l.Start+l.Count
}

// repay puts the borrowed ids back into the prompts of nodes.
func repay(nodes []trace.Node, loans []loan) error {
	hasTokens := func(node int) bool { return node >= 0 && node < len(nodes) && nodes[node].Tokens != nil }
	for len(loans) > 0 {
		node := loans[0].Node
		if !hasTokens(node) {
			return errBadRecord
		}
		var whole []int32
		own := nodes[node].Tokens.Prompt
		for ; len(loans) > 0 && loans[0].Node == node; loans = loans[1:] {
			l := loans[0]
			before := l.At - len(whole)
			if l.From >= node || !hasTokens(l.From) || before < 0 || before > len(own) || l.At > maxValue/4 {
				return errBadRecord
			}
			lent := nodes[l.From].Tokens.Prompt
			if l.Start < 0 || l.Count < 0 || l.Count > len(lent)-l.Start {
				return errBadRecord
			}
			whole = append(whole, own[:before]...)
			whole = append(whole, lent[l.Start:l.Start+l.Count]...)
			own = own[before:]
		}
		nodes[node].Tokens.Prompt = append(whole, own...)
	}
	return nil
}
