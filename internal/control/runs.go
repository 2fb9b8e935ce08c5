package control

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"
	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/internal/run"
)

// MaxRunSize limits the rollouts of one run, whose results are kept in memory.
const MaxRunSize = 100_000

// submission is one run that was started here. It goes on whether or not anyone follows it.
type submission struct {
	// ctx is the run's, and cancel ends it. over is closed once the run has wound up.
	ctx    context.Context
	cancel context.CancelFunc
	over   chan struct{}

	mu sync.Mutex
	runState
	results []result
	// changed is closed, and replaced, at each result and at the end.
	changed  chan struct{}
	lastUsed time.Time
}

type runState struct {
	ID       string `json:"id"`
	Name     string `json:"name"`
	Total    int    `json:"total"`
	Finished int    `json:"finished"`
	Done     bool   `json:"done"`
	// Error says why the run stopped early, unless the client cancelled it.
	Error string `json:"error,omitempty"`
	// Warnings say which tasks were skipped, and what those that run will lack.
	Warnings []string `json:"warnings,omitempty"`
	// Chosen holds, for a dry run, the index of each task that would run.
	Chosen []int `json:"chosen,omitempty"`
}

// result is a [run.Result] without its summary, which is read from the store when it is sent.
type result struct {
	rollout               string
	index, missingResults int
}

func (r *submission) add(finished run.Result) {
	r.update(func() { r.results = append(r.results, result{finished.ID, finished.Index, finished.MissingResults}) })
}

func (r *submission) update(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
	r.Finished, r.lastUsed = len(r.results), time.Now()
	close(r.changed)
	r.changed = make(chan struct{})
}

func (r *submission) state() runState {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.runState
}

// since returns the results after the first n, and whether they are the last.
func (r *submission) since(n int) (results []result, done bool, changed <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lastUsed = time.Now()
	return r.results[min(n, len(r.results)):], r.Done, r.changed
}

func (r *submission) unusedFor(limit time.Duration) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.Done && time.Since(r.lastUsed) > limit
}

func (a *API) startRun(c echo.Context) error {
	if a.cfg.Runs == nil {
		return refuse(http.StatusForbidden, "a run executes commands on the server's machine; start it with --allow-runs to permit that")
	}
	spec, err := a.readRunSpec(c)
	if err != nil {
		return err
	}
	spec.Submission = uuid.NewString()
	r := &submission{over: make(chan struct{}), changed: make(chan struct{})}
	spec.OnEarlier = r.add
	plan, err := a.cfg.Runs.Plan(c.Request().Context(), spec)
	if err != nil {
		return err
	}
	r.ID, r.Name, r.Total, r.Warnings = spec.Submission, plan.Name, plan.Total, plan.Warnings
	if spec.DryRun {
		r.Chosen, err = plan.Indexes()
		if err != nil {
			plan.Close()
			return err
		}
	}
	r.ctx, r.cancel = context.WithCancel(a.ctx)
	started := r.state()

	a.mu.Lock()
	draining := a.draining
	if !draining {
		a.runs[r.ID] = r
		a.work.Go(func() { a.execute(r, plan) })
	}
	a.mu.Unlock()
	if draining {
		r.cancel()
		plan.Close()
		return errDraining
	}
	return c.JSON(http.StatusCreated, started)
}

func (a *API) execute(r *submission, plan *run.Plan) {
	defer r.cancel()
	stopped := plan.Run(r.ctx, func(finished run.Result) error {
		r.add(finished)
		return nil
	})
	plan.Close()
	close(r.over)
	r.update(func() {
		r.Done = true
		switch {
		case stopped != nil && !errors.Is(stopped, context.Canceled):
			r.Error = stopped.Error()
		case a.ctx.Err() != nil && len(r.results) < r.Total:
			r.Error = "the server was stopped"
		}
	})
}

// awaitCancelled waits for the cancelled runs of this name to wind up, so that
// a client can resume a run as soon as it has cancelled it.
func (a *API) awaitCancelled(name string) {
	a.mu.Lock()
	all := slices.Collect(maps.Values(a.runs))
	a.mu.Unlock()
	for _, r := range all {
		if r.state().Name == name && r.ctx.Err() != nil {
			<-r.over
		}
	}
}

func (a *API) findRun(c echo.Context) (*submission, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if r := a.runs[c.Param("id")]; r != nil {
		return r, nil
	}
	return nil, refuse(http.StatusNotFound, "no run %q; a run is forgotten at a restart, or after --idle-timeout once it is done", c.Param("id"))
}

func (a *API) getRun(c echo.Context) error {
	r, err := a.findRun(c)
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, r.state())
}

func (a *API) cancelRun(c echo.Context) error {
	r, err := a.findRun(c)
	if err != nil {
		return err
	}
	r.cancel()
	return c.JSON(http.StatusOK, r.state())
}

// followRun streams a run's results in the order in which they finished. That
// order is fixed, so a client that lost its connection goes on with ?from=.
func (a *API) followRun(c echo.Context) error {
	r, err := a.findRun(c)
	if err != nil {
		return err
	}
	sent := 0
	if echo.QueryParamsBinder(c).Int("from", &sent).BindError() != nil || sent < 0 {
		return badField("from", "want the number of results to skip")
	}
	out := lineWriter(c)
	for {
		results, done, changed := r.since(sent)
		for _, result := range results {
			summary, err := a.summaryOrTombstone(result.rollout)
			if err != nil {
				return err
			}
			if err := out.Encode(run.Result{Index: result.index, MissingResults: result.missingResults, Summary: summary}); err != nil {
				return err
			}
		}
		sent += len(results)
		if done {
			return nil
		}
		c.Response().Flush()
		select {
		case <-changed:
		case <-c.Request().Context().Done():
			return nil
		}
	}
}
