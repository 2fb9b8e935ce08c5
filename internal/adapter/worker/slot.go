package worker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/ending"
)

// slot is what a worker knows of one rollout.
type slot struct {
	rollout *interception.Rollout
	// sending keeps the slot's lines in order, and guards sent. It is taken before the worker's lock.
	sending sync.Mutex
	sent    envelope.Sent

	seat *seat // nil before its first event
	// conn is the peer that knows the rollout, under number, or nil.
	conn   *conn
	number int64
	// open counts its events that conn has not answered.
	open int
	// state is the last that a peer gave, and is what the next peer starts from.
	state json.RawMessage
}

func (w *Worker) slot(r *interception.Rollout) *slot {
	s, ok := r.State.Load(w)
	if !ok {
		s, _ = r.State.LoadOrStore(w, &slot{rollout: r})
	}
	return s.(*slot)
}

// peerFor returns the peer for a rollout's next event. A rollout stays in its
// seat, and leaves a peer only with all of its state.
func (w *Worker) peerFor(s *slot, alone *trial) (*conn, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ctx.Err() != nil {
		return nil, ending.Bystander(context.Cause(w.ctx))
	}
	if s.seat == nil {
		s.seat = slices.MinFunc(w.seats, func(a, b *seat) int { return cmp.Compare(a.rollouts, b.rollouts) })
		s.seat.rollouts++
		context.AfterFunc(s.rollout.Context(), func() { w.Release(s.rollout) })
	}
	unanswered := s.conn != nil && s.open > 0 // a late answer may still change the state
	switch {
	case s.pinned() && s.conn.ended:
		return nil, s.lost()
	case s.pinned() || unanswered:
		return s.conn, nil
	case alone != nil:
		return alone.seat.occupant(), nil
	}
	return s.seat.occupant(), nil
}

// pinned reports whether the rollout has state that only its peer holds.
func (s *slot) pinned() bool { return s.conn != nil && s.conn.pinned[s] }

// lost is the error of every event of a rollout whose state has gone with its peer.
func (s *slot) lost() error {
	err := fmt.Errorf("the rollout's state was lost: %w", context.Cause(s.conn.ctx))
	if s.conn.culprit == s {
		return err
	}
	return ending.Bystander(err)
}

// keep notes what an answer of the slot's peer says of the rollout's state.
func (s *slot) keep(answer *envelope.Answer) {
	if answer.State != nil {
		s.state = answer.State
	}
	if answer.Stateful {
		s.conn.pinned[s] = true
	} else {
		delete(s.conn.pinned, s)
	}
}

// leave has the slot's peer, if any, forget the rollout.
func (s *slot) leave() {
	c := s.conn
	if c == nil {
		return
	}
	s.conn = nil
	c.notify(map[string]any{"release": s.number})
	delete(c.pinned, s)
	c.endIfDone()
}

// Release has the worker forget a rollout. The seal does so by itself.
func (w *Worker) Release(r *interception.Rollout) {
	s := w.slot(r)
	s.sending.Lock()
	defer s.sending.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	s.leave()
	if s.seat != nil {
		s.seat.rollouts--
	}
	s.seat, s.state, s.sent = nil, nil, nil
}

// errPinned says why [Worker.State] has nothing to give.
var errPinned = errors.New("it is over 256 KiB, or holds something that cannot be copied, such as a lock or an open file")

// State returns what the peer last gave to be kept for a rollout, or nil. It fails if the peer holds more than that.
func (w *Worker) State(r *interception.Rollout) (json.RawMessage, error) {
	s := w.slot(r)
	w.mu.Lock()
	defer w.mu.Unlock()
	if s.pinned() {
		return nil, errPinned
	}
	return s.state, nil
}

// SetState has a rollout's next event start from this state.
func (w *Worker) SetState(r *interception.Rollout, state json.RawMessage) {
	s := w.slot(r)
	s.sending.Lock()
	defer s.sending.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	s.leave()
	s.state = state
}

// send posts an event, with its rollout if the peer does not know that yet.
func (c *conn) send(p *pending) error {
	s, e := p.slot, p.event
	s.sending.Lock()
	defer s.sending.Unlock()
	if p.ctx.Err() != nil {
		return context.Cause(p.ctx) // the rollout may have been released
	}

	c.mu.Lock()
	c.lastID++
	p.id = c.lastID
	undo := p.repeated && !s.pinned() // what the handler had done to the state
	first := s.conn != c || undo
	if first {
		s.leave()
		s.conn, s.number, s.sent = c, p.id, envelope.Sent{}
	}
	wire := *e
	wire.ID, wire.State = p.id, s.state
	c.mu.Unlock()

	if c.greeting.Incremental {
		wire.Slot = s.number
	} else {
		wire.Complete()
	}
	if first {
		wire.AddRollout()
	}
	line, err := envelope.Line(&wire)

	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case err != nil && first:
		s.leave()
	case err != nil:
	case c.ended:
		p.settled <- c.spared(p)
	default:
		p.size = len(line)
		c.admit(p)
		c.post(line)
	}
	return err
}
