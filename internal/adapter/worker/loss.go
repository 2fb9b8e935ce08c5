package worker

import (
	"context"
	"fmt"
	"slices"

	"github.com/interpose/interpose/internal/ending"
)

// end ends the peer, and settles its open events. It needs the worker's lock.
//
// The suspects are the events that may have been running. If there is one, the
// loss is its doing. If there are several, each gets a trial.
func (c *conn) end(cause error) {
	if c.ended {
		return
	}
	c.ended = true
	c.cancel(cause)
	suspects := c.begunEvents()
	if !c.greeting.Queues && len(c.open) > 1 {
		suspects = nil // it does not say what it is running
	}
	c.suspected = len(suspects) > 0
	if len(suspects) == 1 {
		c.culprit = suspects[0].slot
	}
	if c.hasGreeted() && !c.retired && c.worker.ctx.Err() == nil {
		c.worker.opts.Warn(fmt.Sprint("a new worker takes over, with fresh globals, because ", cause))
	}

	var accused []accusation
	for _, p := range c.open {
		p.slot.open--
		out := c.spared(p)
		switch suspect := c.suspected && !p.begun.IsZero(); {
		case suspect && len(suspects) == 1:
			out = outcome{err: cause}
		case suspect && out.again:
			out.summons = make(chan *trial)
			accused = append(accused, accusation{p, out.summons})
		}
		p.settled <- out
	}
	clear(c.open)
	c.order.Init()
	c.outbox = nil
	if accused != nil {
		c.worker.running.Go(func() { c.worker.findCulprit(accused) })
	}
	c.seat.forget(c)
}

// spared returns the outcome of an event that the loss of its peer is not blamed on.
func (c *conn) spared(p *pending) outcome {
	// A peer that dies before it has done anything would be started again for ever.
	useless := !c.answered && !c.suspected && !c.retired
	switch {
	case c.pinned[p.slot]:
		return outcome{err: p.slot.lost()}
	case c.greeting.Queues && !useless:
		return outcome{again: true}
	}
	return outcome{err: ending.Bystander(context.Cause(c.ctx))}
}

// accusation is an event that was running, beside others, when its peer was lost.
type accusation struct {
	*pending
	summons chan *trial
}

// trial runs an event in a peer that it has to itself, where whatever goes wrong is its own doing.
type trial struct {
	seat   *seat
	failed chan bool
}

// findCulprit gives the events a trial each, the likeliest first, until one fails.
// The rest are then sent to their own seats. Those go on serving meanwhile.
func (w *Worker) findCulprit(accused []accusation) {
	slices.SortFunc(accused, func(a, b accusation) int { return b.begun.Compare(a.begun) })
	apart := &trial{seat: &seat{worker: w}, failed: make(chan bool)}
	found := false
	for _, a := range accused {
		if found {
			close(a.summons)
			continue
		}
		select {
		case a.summons <- apart:
			found = <-apart.failed
		case <-a.ctx.Done():
		}
		w.mu.Lock()
		if c := apart.seat.current; c != nil && c.busy() {
			apart.seat.retire()
		}
		w.mu.Unlock()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	apart.seat.retire()
}

// awaitTrial returns nil if the event needs none.
func (o outcome) awaitTrial(ctx context.Context) *trial {
	if o.summons == nil {
		return nil
	}
	select {
	case t := <-o.summons:
		return t
	case <-ctx.Done():
		return nil
	}
}
