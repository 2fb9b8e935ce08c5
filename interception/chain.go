package interception

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/timelimit"
	"github.com/interpose/interpose/trace"
)

// The events, by their names in receipts.
const (
	onStart      = "on_start"
	onRequest    = "on_request"
	onResponse   = "on_response"
	onToolCall   = "on_tool_call"
	onToolResult = "on_tool_result"
	onError      = "on_error"
	onEnd        = "on_end"
)

// chain holds, for each event, the interceptors that handle it, in the order in
// which they run.
type chain map[string][]*Interceptor

func newChain(interceptors []Interceptor) (chain, error) {
	sorted := slices.Clone(interceptors)
	slices.SortStableFunc(sorted, func(a, b Interceptor) int { return cmp.Compare(a.Priority, b.Priority) })
	c, names := chain{}, map[string]bool{}
	for i := range sorted {
		ic := &sorted[i]
		switch {
		case ic.Name == "":
			return nil, errors.New("an interceptor has no name; receipts need one")
		case names[ic.Name]:
			return nil, fmt.Errorf("two interceptors are named %q; rename one", ic.Name)
		case ic.Timeout < 0:
			return nil, fmt.Errorf("interceptor %s: the timeout is negative", ic.Name)
		case !slices.Contains([]FailureMode{"", Fail, Block, Ignore}, ic.OnFailure):
			return nil, fmt.Errorf("interceptor %s: on_failure is %q; use fail, block or ignore", ic.Name, ic.OnFailure)
		}
		names[ic.Name] = true
		for event, set := range map[string]bool{
			onStart: ic.OnStart != nil, onRequest: ic.OnRequest != nil, onResponse: ic.OnResponse != nil,
			onToolCall: ic.OnToolCall != nil, onToolResult: ic.OnToolResult != nil,
			onError: ic.OnError != nil, onEnd: ic.OnEnd != nil,
		} {
			if set {
				c[event] = append(c[event], ic)
			}
		}
	}
	return c, nil
}

func (c chain) handles(event string) bool { return len(c[event]) > 0 }

// judge runs a chain for one rollout, one event at a time.
type judge struct {
	chain   chain
	conv    *conversation.Conversation
	rollout *Rollout
	person  *person
	// env is nil if there is no environment.
	env   *environment
	saved savedState
	// files is nil unless they are tracked, and undo also where they are only a record.
	files *files.Log
	undo  func(call string, _ files.Effects) *ending.Report
	// secrets are removed from the errors of interceptors.
	secrets []string
	log     zerolog.Logger
	// time is told how long the interceptors take.
	time *timeUse
	// receipts grows with every run, until its owner takes it.
	receipts []trace.Receipt
	// observe, if not nil, is told of every run.
	observe func(_ trace.Receipt, given any, _ []Action)
}

// cite points the latest receipts of an event at the node that the event was about.
func (j *judge) cite(event string, n *conversation.Node) {
	for i := range j.receipts {
		if r := &j.receipts[i]; r.Event == event && r.Node == nil {
			r.Node = n.Ref()
		}
	}
}

// invocation is one interceptor's function, with the event that it is to be given.
type invocation struct {
	// given is nil for an event that takes no actions.
	given any
	run   func(context.Context) ([]Action, error)
}

func acting[E any](f func(context.Context, E) ([]Action, error), event E) invocation {
	return invocation{event, func(ctx context.Context) ([]Action, error) { return f(ctx, event) }}
}

func observing[E any](f func(context.Context, E) error, event E) invocation {
	return invocation{nil, func(ctx context.Context) ([]Action, error) { return nil, f(ctx, event) }}
}

// stage is one event on its way down the chain.
type stage struct {
	event      string
	toolCallID string
	// bind returns ic's function, bound to the event as it now stands.
	bind func(ic *Interceptor) invocation
	// check refuses an action that does not fit. Terminate, Reward and Mask always do.
	check func(Action) error
	// apply carries out one interceptor's checked actions, and reports whether
	// they end the chain.
	apply func([]Action, *trace.Receipt) (final bool)
	// block returns the actions that keep the event from its reader, who gets
	// notice instead. It is nil where there is nothing to block.
	block func(notice string) []Action
}

// run takes st down the chain. It returns an ending if an interceptor terminated
// the rollout or failed it, or if ctx ended first; in no such case may the event
// go on to its reader.
func (j *judge) run(ctx context.Context, st stage) *ending.Report {
	for _, ic := range j.chain[st.event] {
		end, final := j.runOne(ctx, st, ic)
		if end != nil || final {
			return end
		}
	}
	return nil
}

