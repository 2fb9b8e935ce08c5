package storage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

const (
	// healthyFor is how long a write that succeeded vouches for the store.
	healthyFor = time.Second
	// stalledAfter is how long a probe may queue behind other writes before the store counts as hung.
	stalledAfter = 30 * time.Second
	// probeSize is what a store that was full must take to count as well again.
	probeSize = 256 << 10
)

// health follows whether a store takes writes.
type health struct {
	mu sync.Mutex
	// written is when a write last succeeded, and fault is why one has failed since.
	written time.Time
	fault   error
	// probed is set while a probe runs, and is closed after it.
	probed     chan struct{}
	probeBegan time.Time
}

// note takes in the outcome of a write. An error that is the write's own, such as an
// ID that is taken, says nothing of the store.
func (h *health) note(err error) {
	ofStore := []int{codeBusy, codeReadOnly, codeIO, codeCorrupt, codeFull, codeCannotOpen, codeNotADB}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err == nil {
		h.written, h.fault = time.Now(), nil
	} else if errors.Is(err, errClosed) || slices.Contains(ofStore, sqliteCode(err)) {
		h.fault = err
	}
}

// Writable returns why the store takes no writes, or nil if it does. Unless a write
// has just succeeded, it tries one, and waits for that until ctx is done. To be busy is no fault.
func (s *Store) Writable(ctx context.Context) error {
	if s.writer == nil {
		return errReadOnly
	}
	h := &s.health
	h.mu.Lock()
	if h.fault == nil && time.Since(h.written) < healthyFor {
		h.mu.Unlock()
		return nil
	}
	if h.probed == nil {
		h.probed, h.probeBegan = make(chan struct{}), time.Now()
		go s.probe(h.fault != nil)
	}
	probed := h.probed
	h.mu.Unlock()

	select {
	case <-probed:
	case <-ctx.Done():
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.probed != probed:
	case s.writer.lockedOut.Load():
		return errors.New("a write is held up, as it is when another program has a write transaction open on the store")
	case time.Since(h.probeBegan) > stalledAfter:
		return fmt.Errorf("a write has been waiting for over %s; is the disk hung?", stalledAfter)
	}
	return h.fault
}

// probe takes the write lock. After a fault it also needs room, which it takes as an
// owner that has no rollouts. If it is cut short, the next Open removes that.
func (s *Store) probe(afterFault bool) {
	err := s.write(func(tx *writeTx) error {
		if !afterFault {
			return nil
		}
		return tx.exec(`INSERT OR REPLACE INTO owners (id, pid) VALUES ('probe', randomblob(?))`, probeSize)
	})
	if err == nil && afterFault {
		_ = s.write(func(tx *writeTx) error { return tx.exec(`DELETE FROM owners WHERE id = 'probe'`) }) // write notes the error
	}
	s.health.mu.Lock()
	defer s.health.mu.Unlock()
	close(s.health.probed)
	s.health.probed = nil
}
