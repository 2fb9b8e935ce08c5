package interception

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// timeOutAt ends the rollout when its clock reaches deadline.
func (s *Session) timeOutAt(deadline time.Duration) {
	left := deadline - s.time.now()
	if left <= 0 {
		s.end(ending.Deadline.Because(fmt.Sprintf("still running after %s", s.opts.Timeout)))
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ending == nil {
		s.timeout = time.AfterFunc(max(left, shortestWait), func() { s.timeOutAt(deadline) })
	}
}

// Part begins one of several parts of a rollout, such as a step of a task, each with an agent of
// its own. The context ends, with [context.DeadlineExceeded] as its cause, once the part has lasted
// for limit, which is counted like [Options.Timeout]. Zero means never. Call done when the agent is gone.
//
// The rollout goes on either way, unless it would have failed had it ended there: a later part
// must not hide that the model let this one down.
func (s *Session) Part(ctx context.Context, limit time.Duration) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	deadline := s.time.beginPart() + limit
	failIf := func(end trace.Ending) {
		if end.Status == trace.Failed && ctx.Err() == nil {
			s.setEnding(end, true)
		}
	}
	if limit > 0 {
		go func() {
			if s.time.await(ctx, deadline) {
				failIf(s.weigh(ending.Deadline.Because(fmt.Sprintf("still running after %s", limit))))
				cancel(context.DeadlineExceeded)
			}
		}()
	}
	return ctx, func() {
		failIf(s.decide(ending.Finished.Because(""), s.last.endingIfStopped.Load()))
		cancel(nil)
	}
}

