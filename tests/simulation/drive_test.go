package simulation

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/interpose/interpose/harnesses"
	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/control"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/sandbox"
	product "github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/trace"
)

// A driver takes one task through the product, and returns its attempts.
type driver func(ctx context.Context, task int) []*rollout

func (w *world) enforce() ic.Enforce {
	if w.hooks {
		return ic.Hook
	}
	return ic.Withhold
}

// runner returns the driver of a `run`.
func (w *world) runner(ctx context.Context, binary string) (driver, error) {
	cfg := product.Config{
		Server: w.server, Store: w.store, Harness: harness{w.enforce()}, Binary: binary, Sandbox: product.Sandbox{Kind: sandbox.None},
		Scorers: []product.Scorer{{Name: "points", Score: w.scorePoints}, {Name: "metric", Score: w.scoreMetric}},
		Weights: map[string]float64{"metric": 0}, Timeout: deadline, Retries: rolloutTries - 1, Concurrency: 3,
	}
	if w.priced {
		cfg.FaultReward = new(prices["scorer"])
	}
	runner, err := product.NewRunner(ctx, cfg)
	task, _ := product.ParseTask([]byte(`{"prompt": "Earn points.", "check": "enough"}`))
	return func(ctx context.Context, index int) (tries []*rollout) {
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		workspace := ""
		ctx = sandbox.WithStandIn(ctx, func(spec sandbox.Spec) (sandbox.Box, error) {
			if spec.Workspace != workspace { // or else it is for the check
				workspace = spec.Workspace
				tries = append(tries, w.newRollout(index, len(tries)))
			}
			r := tries[len(tries)-1]
			r.stop = stop
			switch r.start {
			case noSandbox:
				return nil, errors.New("the image is missing")
			case noDisk:
				return nil, ending.Bystander(errors.New("no space left"))
			}
			return &box{rollout: r, folder: filepath.Dir(spec.Dir)}, nil
		})
		job := product.Job{Task: task, Options: ic.Options{MaxTurns: w.maxTurns}}
		job.Options.Run, job.Options.TaskID = fmt.Sprint(w.seed), fmt.Sprint(index)
		summary, err := runner.Run(ctx, job)
		last := tries[len(tries)-1]
		last.id = summary.ID
		if err != nil && last.end != scoresLost {
			w.errorf("task %d: %v", index, err)
		}
		return tries
	}, err
}

type harness struct{ enforce ic.Enforce }

func (h harness) Info() harnesses.Info { return harnesses.Info{Name: "simulated", Enforce: h.enforce} }

func (harness) Processes(r harnesses.Rollout) ([]harnesses.Process, error) {
	return []harnesses.Process{{Args: []string{"agent", path.Base(r.URL), r.Key}}}, nil
}

// box is a sandbox in which the agent and the check are functions.
type box struct {
	sandbox.Box
	rollout *rollout
	folder  string
	server  http.Handler
}

func (b *box) Inside() sandbox.Inside { return sandbox.Inside{Workspace: b.folder, Home: b.folder} }
func (b *box) Serve(h http.Handler)   { b.server = h }
func (b *box) Kill() error            { return nil }
func (b *box) Close()                 {}

func (b *box) Run(ctx context.Context, c sandbox.Command) (sandbox.Result, error) {
	r := b.rollout
	if c.Args[0] == "agent" {
		r.register(c.Args[1])
		defer r.leave()
		code, err := (&agent{rollout: r, server: b.server, key: c.Args[2]}).run(ctx)
		return sandbox.Result{Code: code}, err
	}
	switch {
	case r.end == checkKilled:
		return sandbox.Result{Code: 137}, nil
	case r.end == checkHangs:
		<-ctx.Done()
		return sandbox.Result{}, context.Cause(ctx)
	case r.points.Load() < checkNeeds:
		return sandbox.Result{Code: 1}, nil
	}
	return sandbox.Result{}, nil
}

func (w *world) scorePoints(_ context.Context, t *trace.Trace, _ string) ([]trace.Score, error) {
	r := w.rollout(t.ID)
	jostled := r.end == scorerJostled && r.firstTime(scorerJostled)
	switch {
	case r.end == scorerRaises:
		return nil, errors.New("the scorer is broken")
	case r.end == scorerBystander, jostled:
		return nil, ending.Bystander(errors.New("a neighbour stuck the worker"))
	}
	return []trace.Score{{Name: "points", Value: float64(r.points.Load()), Weight: 1}}, nil
}

func (w *world) scoreMetric(_ context.Context, t *trace.Trace, _ string) ([]trace.Score, error) {
	if w.rollout(t.ID).end == metricRaises {
		return nil, errors.New("the metric is broken")
	}
	return []trace.Score{{Name: "metric", Value: 1000, Weight: 1}}, nil
}

// trainer returns the driver of a trainer that runs its own agents against `serve`.
func (w *world) trainer() (_ driver, stop func(), _ error) {
	const adminKey, idleTimeout = "admin", 3 * time.Hour
	api, err := control.New(control.Config{
		Store: w.store, Server: w.server, AdminKey: adminKey, MaxBody: 1 << 16, IdleTimeout: idleTimeout, Metrics: prometheus.NewRegistry(),
	})
	return func(ctx context.Context, index int) []*rollout {
		var opened struct {
			ID  string
			Key string `json:"api_key"`
		}
		post(ctx, api, "/api/rollouts", adminKey, object{"enforce": w.enforce(), "max_turns": w.maxTurns, "timeout": deadline.Seconds()}, &opened)
		r, route := w.newRollout(index, 0), "/api/rollouts/"+opened.ID
		r.register(opened.ID)
		post(ctx, api, route+"/scores", adminKey, object{"name": "length", "value": partialScore}, nil)

		code, _ := (&agent{rollout: r, server: api, key: opened.Key}).run(ctx)
		r.leave()
		if r.end == trainerLate {
			sleep(ctx, deadline+pauseTime+idleTimeout+time.Minute) // a request may be held until the deadline
		}
		seal := object{"reward": r.points.Load(), "status": []string{"completed", "failed"}[code]}
		status := post(ctx, api, route+"/seal", adminKey, seal, nil)
		if r.end == sealFails && status == http.StatusInternalServerError {
			sleep(ctx, time.Second)
			status = post(ctx, api, route+"/seal", adminKey, seal, nil)
		}
		// A seal whose reward could have changed nothing need not be refused.
		summary, _ := w.store.Summary(r.id)
		dropped := r.end == trainerLate && summary.FixedReward == nil
		if status != map[bool]int{false: http.StatusOK, true: http.StatusConflict}[dropped] {
			w.errorf("task %d: the seal got %d", index, status)
		}
		return []*rollout{r}
	}, api.Close, err
}
