package control

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/interpose/interpose/internal/ending"
)

// expire seals the rollouts that their trainer has forgotten, and drops old runs.
func (a *API) expire() {
	limit := a.cfg.IdleTimeout
	idle := ending.Unclaimed.Because(fmt.Sprintf("idle for %s without a seal (--idle-timeout)", limit))
	tick := time.NewTicker(min(max(limit/4, 10*time.Millisecond), 10*time.Second))
	defer tick.Stop()
	for {
		select {
		case <-a.ctx.Done():
			return
		case <-tick.C:
		}
		if n := a.sealSilent(limit, idle); n > 0 {
			a.cfg.Logger.Warn().Int("rollouts", n).Msgf("sealed as timeout: %s", idle.Reason)
		}
		a.mu.Lock()
		maps.DeleteFunc(a.runs, func(_ string, r *submission) bool { return r.unusedFor(limit) })
		a.mu.Unlock()
	}
}

// sealSilent seals the hosted rollouts that have had no request for this long,
// and returns their number. One whose request is being held is never silent.
func (a *API) sealSilent(limit time.Duration, why *ending.Report) int {
	return a.giveUpOn(func(h *hosted) bool {
		since := h.session.IdleSince()
		return !since.IsZero() && time.Since(since) >= limit
	}, why)
}

// giveUpOn seals the chosen rollouts without their trainer, and returns their number.
func (a *API) giveUpOn(chosen func(*hosted) bool, why *ending.Report) (n int) {
	a.mu.Lock()
	all := slices.Collect(maps.Values(a.hosted))
	a.mu.Unlock()
	var wg sync.WaitGroup
	for _, h := range all {
		if !chosen(h) {
			continue
		}
		n++
		wg.Go(func() {
			if err := a.giveUp(h, why); err != nil {
				a.cfg.Logger.Error().Err(err).Msg("a rollout that its trainer left open was not sealed")
			}
		})
	}
	wg.Wait()
	return n
}

var stopped = ending.Stopped.Because("interpose was stopped")

// Drain refuses new rollouts and runs, and waits until those under way are over
// or ctx is done. A hosted rollout that is silent for quiet is not waited for,
// but sealed as interrupted.
func (a *API) Drain(ctx context.Context, quiet time.Duration) {
	a.mu.Lock()
	a.draining = true
	a.mu.Unlock()
	tick := time.NewTicker(20 * time.Millisecond)
	defer tick.Stop()
	for ctx.Err() == nil {
		a.sealSilent(quiet, stopped)
		if !a.busy() {
			return
		}
		select {
		case <-ctx.Done():
		case <-tick.C:
		}
	}
}

func (a *API) busy() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, r := range a.runs {
		if !r.state().Done {
			return true
		}
	}
	return len(a.hosted) > 0
}

// Close cancels the runs and waits for them, and seals the hosted rollouts as interrupted.
func (a *API) Close() {
	a.mu.Lock()
	a.draining = true
	a.mu.Unlock()
	a.cancel()
	a.work.Wait()
	a.giveUpOn(func(*hosted) bool { return true }, stopped)
}
