package envelope

import (
	"context"
	"slices"

	"github.com/interpose/interpose/interception"
)

// Peer is a party outside the process that answers events.
type Peer struct {
	// Ask keeps the state that the peer gives, and may change the event. It must return when ctx is done.
	Ask func(ctx context.Context, e *Event) (*Answer, error)
}

func (p *Peer) ask(ctx context.Context, handler string, e *Event) ([]interception.Action, error) {
	e.Format, e.Handler = Format, handler
	answer, err := p.Ask(ctx, e)
	if err != nil {
		return nil, err
	}
	return e.Apply(answer)
}

// Tool returns the Run of an environment's tool that is the peer's handler.
func (p *Peer) Tool(handler string) func(context.Context, *interception.Call) ([]interception.Action, error) {
	return func(ctx context.Context, c *interception.Call) ([]interception.Action, error) {
		return p.ask(ctx, handler, &Event{Event: OnTool, Source: c.Rollout, Call: new(call(c)), call: c})
	}
}

// User returns the Reply of an environment's user that is the peer's handler.
func (p *Peer) User(handler string) func(context.Context, *interception.Response) ([]interception.Action, error) {
	return func(ctx context.Context, r *interception.Response) ([]interception.Action, error) {
		return p.ask(ctx, handler, &Event{Event: OnUser, Source: r.Rollout, Response: response(r)})
	}
}

// Interceptor returns an interceptor, still unnamed, that puts these events to
// the peer's handler.
func (p *Peer) Interceptor(handler string, events []string) interception.Interceptor {
	ask := func(ctx context.Context, e *Event) ([]interception.Action, error) { return p.ask(ctx, handler, e) }
	tell := func(ctx context.Context, e *Event) error {
		_, err := ask(ctx, e)
		return err
	}
	return Only(events, interception.Interceptor{
		OnStart: func(ctx context.Context, r *interception.Rollout) error {
			return tell(ctx, &Event{Event: OnStart, Source: r})
		},
		OnRequest: func(ctx context.Context, r *interception.Request) ([]interception.Action, error) {
			return ask(ctx, &Event{Event: OnRequest, Source: r.Rollout, Request: request(r)})
		},
		OnResponse: func(ctx context.Context, r *interception.Response) ([]interception.Action, error) {
			return ask(ctx, &Event{Event: OnResponse, Source: r.Rollout, Response: response(r)})
		},
		OnToolCall: func(ctx context.Context, c *interception.Call) ([]interception.Action, error) {
			return ask(ctx, &Event{Event: OnToolCall, Source: c.Rollout, Call: new(call(c)), call: c})
		},
		OnToolResult: func(ctx context.Context, r *interception.Result) ([]interception.Action, error) {
			return ask(ctx, &Event{Event: OnToolResult, Source: r.Rollout, Result: result(r)})
		},
		OnError: func(ctx context.Context, f *interception.Failure) error {
			return tell(ctx, &Event{Event: OnError, Source: f.Rollout, Error: &Failure{f.Cause, f.Interceptor, f.Event, f.Message}})
		},
		OnEnd: func(ctx context.Context, e *interception.End) error {
			return tell(ctx, &Event{Event: OnEnd, Source: e.Rollout, End: &End{e.Status, e.Cause, e.Reason}})
		},
	})
}

// Only returns in without its functions for any other events than these.
func Only(events []string, in interception.Interceptor) interception.Interceptor {
	if !slices.Contains(events, OnStart) {
		in.OnStart = nil
	}
	if !slices.Contains(events, OnRequest) {
		in.OnRequest = nil
	}
	if !slices.Contains(events, OnResponse) {
		in.OnResponse = nil
	}
	if !slices.Contains(events, OnToolCall) {
		in.OnToolCall = nil
	}
	if !slices.Contains(events, OnToolResult) {
		in.OnToolResult = nil
	}
	if !slices.Contains(events, OnError) {
		in.OnError = nil
	}
	if !slices.Contains(events, OnEnd) {
		in.OnEnd = nil
	}
	return in
}
