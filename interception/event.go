package interception

import (
	"context"
	"encoding/json"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/trace"
)

// Rollout is what every event knows of the rollout that it belongs to. The
// zero value serves for a hand-made event in a test.
type Rollout struct {
	trace.Header
	// Workspace is the harness's folder on this machine, if interpose started it.
	Workspace string
	// Workdir and Home are the agent's working folder and home as it sees them, where they are known.
	Workdir, Home string
	// State is for interceptors to keep what they like until the seal, or until
	// [Environment.Score] has run.
	State sync.Map

	tools   *agent.Tools
	ctx     context.Context
	mu      sync.Mutex
	metrics map[string]float64
	// latest lists the conversation of the latest reply.
	latest atomic.Pointer[func() []*trace.Message]
}

// Messages returns the conversation of the rollout's latest reply: all that the
// model saw, and then that reply. It is empty before the first, and after the seal.
func (r *Rollout) Messages() []*trace.Message {
	if latest := r.latest.Load(); latest != nil {
		return (*latest)()
	}
	return nil
}

// Context returns a context that is cancelled when State is no longer needed. Pass it
// to [context.AfterFunc] to free what was kept for the rollout.
func (r *Rollout) Context() context.Context {
	if r.ctx == nil {
		return context.Background()
	}
	return r.ctx
}

// Metric records a number in the trace. The last value of a name stands, and
// one that is not finite is left out.
func (r *Rollout) Metric(name string, value float64) {
	if value-value != 0 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.metrics == nil {
		r.metrics = map[string]float64{}
	}
	r.metrics[name] = value
}

// Metrics returns a copy of the metrics recorded so far.
func (r *Rollout) Metrics() map[string]float64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.metrics)
}

// Request is a model call that is about to be made.
type Request struct {
	Rollout *Rollout
	// Branch is what the request declares itself to be, and [trace.Main] if nothing.
	Branch trace.Branch
	// Agent tells subagents apart, where the harness names them.
	Agent string
	// New holds the harness's messages that the model has not seen, tool results
	// included. It is empty when the same conversation is sampled again.
	New []trace.Message
	// Tools is the list of tools on offer, in Chat Completions form, or nil.
	Tools json.RawMessage

	messages func() []*trace.Message
}

// Messages returns the whole conversation as the model would see it. A message
// keeps its pointer from one request of a rollout to the next, so a caller can
// tell cheaply what it has seen. For a hand-made event it returns New.
func (r *Request) Messages() []*trace.Message {
	if r.messages != nil {
		return r.messages()
	}
	all := make([]*trace.Message, len(r.New))
	for i := range r.New {
		all[i] = &r.New[i]
	}
	return all
}

// Response is a reply of the model that the harness has not seen yet.
type Response struct {
	Rollout *Rollout
	// Branch and Agent are those of the request.
	Branch    trace.Branch
	Agent     string
	Text      string
	Reasoning string
	// ToolCalls holds the calls that no earlier interceptor has answered.
	ToolCalls []*Call
	// Stopping is true if the reply has no calls at all: the model wants to stop,
	// and a [Continue] applies.
	Stopping bool
	// Continued counts the Continues in a row that led to this reply.
	Continued    int
	FinishReason string
	Usage        trace.Usage
}

// Result is what a tool that really ran gave back.
type Result struct {
	Rollout *Rollout
	// Call has the arguments that the model wrote.
	Call    *Call
	Content trace.Content
	IsError bool
	// Late marks one more event after the agent has gone, for effects on files that no result has had. It has
	// no Content, and its Call is the last that was made, which is empty if there was none.
	Late bool

	effects effects
}

// Text returns the text of the result.
func (r *Result) Text() string { return r.Content.Text() }

// Failure reports a failed model call or a failed interceptor.
type Failure struct {
	Rollout *Rollout
	// Cause is [trace.CauseModel], [trace.CauseInterceptor] or [trace.CauseEnvironment].
	Cause trace.Cause
	// Interceptor and Event say which function failed, if one did.
	Interceptor string
	Event       string
	// Message has secrets removed.
	Message string
}

// End reports how a rollout ended.
type End struct {
	Rollout *Rollout
	trace.Ending
}
