package interception

import (
	"context"
	"fmt"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// Session is one open rollout: its life from start to seal, and the gate that its
// requests pass one at a time. Its methods are safe for concurrent use.
type Session struct {
	server   *Server
	opts     Options
	profile  *agent.Profile
	rollout  *Rollout
	key      string
	rec      *storage.Recorder
	log      zerolog.Logger
	samplers samplers
	reader   dialect.Reader
	time     *timeUse
	tracked  bool

	// ctx is cancelled by the rollout's ending. Turns run under it, and not under
	// their request's context: a client that hangs up does not cancel its turn.
	ctx    context.Context
	cancel context.CancelFunc

	// mu is held briefly. Nothing waits under it, so the rollout can be ended
	// whatever else is going on.
	mu       sync.Mutex
	ending   *trace.Ending
	timeout  *time.Timer
	inFlight int
	idle     time.Time
	// work counts the transactions that the seal must wait for.
	// Nothing joins after the ending, and all of them are cancelled by it.
	work sync.WaitGroup

	// lost is set if the store lost a write, which may have been that of the ending.
	lost atomic.Pointer[ending.Report]

	// gate guards dialogue, and is held while interceptors run, so they see the
	// rollout's events one at a time. It is not held during a model call.
	gate     sync.Mutex
	dialogue *dialogue
	last     lastCall
	// rewarded holds the receipts that gave a turn a reward.
	rewarded []trace.Receipt

	// sealing is held throughout a seal, and guards summary.
	sealing    sync.Mutex
	endRollout context.CancelFunc // cancels Rollout.Context
	summary    trace.Summary
	wound      sync.Once
}

// ID returns the rollout's ID.
func (s *Session) ID() string { return s.opts.ID }

// Key returns the API key that opens this rollout's routes and nothing else.
func (s *Session) Key() string { return s.key }

// Path returns the path on the [Server] under which the rollout's routes are.
func (s *Session) Path() string { return "/r/" + s.opts.ID }

// Done is closed when the rollout has an ending. Whoever started the harness
// should then stop it, and call [Session.Seal].
func (s *Session) Done() <-chan struct{} { return s.ctx.Done() }

// Ending returns the ending that the rollout has so far, or nil. The seal may still correct it.
func (s *Session) Ending() *trace.Ending {
	if end := s.ended(); end != nil {
		return new(*end)
	}
	return nil
}

// IdleSince returns when the last request finished, or the zero time while one
// is being served.
func (s *Session) IdleSince() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.inFlight > 0 {
		return time.Time{}
	}
	return s.idle
}

// End gives the rollout this ending, unless it has one. Model calls and
// interceptors that are running are cancelled, and no further call is released.
// A timeout that was not the policy's doing is recorded as the fault that it was.
func (s *Session) End(end trace.Ending) { s.end(ending.Stated(end)) }

func (s *Session) end(stop *ending.Report) { s.setEnding(s.weigh(stop), true) }

// weigh returns the ending that a stop would come to now.
func (s *Session) weigh(stop *ending.Report) trace.Ending {
	var findings []*ending.Report
	if stop.Kind == ending.Deadline {
		findings = []*ending.Report{s.last.endingIfStopped.Load(), s.time.atDeadline()}
	}
	return s.decide(stop, findings...)
}

func (s *Session) decide(stop *ending.Report, findings ...*ending.Report) trace.Ending {
	return ending.Decide(s.server.cfg.FailureRewards, stop, findings...)
}

// setEnding reports whether this was the first ending. One that is not final is
// kept from the store, since the seal may yet correct it.
func (s *Session) setEnding(end trace.Ending, final bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ending != nil {
		return false
	}
	s.ending = &end
	mayYetChange := s.tracked && lateEffectsCount(end) // at the last look
	if final && !mayYetChange {
		s.rec.Write(storage.Change{Ending: &end})
	}
	if s.timeout != nil {
		s.timeout.Stop()
	}
	s.cancel()
	return true
}

// ended returns the rollout's ending, or nil.
func (s *Session) ended() *trace.Ending {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ending
}

// admit counts a request in, if the rollout can take it. The caller must call leave.
func (s *Session) admit() *dialect.Error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if most := s.server.cfg.MaxInFlight; s.inFlight >= most {
		return &dialect.Error{Kind: dialect.Busy, RetryAfter: time.Second, Message: fmt.Sprintf(
			"this rollout has %d requests in flight, which is the limit; wait for one, or raise --max-in-flight", most)}
	}
	s.inFlight++
	return nil
}

func (s *Session) leave() {
	s.mu.Lock()
	s.inFlight--
	s.idle = time.Now()
	s.mu.Unlock()
}

// transact runs f under the gate, unless the rollout has ended, and returns once
// all that was written is committed. Every answer to the harness goes through it,
// and is withheld if it returns an ending.
func (s *Session) transact(f func()) *trace.Ending {
	s.mu.Lock()
	if end := s.ending; end != nil {
		s.mu.Unlock()
		return end
	}
	s.work.Add(1)
	s.mu.Unlock()
	defer s.work.Done()

	func() {
		s.gate.Lock()
		defer s.unlock()
		defer func() {
			// A bug of ours costs one rollout, whose trace can no longer be trusted.
			if p := recover(); p != nil {
				s.log.Error().Msgf("panic: %v\n%s", p, debug.Stack())
				s.end(ending.StoreFailed.Because(fmt.Sprintf("interpose could not record the rollout, which is a bug: %v", p)))
			}
		}()
		f()
	}()

	began := time.Now()
	if err := s.rec.Flush(); err != nil {
		s.lost.Store(ending.StoreFailed.Because(err.Error()))
		s.end(s.lost.Load())
	}
	s.server.metrics.commit.Observe(time.Since(began).Seconds())
	return s.ended()
}

// meanwhile opens the gate, within a transaction, for as long as f runs.
func (s *Session) meanwhile(f func()) {
	s.unlock()
	defer s.gate.Lock()
	f()
}

// unlock writes all that was changed under the gate as one change, and opens it.
func (s *Session) unlock() {
	s.write(s.dialogue.takeChange())
	s.gate.Unlock()
}

func (s *Session) write(change storage.Change) {
	s.server.metrics.receipts(change.Receipts)
	for _, receipt := range change.Receipts {
		if len(receipt.Rewards) > 0 {
			s.rewarded = append(s.rewarded, trace.Receipt{Rewards: receipt.Rewards})
		}
	}
	if len(change.Nodes)+len(change.ToolCalls)+len(change.ModelCalls)+len(change.Receipts)+len(change.Metrics)+len(change.Files) > 0 {
		s.rec.Write(change)
	}
}

// endOn ends the rollout if stop is not nil, and reports whether it has an ending.
func (s *Session) endOn(stop *ending.Report) bool {
	if stop != nil {
		s.end(stop)
	}
	return s.hasEnded()
}

func (s *Session) hasEnded() bool { return s.ctx.Err() != nil }

func endedError(end trace.Ending) *dialect.Error {
	return &dialect.Error{Kind: dialect.Ended, Message: describe(end)}
}

func describe(end trace.Ending) string {
	text := "the rollout has ended as " + string(end.Status)
	if end.Reason != "" {
		text += ": " + end.Reason
	}
	return text
}
