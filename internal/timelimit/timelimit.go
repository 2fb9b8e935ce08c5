// Package timelimit bounds work by its own time. A limit is like a context's
// timeout, but code further down can stop its clock while the work only waits:
// in a worker's queue, or for the end of a weight update.
package timelimit

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"
)

// With returns a context that ends once d has been used. Its cause then reads
// "timed out after" d, and is a [context.DeadlineExceeded].
func With(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	inner, cancel := context.WithCancelCause(ctx)
	now := time.Now()
	l := &limit{Context: inner, cancel: cancel, allowed: d, outer: innermost(ctx), left: d, since: now, due: now.Add(d)}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.timer = time.AfterFunc(d, func() { l.update(func(l *limit) { l.due = time.Time{} }) })
	return l, func() {
		cancel(nil)
		l.timer.Stop()
	}
}

// Pause stops the clocks of all the limits of ctx, until resume is called.
// Meanwhile a [Meter] cannot charge them either.
func Pause(ctx context.Context) (resume func()) {
	l := innermost(ctx)
	l.each(func(l *limit) { l.pauses++ })
	return func() { l.each(func(l *limit) { l.pauses-- }) }
}

// Meter stands in for the clocks of a context's limits, for code that knows
// better how much of the time is the work's own.
type Meter struct {
	ctx   context.Context
	limit *limit
}

// NewMeter stops the clocks of all the limits of ctx, until [Meter.Close].
func NewMeter(ctx context.Context) Meter {
	m := Meter{ctx, innermost(ctx)}
	m.limit.each(func(l *limit) { l.meters++ })
	return m
}

// Close starts the clocks again. Charge and Left still work afterwards.
func (m Meter) Close() { m.limit.each(func(l *limit) { l.meters-- }) }

// Charge uses up d of each limit that is not paused.
func (m Meter) Charge(d time.Duration) {
	m.limit.each(func(l *limit) {
		if l.pauses == 0 {
			l.left -= d
		}
	})
}

// Refund gives d back to each limit.
func (m Meter) Refund(d time.Duration) { m.limit.each(func(l *limit) { l.left += d }) }

// Forever is what [Meter.Left] returns for a context with no limit.
const Forever = time.Duration(math.MaxInt64 / 2)

// Left returns how much can be charged before the context times out. It is
// negative once that has happened.
func (m Meter) Left() time.Duration {
	left := Forever
	if deadline, ok := m.ctx.Deadline(); ok {
		left = time.Until(deadline)
	}
	for l := m.limit; l != nil; l = l.outer {
		l.mu.Lock()
		left = min(left, l.left)
		l.mu.Unlock()
	}
	return left
}

type timedOut time.Duration

func (t timedOut) Error() string { return fmt.Sprint("timed out after ", time.Duration(t)) }
func (timedOut) Unwrap() error   { return context.DeadlineExceeded }

type limit struct {
	context.Context
	cancel  context.CancelCauseFunc
	allowed time.Duration
	outer   *limit
	timer   *time.Timer

	mu sync.Mutex
	// left is the time that was left at since.
	left  time.Duration
	since time.Time
	// due is when the timer fires, or zero if it has. It may fire early, which only
	// sets it again, so a short stop of the clock need not touch it.
	due time.Time
	// The clock runs while both counts are 0.
	pauses, meters int
}

type limitKey struct{}

func innermost(ctx context.Context) *limit {
	l, _ := ctx.Value(limitKey{}).(*limit)
	return l
}

// each changes l, which may be nil, and the limits around it.
func (l *limit) each(change func(*limit)) {
	for ; l != nil; l = l.outer {
		l.update(change)
	}
}

func (l *limit) update(change func(*limit)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	if l.running() {
		l.left -= now.Sub(l.since)
	}
	l.since = now
	change(l)
	deadline := now.Add(l.left)
	inTime := !l.due.IsZero() && !l.due.After(deadline)
	switch {
	case l.Context.Err() != nil:
	case l.left <= 0:
		l.cancel(timedOut(l.allowed))
	case l.running() && !inTime:
		l.due = deadline
		l.timer.Reset(l.left)
	}
}

// running is false for good once the context has ended, so that only charges count from then on.
func (l *limit) running() bool { return l.pauses == 0 && l.meters == 0 && l.Context.Err() == nil }

func (l *limit) Value(key any) any {
	if key == (limitKey{}) {
		return l
	}
	return l.Context.Value(key)
}

func (l *limit) Err() error {
	err := l.Context.Err()
	if err != nil && errors.Is(context.Cause(l.Context), context.DeadlineExceeded) {
		return context.DeadlineExceeded
	}
	return err
}

// Deadline is when the limit is reached if its clock is not stopped again. A
// stopped clock gives none.
func (l *limit) Deadline() (time.Time, bool) {
	outer, ok := l.Context.Deadline()
	l.mu.Lock()
	defer l.mu.Unlock()
	own := l.since.Add(l.left)
	if !l.running() {
		return outer, ok
	}
	if ok && outer.Before(own) {
		return outer, true
	}
	return own, true
}