func (j *judge) runOne(ctx context.Context, st stage, ic *Interceptor) (end *ending.Report, final bool) {
	receipt := trace.Receipt{Interceptor: ic.Name, Event: st.event, ToolCallID: st.toolCallID, Started: time.Now()}
	bound := st.bind(ic)
	backToOwnModels := j.time.waitingForAnyModel()
	done := func() {}
	if !isEnvironments(st.event) { // whose time is the policy's, like that of the agent's own tools
		done = j.time.intercepting()
	}
	actions, err := invoke(ctx, cmp.Or(ic.Timeout, DefaultTimeout), bound.run)
	done()
	backToOwnModels()
	receipt.DurationMS = float64(time.Since(receipt.Started).Microseconds()) / 1000
	if ctx.Err() != nil {
		return ending.Stopped.Because("ended while " + ic.Name + " was running"), true
	}
	if err == nil {
		err = checkAll(st, ic.Name, actions)
	}
	if err == nil {
		receipt.Decision = weightiest(actions)
		noteCredit(actions, &receipt)
		end = termination(actions)
	} else {
		receipt.Decision, receipt.Error = "error", redact.Secrets(err.Error(), j.secrets...)
		actions, end = j.failed(st, ic, err, receipt.Error)
	}
	if len(actions) > 0 {
		final = st.apply(actions, &receipt)
	}
	if end != nil && err == nil {
		receipt.Reason = end.Reason
	}

	j.noteState(&receipt)
	j.receipts = append(j.receipts, receipt)
	if j.observe != nil {
		j.observe(receipt, bound.given, actions)
	}
	if err != nil && st.event != onError {
		cause := trace.CauseInterceptor
		if isEnvironments(st.event) {
			cause = trace.CauseEnvironment
		}
		j.failure(ctx, Failure{Cause: cause, Interceptor: ic.Name, Event: st.event, Message: receipt.Error})
	}
	return end, final
}

// weightiest returns the word that a receipt has for these actions.
func weightiest(actions []Action) string {
	first := len(decisions) - 1
	for _, a := range actions {
		first = min(first, slices.Index(decisions, a.decision()))
	}
	return decisions[first]
}

// termination returns the ending of the first Terminate among actions, or nil.
func termination(actions []Action) *ending.Report {
	for _, a := range actions {
		if t, ok := a.(Terminate); ok {
			return ending.Terminate(t.Reason, t.Reward)
		}
	}
	return nil
}

func checkAll(st stage, interceptor string, actions []Action) error {
	for _, a := range actions {
		var err error
		switch a := a.(type) {
		case nil:
			err = errors.New("returned a nil action")
		case Terminate:
			if a.Reward-a.Reward != 0 {
				err = fmt.Errorf("returned Terminate with the reward %v, which is not a finite number", a.Reward)
			}
		case Reward:
			err = a.check(interceptor)
		case Mask:
			err = a.check()
		default:
			err = st.check(a)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// failed returns what ic's failure mode makes of its error, whose text is message.
// A bystander is not blocked: it would be scored on what a neighbour made of its work.
func (j *judge) failed(st stage, ic *Interceptor, err error, message string) ([]Action, *ending.Report) {
	j.log.Warn().Str("interceptor", ic.Name).Str("event", st.event).Msg(message)
	switch {
	case isEnvironments(st.event):
		return nil, ending.EnvironmentFailed.For(err, fmt.Sprintf("the environment's %s %s failed: %s", st.event, ic.Name, message))
	case ic.OnFailure == Ignore || st.event == onError:
		return nil, nil
	case ic.OnFailure == Block && st.block != nil && !ending.IsBystander(err):
		// The error itself could tell the policy how the guard works.
		return st.block("Blocked: this could not be checked."), nil
	}
	reason := fmt.Sprintf("interceptor %s failed in %s: %s", ic.Name, st.event, message)
	return nil, ending.InterceptorFailed.For(err, reason)
}

// invoke runs f on a goroutine of its own, so that one that ignores its context
// can be left behind.
func invoke(ctx context.Context, timeout time.Duration, f func(context.Context) ([]Action, error)) ([]Action, error) {
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	ctx, cancel := timelimit.With(ctx, timeout)
	defer cancel()
	type result struct {
		actions []Action
		err     error
	}
	done := make(chan result, 1)
	go func() {
		r := result{err: errors.New("its goroutine exited")}
		defer func() {
			if p := recover(); p != nil {
				r.err = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
			}
			done <- r
		}()
		r.actions, r.err = f(ctx)
	}()
	select {
	case r := <-done:
		if ctx.Err() == nil {
			return r.actions, r.err
		}
	case <-ctx.Done():
	}
	return nil, fmt.Errorf("timed out after %s", timeout)
}
