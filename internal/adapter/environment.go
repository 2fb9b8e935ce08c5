package adapter

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/adapter/worker"
	"github.com/interpose/interpose/trace"
)

// addEnvironment starts one worker for all of an environment's handlers, so that they share a rollout's state.
func (l *loader) addEnvironment(ctx context.Context, text string, into *Loaded) error {
	s, err := parseSpec(text)
	if err != nil || s.kind != pythonFile && s.kind != process && s.kind != socket {
		return errors.Join(err, errors.New("an environment is a .py file, process:COMMAND or unix:PATH"))
	}
	w, err := startWorker(ctx, s, l.host)
	if err != nil {
		return err
	}
	l.workers = append(l.workers, w)
	if len(w.Handlers) == 0 {
		return errors.New("it has no handlers; decorate a function, as with @interpose.tool")
	}
	into.Environment, err = l.host.environmentOf(w, s)
	if err != nil {
		return err
	}
	return l.enlist(s, l.host, interceptorsOf(w))
}

func (h Host) environmentOf(w *worker.Worker, s *spec) (*interception.Environment, error) {
	env := &interception.Environment{Save: w.State, Restore: func(r *interception.Rollout, state json.RawMessage) error {
		w.SetState(r, state)
		return nil
	}}
	peer := &envelope.Peer{Ask: w.Ask}
	for _, tool := range handlersFor(w, envelope.OnTool) {
		if string(tool.Parameters) == "null" {
			tool.Parameters = nil
		}
		env.Tools = append(env.Tools, interception.Tool{
			Name: tool.Name, Description: tool.Description, Parameters: tool.Parameters,
			Timeout: cmp.Or(s.timeout, seconds(tool.Timeout)), Run: decider(h, peer.Tool(tool.Name)),
		})
	}
	for _, user := range handlersFor(w, envelope.OnUser) {
		if env.User != nil {
			return nil, fmt.Errorf("it has two users, %s and %s; keep one", env.User.Name, user.Name)
		}
		env.User = &interception.User{Name: user.Name, Timeout: cmp.Or(s.timeout, seconds(user.Timeout)), Reply: decider(h, peer.User(user.Name))}
	}
	rewards := &Rewards{h, w, handlersFor(w, envelope.OnReward), s.timeout}
	env.GroupScorers = rewards.GroupScorers()
	if len(rewards.functions) > 0 {
		env.ScoreName = rewards.functions[0].Name
		env.Score = func(ctx context.Context, r *interception.Rollout, t *trace.Trace) ([]trace.Score, error) {
			return rewards.scoreWith(ctx, r, t), nil
		}
	}
	return env, nil
}
