// Package worker keeps up long-lived peers that speak interpose.event.v1, a line
// at a time, for many rollouts at once.
//
// A peer speaks first, with a greeting that lists its handlers. It answers each
// event under the event's id, in any order. The rollouts share it, and none must
// pay for another:
//
//   - An event's timeout counts only its own time (clock.go).
//   - A peer that holds a stuck handler is replaced (seat.go), and the rollouts move
//     on with the state that it last gave for them (slot.go).
//   - When a peer dies or freezes, only the event that brought that about fails. The
//     others are sent again, or else fail as bystanders (loss.go).
package worker

import (
	"container/list"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/timelimit"
)

// DefaultGrace is how long a peer has to answer an event that has timed out,
// before the peer is killed.
const DefaultGrace = 5 * time.Second

// startTimeout leaves time to import a large library or load a model.
const startTimeout = 5 * time.Minute

// Options describes the peers of a worker.
type Options struct {
	Dial Dialer
	// Count is how many peers share the rollouts; 1 if zero.
	Count int
	// Judge answers a peer's questions for the judge model. If its error is an
	// [ending.Bystander] one, so is the handler's, should that then fail.
	Judge func(ctx context.Context, r *interception.Rollout, request json.RawMessage) (string, error)
	// Warn is told why a peer is replaced.
	Warn func(text string)
	// Grace is [DefaultGrace] if zero.
	Grace time.Duration
}

// Handler is one entry of a greeting.
type Handler struct {
	Name     string `json:"name"`
	Event    string `json:"event"`
	Priority int    `json:"priority"`
	// Timeout is in seconds.
	Timeout   float64                  `json:"timeout"`
	OnFailure interception.FailureMode `json:"on_failure"`
	// Weight and Agent are a reward function's.
	Weight float64 `json:"weight"`
	Agent  string  `json:"agent"`
	// Description and Parameters, a JSON Schema, are a tool's.
	Description string          `json:"description"`
	Parameters  json.RawMessage `json:"parameters"`
}

// Worker is one program, running as one peer or several. It is safe for concurrent use.
type Worker struct {
	// Handlers is what the first greeting listed.
	Handlers []Handler

	opts    Options
	ctx     context.Context
	cancel  context.CancelCauseFunc
	running sync.WaitGroup

	// mu guards the bookkeeping of all seats, connections, slots and pending events.
	mu    sync.Mutex
	seats []*seat
}

// Start starts the peers and reads their greetings. ctx bounds only that.
func Start(ctx context.Context, opts Options) (*Worker, error) {
	w := &Worker{opts: opts}
	w.ctx, w.cancel = context.WithCancelCause(context.Background())
	var started []*conn
	w.mu.Lock()
	for range max(1, opts.Count) {
		s := &seat{worker: w}
		w.seats, started = append(w.seats, s), append(started, s.occupant())
	}
	w.mu.Unlock()
	for _, c := range started {
		if err := c.awaitGreeting(ctx); err != nil {
			w.Close()
			return nil, err
		}
	}
	w.Handlers = started[0].greeting.Handlers
	return w, nil
}

// Close ends the peers and all that they started.
func (w *Worker) Close() {
	w.mu.Lock()
	w.cancel(errors.New("the worker was closed"))
	w.mu.Unlock()
	w.running.Wait()
}

// Ask puts an event to the handler that it names. The limits of ctx, if they are
// those of package timelimit, count only the time in which the handler runs. A
// failure that is not this rollout's doing is an [ending.Bystander] error.
func (w *Worker) Ask(ctx context.Context, e *envelope.Event) (*envelope.Answer, error) {
	meter := timelimit.NewMeter(ctx)
	defer meter.Close()
	slot, allowed := w.slot(e.Source), meter.Left()
	var alone *trial
	for repeated := false; ; repeated = true {
		p := &pending{ctx: ctx, meter: meter, event: e, slot: slot, repeated: repeated, settled: make(chan outcome, 1)}
		out := w.attempt(p, alone)
		if alone != nil {
			alone.failed <- out.err != nil
		}
		switch {
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case !out.again:
			return out.answer, out.err
		}
		meter.Refund(allowed - meter.Left())
		alone = out.awaitTrial(ctx)
	}
}

// attempt sends an event once, to its rollout's peer or to that of a trial, and waits.
func (w *Worker) attempt(p *pending, alone *trial) outcome {
	c, err := w.peerFor(p.slot, alone)
	if err != nil {
		return outcome{err: err}
	}
	if err := c.awaitGreeting(p.ctx); err != nil {
		return outcome{err: ending.Bystander(err)}
	}
	e := p.event
	if !slices.ContainsFunc(c.greeting.Handlers, func(h Handler) bool { return h.Name == e.Handler && h.Event == e.Event }) {
		return outcome{err: ending.Bystander(fmt.Errorf("the worker was started again, and no longer has %s", e.Handler))}
	}
	if err := c.send(p); err != nil {
		return outcome{err: err}
	}
	select {
	case out := <-p.settled:
		return out
	case <-p.ctx.Done():
		c.abandon(p)
		return outcome{err: context.Cause(p.ctx)}
	}
}

// pending is an event on its way to a peer, or one that the peer has not answered.
type pending struct {
	ctx     context.Context
	meter   timelimit.Meter
	event   *envelope.Event
	slot    *slot
	settled chan outcome
	// repeated says that the event has been sent before.
	repeated bool

	id   int64
	size int // of its line
	// place is its element of the connection's order.
	place *list.Element
	// begun is when its handler began, or last went on after a judge's reply. It is
	// zero while the event waits in the peer's queue.
	begun time.Time
	// judgeFailed says that the judge has let its handler down.
	judgeFailed bool
	// An abandoned event is one that nobody waits for any more. It keeps the time that it had left.
	abandoned bool
	timeLeft  time.Duration
}

// outcome is what came of sending an event once.
type outcome struct {
	answer *envelope.Answer
	err    error
	// again asks to send it once more: at once, or when summons says how.
	again   bool
	summons chan *trial
}
