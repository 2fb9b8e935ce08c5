package worker

import (
	"bufio"
	"bytes"
	"cmp"
	"container/list"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/interpose/interpose/internal/adapter/envelope"
)

type greeting struct {
	Format   string    `json:"format"`
	Handlers []Handler `json:"handlers"`
	// Incremental asks for only what is new of a rollout, and for notices of
	// cancelled events and sealed rollouts.
	Incremental bool `json:"incremental"`
	// Queues says that the peer begins events in order and reports on them, and that
	// one which it leaves unanswered may be sent again.
	Queues bool   `json:"queues"`
	Error  string `json:"error"`
}

func (g *greeting) read(line []byte) error {
	if err := envelope.Decode(line, g); err != nil || g.Format != envelope.Format {
		return fmt.Errorf(`its first line must be a greeting, {"format": %q, "handlers": [...]}: %w`,
			envelope.Format, cmp.Or(err, fmt.Errorf("the format is %q", g.Format)))
	}
	if g.Error != "" {
		return errors.New(g.Error)
	}
	for i, h := range g.Handlers {
		if !slices.Contains(envelope.Handled, h.Event) {
			return fmt.Errorf("its greeting names the event %q; use one of %s", h.Event, strings.Join(envelope.Handled, ", "))
		}
		g.Handlers[i].Name = cmp.Or(h.Name, h.Event)
	}
	return nil
}

// conn is one life of a peer. Its ctx ends with it, and has the reason as its cause.
type conn struct {
	worker  *Worker
	seat    *seat
	ctx     context.Context
	cancel  context.CancelCauseFunc
	greeted chan struct{}
	wake    chan struct{}

	// mu is the worker's. It guards all below, though greeting is fixed once greeted is closed.
	mu       *sync.Mutex
	greeting greeting
	outbox   []byte
	lastID   int64
	// open has the events that the peer has not answered, and order has them as they were sent.
	open  map[int64]*pending
	order list.List
	// pinned has the rollouts whose state only this peer holds.
	pinned map[*slot]bool
	// silence is how long the peer has had open events and said nothing.
	silence time.Duration
	// answered is set by its first answer, and unordered by the first that overtakes another.
	answered, unordered bool

	// spoilt is why the peer has asked to be replaced, and retired is set once it has been.
	spoilt  string
	retired bool
	// hungUp is set when its output ends, which is a little before it has ended.
	hungUp, ended bool
	// suspected says that an event may have ended it, and culprit whose it was, if that is known.
	suspected bool
	culprit   *slot
}

func newConn(s *seat) *conn {
	c := &conn{
		worker: s.worker, seat: s, mu: &s.worker.mu, greeted: make(chan struct{}), wake: make(chan struct{}, 1),
		open: map[int64]*pending{}, pinned: map[*slot]bool{},
	}
	c.ctx, c.cancel = context.WithCancelCause(s.worker.ctx)
	return c
}

func (c *conn) awaitGreeting(ctx context.Context) error {
	select {
	case <-c.greeted:
	case <-c.ctx.Done():
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if c.hasGreeted() {
		return nil
	}
	return context.Cause(c.ctx)
}

func (c *conn) hasGreeted() bool {
	select {
	case <-c.greeted:
		return true
	default:
		return false
	}
}

// fail is end for a caller that does not hold the lock.
func (c *conn) fail(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.end(cause)
}

// run returns when the peer is gone.
func (c *conn) run() {
	link, err := c.worker.opts.Dial(c.ctx)
	if err != nil {
		c.fail(err)
		return
	}
	running := &c.worker.running
	running.Go(func() { c.write(link) })
	running.Go(func() {
		<-c.ctx.Done()
		c.fail(context.Cause(c.ctx)) // for when the worker is closed
		_ = link.End()               // the cause is known already
	})

	err = c.read(bufio.NewReaderSize(link.Reader, 64<<10))
	if err == nil {
		c.mu.Lock()
		c.hungUp = true
		c.mu.Unlock()
		err = link.End()
	}
	c.fail(err)
}

// read takes the peer's lines. It returns nil at their end, and an error at one that makes no sense.
func (c *conn) read(lines *bufio.Reader) error {
	slow := time.AfterFunc(startTimeout, func() { c.fail(fmt.Errorf("the worker sent no greeting within %v", startTimeout)) })
	defer slow.Stop()
	take := func(line []byte) error {
		if c.hasGreeted() {
			return c.receive(line)
		}
		slow.Stop()
		return c.greet(line)
	}
	for {
		line, err := readLine(lines)
		if errors.Is(err, envelope.ErrTooLong) {
			return err
		}
		if len(line) > 0 {
			if err := take(line); err != nil {
				return err
			}
		}
		if err != nil {
			return nil //nolint:nilerr // the link knows better how the peer ended
		}
	}
}

// readLine returns the next line without white space around it. It is valid until the next call.
func readLine(r *bufio.Reader) ([]byte, error) {
	var long []byte
	for {
		piece, err := r.ReadSlice('\n')
		full := errors.Is(err, bufio.ErrBufferFull)
		if long == nil && !full {
			return bytes.TrimSpace(piece), err
		}
		long = append(long, piece...)
		switch {
		case len(long) > envelope.MaxOutput:
			return nil, envelope.ErrTooLong
		case !full:
			return bytes.TrimSpace(long), err
		}
	}
}

func (c *conn) greet(line []byte) error {
	var g greeting
	if err := g.read(line); err != nil {
		return err
	}
	c.mu.Lock()
	c.greeting = g
	c.mu.Unlock()
	close(c.greeted)
	c.worker.running.Go(c.watch)
	return nil
}

// write sends the outbox, so that a peer which has stopped reading blocks no caller.
func (c *conn) write(link *Link) {
	var batch []byte
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-c.wake:
		}
		c.mu.Lock()
		batch, c.outbox = c.outbox, batch[:0]
		c.mu.Unlock()
		if _, err := link.Writer.Write(batch); err != nil {
			_ = link.End() // so that reading ends too, and says why
			return
		}
		if cap(batch) > envelope.MaxAnswer {
			batch = nil
		}
	}
}

// post queues a line. It needs the lock.
func (c *conn) post(line []byte) {
	if c.ended {
		return
	}
	c.outbox = append(c.outbox, line...)
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// notify posts a notice to a peer that asked for them. It needs the lock.
func (c *conn) notify(notice map[string]any) {
	if c.greeting.Incremental {
		line, _ := envelope.Line(notice) // it holds only numbers
		c.post(line)
	}
}
