package storage

import (
	"crypto/sha256"
	"fmt"
	"hash"
	"maps"
	"slices"

	"github.com/interpose/interpose/trace"
)

// tally is what must be remembered of a rollout's records in order to check the
// next one, keep the summary up to date and seal.
type tally struct {
	nodes         int
	turns         int
	usage         trace.Usage
	modelVersion  string
	interventions map[string]int
	// calls gives each call its place in the ledger. Only those that the seal
	// would change are kept whole.
	calls     map[string]int
	unsettled map[int]trace.LedgerEntry
	log       hash.Hash // of the records as stored
}

func newTally() *tally {
	return &tally{
		interventions: map[string]int{}, calls: map[string]int{},
		unsettled: map[int]trace.LedgerEntry{}, log: sha256.New(),
	}
}

// add refuses a record that would make the graph unreadable.
func (t *tally) add(r *record) error {
	for _, n := range r.Nodes {
		if n.ID != t.nodes {
			return fmt.Errorf("node %d was written where node %d was due", n.ID, t.nodes)
		}
		if err := t.known(n.Parent, n.Replaces, n.CopyOf); err != nil {
			return fmt.Errorf("node %d: %w", n.ID, err)
		}
		t.nodes++
		if n.Sampled {
			t.turns++
		}
	}
	for _, call := range r.ToolCalls {
		if err := t.known(call.Node); err != nil {
			return fmt.Errorf("tool call %q: %w", call.ID, err)
		}
		place, ok := t.calls[call.ID]
		if !ok {
			place = len(t.calls)
			t.calls[call.ID] = place
		}
		if call.Outcome == trace.Pending || call.Result != nil && call.Node != nil {
			t.unsettled[place] = call
		} else {
			delete(t.unsettled, place)
		}
	}
	for _, call := range r.ModelCalls {
		if err := t.known(call.Node); err != nil {
			return fmt.Errorf("model call: %w", err)
		}
		t.usage.PromptTokens += call.Usage.PromptTokens
		t.usage.CompletionTokens += call.Usage.CompletionTokens
		t.usage.CachedTokens += call.Usage.CachedTokens
		t.usage.ReasoningTokens += call.Usage.ReasoningTokens
		if call.Node != nil {
			t.modelVersion = call.ModelVersion
		}
	}
	for _, receipt := range r.Receipts {
		if err := t.known(receipt.Node); err != nil {
			return fmt.Errorf("receipt of %s: %w", receipt.Interceptor, err)
		}
		if intervened(receipt) {
			t.interventions[receipt.Interceptor]++
		}
	}
	return nil
}

func intervened(r trace.Receipt) bool { return r.Decision != "allow" }

func (t *tally) known(ids ...*int) error {
	for _, id := range ids {
		if id != nil && (*id < 0 || *id >= t.nodes) {
			return fmt.Errorf("names node %d, which has not been written", *id)
		}
	}
	return nil
}

// settlement returns the change that closes the ledger.
func (t *tally) settlement() (c Change) {
	for _, place := range slices.Sorted(maps.Keys(t.unsettled)) {
		c.ToolCalls = append(c.ToolCalls, t.unsettled[place])
	}
	c.Nodes = settle(c.ToolCalls, t.nodes)
	return c
}

// replay decodes a rollout's records in order, and passes each to visit if that is not nil.
func replay(blobs *blobReader, stored [][]byte, visit func(*record)) (*tally, []trace.Node, error) {
	t, past := newTally(), history{nodes: []trace.Node{}, waiting: waitingResults{}}
	for _, data := range stored {
		r, err := past.read(data, blobs)
		if err != nil {
			return nil, nil, err
		}
		if err := t.add(r); err != nil {
			return nil, nil, fmt.Errorf("%w: %w", errBadRecord, err)
		}
		t.log.Write(data)
		if visit != nil {
			visit(r)
		}
	}
	return t, past.nodes, nil
}

func storedRecords(q querier, rollout int64) ([][]byte, error) {
	return column[[]byte](q, `SELECT data FROM records WHERE rollout = ? ORDER BY n`, rollout)
}
