package adapter

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/adapter/worker"
	"github.com/interpose/interpose/internal/answer"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/timelimit"
	"github.com/interpose/interpose/trace"
)

// Rewards runs the @reward functions of a Python file. It is safe for concurrent use.
type Rewards struct {
	host      Host
	worker    *worker.Worker
	functions []worker.Handler
	timeout   time.Duration
}

// LoadRewards starts a worker for the file that a SPEC names. ctx bounds only the start.
func LoadRewards(ctx context.Context, text string, host Host) (_ *Rewards, err error) {
	if host, err = host.connect(ctx); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			host.judgeClient.Close()
			err = host.clean(about("rewards", text, err))
		}
	}()
	s, err := parseSpec(text)
	if err != nil {
		return nil, err
	}
	if s.kind != pythonFile && s.kind != socket {
		return nil, errors.New("want a .py file")
	}
	w, err := startWorker(ctx, s, host)
	if err != nil {
		return nil, err
	}
	functions := handlersFor(w, envelope.OnReward)
	if len(handlersFor(w, envelope.OnReward, envelope.OnGroupReward)) == 0 {
		w.Close()
		return nil, errors.New("it has no reward functions; decorate one with @interpose.reward")
	}
	return &Rewards{host, w, functions, s.timeout}, nil
}

// Names returns the name of each function's score, but for those of groups.
func (r *Rewards) Names() []string {
	names := make([]string, len(r.functions))
	for i, f := range r.functions {
		names[i] = trace.Score{Name: f.Name, Agent: f.Agent}.FullName()
	}
	return names
}

// Close ends the worker.
func (r *Rewards) Close() {
	r.worker.Close()
	r.host.judgeClient.Close()
}

// Score returns one score for each function, with Error set if that failed, and
// then the metrics that they recorded, as scores of weight 0. workspace is ""
// if there is none.
func (r *Rewards) Score(ctx context.Context, t *trace.Trace, workspace string) []trace.Score {
	rollout := &interception.Rollout{Header: t.Header, Workspace: workspace}
	defer r.worker.Release(rollout)
	if err := r.restore(rollout, t); err != nil {
		return []trace.Score{ending.FailedScore(r.Names()[0], err, err.Error(), false)}
	}
	return r.scoreWith(ctx, rollout, t)
}

// restore gives the rewards of an environment's file the state that a rollout ended with.
func (r *Rewards) restore(rollout *interception.Rollout, t *trace.Trace) error {
	leftState := func(h worker.Handler) bool {
		return slices.ContainsFunc(t.Receipts, func(r trace.Receipt) bool {
			return r.Interceptor == h.Name && (r.State != nil || r.Unsaved != "")
		})
	}
	isEnvironment := len(handlersFor(r.worker, envelope.OnTool, envelope.OnUser)) > 0
	if !isEnvironment && !slices.ContainsFunc(r.worker.Handlers, leftState) {
		return nil
	}
	for _, receipt := range slices.Backward(t.Receipts) {
		switch {
		case receipt.Unsaved != "":
			return errors.New("its rollout.state was not saved: " + receipt.Unsaved)
		case receipt.State != nil:
			r.worker.SetState(rollout, receipt.State)
			return nil
		}
	}
	return nil
}

// scoreWith is Score for a rollout that the worker may know already.
func (r *Rewards) scoreWith(ctx context.Context, rollout *interception.Rollout, t *trace.Trace) []trace.Score {
	before := rollout.Metrics()
	given := &envelope.Reward{Trace: t, Answer: answer.Of(t)}
	var scores []trace.Score
	for _, f := range r.functions {
		ctx, judged := collectVerdicts(ctx)
		value, note, err := r.call(ctx, f, rollout, given)
		score := trace.Score{Name: f.Name, Value: value}
		if err != nil {
			score = ending.FailedScore(f.Name, err, r.host.redact(err.Error()), f.Weight == 0)
		}
		score.Weight, score.Note = f.Weight, r.host.redact(cmp.Or(note, judged.String()))
		score.Agent = f.Agent
		score.Name = score.FullName()
		scores = append(scores, score)
	}
	metrics := rollout.Metrics()
	maps.DeleteFunc(metrics, func(name string, value float64) bool {
		old, inTrace := before[name]
		return inTrace && old == value
	})
	for _, name := range r.Names() {
		delete(metrics, name) // the later score of a name would hide the function's
	}
	for _, name := range slices.Sorted(maps.Keys(metrics)) {
		scores = append(scores, trace.Score{Name: name, Value: metrics[name]})
	}
	return scores
}

func (r *Rewards) call(ctx context.Context, f worker.Handler, rollout *interception.Rollout, given *envelope.Reward) (value float64, note string, err error) {
	answer, err := r.ask(ctx, f, &envelope.Event{Source: rollout, Reward: given})
	if err != nil {
		return 0, "", err
	}
	if answer.Value == nil {
		return 0, "", errors.New(`the answer has no "value"`)
	}
	return *answer.Value, answer.Note, nil
}

// ask puts an event to a function, within its time.
func (r *Rewards) ask(ctx context.Context, f worker.Handler, e *envelope.Event) (*envelope.Answer, error) {
	if timeout := cmp.Or(r.timeout, seconds(f.Timeout)); timeout > 0 { // else the caller's limit is the only one
		var cancel context.CancelFunc
		ctx, cancel = timelimit.With(ctx, timeout)
		defer cancel()
	}
	e.Format, e.Event, e.Handler = envelope.Format, f.Event, f.Name
	answer, err := r.worker.Ask(ctx, e)
	if err != nil {
		return nil, err
	}
	_, err = e.Apply(answer)
	return answer, err
}
