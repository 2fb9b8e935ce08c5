package control

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/interpose/interpose/trace"
)

// expire seals the rollouts that their trainer has forgotten, and drops old runs.
func (a *API) expire() {
	limit := a.cfg.IdleTimeout
	idle := trace.Ending{Status: trace.Timeout, Reason: fmt.Sprintf("idle for %s without a seal (--idle-timeout)", limit)}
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
func (a *API) sealSilent(limit time.Duration, end trace.Ending) (n int) {
	a.mu.Lock()
	all := slices.Collect(maps.Values(a.hosted))
	a.mu.Unlock()
	var wg sync.WaitGroup
	for _, h := range all {
		if since := h.session.IdleSince(); since.IsZero() || time.Since(since) < limit {
			continue
		}
		n++
		wg.Go(func() {
			if err := a.seal(h, end, nil); err != nil {
				a.cfg.Logger.Error().Err(err).Msg("a silent rollout was not sealed")
			}
		})
	}
	wg.Wait()
	return n
}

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
		a.sealSilent(quiet, trace.Ending{Status: trace.Interrupted, Reason: "interpose was stopped"})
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

// Close cancels the runs and waits for them. Hosted rollouts are left for the
// server's own Close to seal.
func (a *API) Close() {
	a.mu.Lock()
	a.draining = true
	a.mu.Unlock()
	a.cancel()
	a.work.Wait()
}
