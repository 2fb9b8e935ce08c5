package adapter

import (
	"cmp"
	"context"
	"errors"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/adapter/worker"
	"github.com/interpose/interpose/internal/answer"
	"github.com/interpose/interpose/trace"
)

// GroupScorers returns the file's @group_reward functions.
func (r *Rewards) GroupScorers() (scorers []interception.GroupScorer) {
	for _, f := range handlersFor(r.worker, envelope.OnGroupReward) {
		scorers = append(scorers, interception.GroupScorer{Name: f.Name, Weight: f.Weight, Score: func(ctx context.Context, traces []*trace.Trace) ([]trace.Score, error) {
			scores, err := r.scoreGroup(ctx, f, traces)
			return scores, r.host.clean(err)
		}})
	}
	return scorers
}

func (r *Rewards) scoreGroup(ctx context.Context, f worker.Handler, traces []*trace.Trace) ([]trace.Score, error) {
	first := &interception.Rollout{Header: traces[0].Header}
	defer r.worker.Release(first)
	group := &envelope.Group{Traces: traces}
	for _, t := range traces {
		group.Answers = append(group.Answers, answer.Of(t))
	}
	ctx, judged := collectVerdicts(ctx)
	given, err := r.ask(ctx, f, &envelope.Event{Source: first, Group: group})
	if err != nil {
		return nil, err
	}
	if given.Values == nil || given.Notes != nil && len(given.Notes) != len(given.Values) {
		return nil, errors.New(`the answer needs "values", and as many "notes" or none`)
	}
	scores := make([]trace.Score, len(given.Values))
	for i, value := range given.Values {
		if value == nil {
			return nil, errors.New(`one of the "values" is null`)
		}
		scores[i].Value = *value
		if given.Notes != nil {
			scores[i].Note = given.Notes[i]
		}
		scores[i].Note = r.host.redact(cmp.Or(scores[i].Note, judged.String()))
	}
	return scores, nil
}
