package worker

import "errors"

// maxRetired bounds the retired peers of a seat. Each lives on for the rollouts
// whose state cannot leave it, which may take as long as a rollout does.
const maxRetired = 4

var errRetired = errors.New("the worker was replaced")

// seat is the place of one peer, which others take in turn. Its methods need the worker's lock.
type seat struct {
	worker  *Worker
	current *conn // nil if the next event has to start one
	// rollouts counts those that are kept here, and retired the peers that have left
	// the seat and still live.
	rollouts, retired int
}

// occupant returns the seat's peer, and starts one if there is none.
func (s *seat) occupant() *conn {
	if s.current == nil {
		s.current = newConn(s)
		s.worker.running.Go(s.current.run)
	}
	return s.current
}

// renew replaces a peer that has asked for that, unless too many are retired already.
func (s *seat) renew() {
	c := s.current
	if c == nil || c.spoilt == "" || s.retired >= maxRetired || s.worker.ctx.Err() != nil {
		return
	}
	s.worker.opts.Warn("a new worker takes over, with fresh globals, because " + c.spoilt)
	s.retire()
	s.occupant()
}

// retire empties the seat. Its peer gets no further rollouts, and ends with its last.
func (s *seat) retire() {
	c := s.current
	if c == nil {
		return
	}
	s.current, c.retired = nil, true
	s.retired++
	c.endIfDone()
}

// forget takes note that c has ended.
func (s *seat) forget(c *conn) {
	if c.retired {
		s.retired--
		s.renew()
	} else {
		s.current = nil
	}
}

// busy reports whether the peer has an event or a state that it alone holds.
func (c *conn) busy() bool { return len(c.open)+len(c.pinned) > 0 }

func (c *conn) endIfDone() {
	if c.retired && !c.busy() {
		c.end(errRetired)
	}
}
