package worker

import (
	"cmp"
	"errors"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/timelimit"
)

// An event is charged only for its own time. The oldest open event has always
// begun. Of the others, a peer that queues says which have begun, and it reports how
// long each has run. Any other peer is taken to work in order, until it has answered
// out of order; from then on every event begins when it is sent.

const (
	// tick is how often a peer that makes no reports is charged, and any peer checked for silence.
	tick = 100 * time.Millisecond
	// shortSilence is no sign of anything: a peer that queues reports about every tick.
	shortSilence = 500 * time.Millisecond
)

var errSilent = errors.New("the worker was killed, because it had stopped answering")

// admit makes an event open. Like the rest of this file but for watch and abandon, it needs the worker's lock.
func (c *conn) admit(p *pending) {
	if len(c.open) == 0 {
		c.silence = 0
	}
	c.open[p.id], p.place = p, c.order.PushBack(p)
	p.slot.open++
	if len(c.open) == 1 || c.unordered {
		c.begin(p)
	}
}

// close takes an event that has been answered off the open ones.
func (c *conn) close(p *pending) {
	overtook := c.order.Front() != p.place
	c.order.Remove(p.place)
	delete(c.open, p.id)
	p.slot.open--
	c.answered = true
	if overtook && !c.greeting.Queues && !c.unordered {
		c.unordered = true
		for _, other := range c.open {
			c.begin(other)
		}
	}
	if oldest := c.order.Front(); oldest != nil {
		c.begin(oldest.Value.(*pending))
	}
}

func (c *conn) begin(p *pending) {
	if p.begun.IsZero() && !c.hungUp {
		p.begun = time.Now()
	}
}

// begunEvents returns the open events whose handlers may be running.
func (c *conn) begunEvents() []*pending {
	var begun []*pending
	for _, p := range c.open {
		if !p.begun.IsZero() {
			begun = append(begun, p)
		}
	}
	return begun
}

func (p *pending) charge(d time.Duration) {
	if p.abandoned {
		p.timeLeft -= d
	} else {
		p.meter.Charge(d)
	}
}

func (p *pending) left() time.Duration {
	if p.abandoned {
		return p.timeLeft
	}
	return p.meter.Left()
}

// abandon tells the peer that nobody waits for an event any more. One that is
// abandoned early, at a seal, still gets its full time.
func (c *conn) abandon(p *pending) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open[p.id] == nil {
		return
	}
	p.abandoned, p.timeLeft = true, max(0, p.meter.Left())
	if p.timeLeft > timelimit.Forever/2 {
		p.timeLeft = interception.DefaultTimeout
	}
	c.notify(map[string]any{"cancel": p.id, "left": p.timeLeft.Seconds()})
}

// watch keeps the time for as long as the peer lives.
func (c *conn) watch() {
	check := c.chargeAll
	if c.greeting.Queues {
		check = c.checkSilence
	}
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-ticker.C:
		}
		c.mu.Lock()
		check(cmp.Or(c.worker.opts.Grace, DefaultGrace))
		c.mu.Unlock()
	}
}

// chargeAll is for a peer that makes no reports. It is ended if it does not answer an abandoned event either.
func (c *conn) chargeAll(grace time.Duration) {
	for _, p := range c.begunEvents() {
		p.charge(min(tick, time.Since(p.begun)))
		if p.abandoned && p.left() < -grace {
			c.end(errSilent)
		}
	}
}

// checkSilence is for a peer that makes reports, and so is frozen if it makes none.
// One of its handlers is the cause, and may use up its time. If only one has
// begun, the silence is that one's.
func (c *conn) checkSilence(grace time.Duration) {
	c.silence += tick
	if c.silence < shortSilence || len(c.open) == 0 {
		return
	}
	begun := c.begunEvents()
	for _, p := range begun {
		if p.left() > c.silence {
			return
		}
	}
	if len(begun) == 1 {
		begun[0].charge(c.silence)
	}
	if c.silence >= grace {
		c.end(errSilent)
	}
}