// await reports whether the clock reached deadline before ctx ended.
func (u *timeUse) await(ctx context.Context, deadline time.Duration) bool {
	for left := deadline - u.now(); left > 0; left = deadline - u.now() {
		select {
		case <-time.After(max(left, shortestWait)):
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// shortestWait keeps a pause just before a deadline from spinning.
const shortestWait = 10 * time.Millisecond

// A silence of the model is a stall if it is stallFactor times as long as any before,
// and has lasted for longStall or a quarter of the rollout's time.
const (
	stallFactor = 4
	longStall   = time.Minute
	// longHold is longer than an interceptor usually may take, unless it waits in a queue.
	longHold = 2 * DefaultTimeout
	// clientPatience is about the shortest timeout that clients have.
	clientPatience = 25 * time.Second
	// shortestJudged is the least time in which a model can be expected to give anything.
	shortestJudged = 200 * time.Millisecond
)

// timeUse follows where a rollout's time goes, to tell whose doing it is if the
// deadline passes. It has a lock of its own, since a deadline does not wait for the
// gate. All times are on the rollout's clock, which stands still while one of its
// models is paused and while a person is being asked.
type timeUse struct {
	// anyModel stands still while any of the server's models is paused. The rollout goes
	// by it while the user's code runs, since that may ask any of them.
	anyModel *clock
	began    time.Duration

	mu    sync.Mutex
	clock relay
	// calls counts the model calls under way. The rollout has been waiting for the
	// model since silentSince, and longestSilence is the longest wait that output ended.
	calls                       int
	silentSince, longestSilence time.Duration
	// heard says that the model has given something in this part, and everHeard in any.
	heard, everHeard bool
	// failure is the fault of the latest attempt, until the model gives something.
	// lost sums the time that such attempts took.
	failure string
	lost    time.Duration
	// intercepted sums the runs of interceptors. One is under way if interceptingSince is set.
	intercepted       time.Duration
	interceptingSince *time.Duration
	// asked sums the waits for a person, on the server's clock. One is under way if askingSince is set.
	asked       time.Duration
	askingSince *time.Duration
}

// at runs f under the lock, and gives it the time.
func (u *timeUse) at(f func(now time.Duration)) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.askingSince != nil {
		f(*u.askingSince - u.asked)
		return
	}
	f(u.clock.now() - u.asked)
}

func (u *timeUse) now() (now time.Duration) {
	u.at(func(t time.Duration) { now = t })
	return now
}

// asking stops the rollout's clock until resume is called.
func (u *timeUse) asking() (resume func()) {
	u.at(func(time.Duration) { u.askingSince = new(u.clock.now()) })
	return func() {
		u.at(func(time.Duration) {
			u.asked += u.clock.now() - *u.askingSince
			u.askingSince = nil
		})
	}
}

// beginPart forgets where the time has gone so far, and returns the time.
func (u *timeUse) beginPart() (began time.Duration) {
	u.at(func(now time.Duration) {
		u.began, u.heard, u.lost, u.intercepted = now, false, 0, 0
		began = now
	})
	return began
}

// callBegan must be followed by callEnded.
func (u *timeUse) callBegan() {
	u.at(func(now time.Duration) {
		if u.calls == 0 {
			u.silentSince, u.failure = now, ""
		}
		u.calls++
	})
}

func (u *timeUse) callEnded() { u.at(func(time.Duration) { u.calls-- }) }

// Heard implements [upstream.Watcher].
func (u *timeUse) Heard() {
	u.at(func(now time.Duration) {
		u.longestSilence = max(u.longestSilence, now-u.silentSince)
		u.silentSince, u.heard, u.failure = now, true, ""
		u.everHeard = true
	})
}

// Failed implements [upstream.Watcher].
func (u *timeUse) Failed(message string) {
	u.at(func(now time.Duration) {
		u.lost += now - u.silentSince
		u.silentSince, u.failure = now, message
	})
}

// waitingForAnyModel makes the pause of any model stop the rollout's clock, until done is called.
func (u *timeUse) waitingForAnyModel() (done func()) {
	var own *clock
	u.at(func(time.Duration) { own = u.clock.goBy(u.anyModel) })
	return func() { u.at(func(time.Duration) { u.clock.goBy(own) }) }
}

// intercepting counts the time until done is called as an interceptor's.
func (u *timeUse) intercepting() (done func()) {
	u.at(func(now time.Duration) { u.interceptingSince = &now })
	return func() {
		u.at(func(now time.Duration) {
			u.intercepted += now - *u.interceptingSince
			u.interceptingSince = nil
		})
	}
}

// atDeadline returns what took the policy's time from it, or nil if nothing did.
func (u *timeUse) atDeadline() (found *ending.Report) {
	u.at(func(now time.Duration) {
		elapsed := now - u.began
		if elapsed < shortestJudged {
			return
		}
		intercepted := u.intercepted + u.held(now)
		waiting, silence := u.calls > 0, now-u.silentSince
		stalled := func(why string) { found = ending.ModelStalled.Because("the deadline passed, and " + why) }
		switch trouble := u.trouble(now, min(elapsed/4, longStall)); {
		case trouble != "":
			stalled(trouble)
		case waiting && !u.heard:
			stalled("the model had given nothing")
		case waiting && silence > elapsed/2:
			stalled(silentFor(silence))
		case u.lost > elapsed/4:
			stalled(fmt.Sprintf("%s had gone on model calls that failed", rounded(u.lost)))
		case intercepted > elapsed/2, u.held(now) > longHold:
			found = ending.InterceptorBystander.Because(fmt.Sprintf("the deadline passed, and %s had gone on waiting for interceptors", rounded(intercepted)))
		}
	})
	return found
}

// atStop returns what an agent that has stopped by itself gave up waiting for, or nil.
// Only a long wait counts, or a policy could kill its agent during any call and pass
// that off as another's fault. One that exits well may leave a model call behind on
// purpose, so [lastCall] judges that.
func (u *timeUse) atStop(stop ending.Kind) (found *ending.Report) {
	u.at(func(now time.Duration) {
		paused := u.clock.isPaused()
		trouble := u.trouble(now, longStall)
		if u.calls > 0 && paused {
			trouble = "the model was paused"
		}
		heldUp := paused || u.held(now) > clientPatience
		switch {
		case trouble != "" && stop == ending.AgentDied:
			found = ending.ModelStalled.Because("the agent gave up, and " + trouble)
		case u.interceptingSince != nil && heldUp:
			found = ending.InterceptorBystander.Because("the agent gave up waiting for an interceptor")
		case u.askingSince != nil && u.clock.now()-*u.askingSince > clientPatience:
			found = ending.InterceptorBystander.Because("the agent gave up waiting for a person's answer; lower --approval-timeout")
		}
	})
	return found
}

// held returns for how long the interceptor that is running has been, or 0.
func (u *timeUse) held(now time.Duration) time.Duration {
	if u.interceptingSince == nil {
		return 0
	}
	return now - *u.interceptingSince
}

// trouble says how the model is letting down a rollout that waits for it, or is
// empty. A silence counts once it has lasted for least.
func (u *timeUse) trouble(now, least time.Duration) string {
	switch silence := now - u.silentSince; {
	case u.calls == 0:
		return ""
	case u.failure != "":
		return "the model was failing: " + u.failure
	case silence > max(least, stallFactor*u.longestSilence):
		return silentFor(silence)
	}
	return ""
}

func silentFor(d time.Duration) string {
	return fmt.Sprintf("the model had been silent for %s", rounded(d))
}

func rounded(d time.Duration) time.Duration { return d.Round(time.Millisecond) }
