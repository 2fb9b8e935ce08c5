package interception

import (
	"context"
	"time"
)

// DefaultTimeout bounds one run of an interceptor that sets no Timeout.
const DefaultTimeout = 60 * time.Second

// Interceptor judges what crosses between a harness and its model. Each On
// function may be nil. The ones that return actions allow the event by
// returning none, and each of them may also return [Reward] and [Mask].
//
// An interceptor sees each message, reply, call and result once. The events of
// one rollout come one at a time, and those of different rollouts concurrently.
// Events must not be modified. The context is cancelled at the Timeout and when
// the rollout ends; what a function returns after that is discarded.
//
// An error, a panic, a timeout or an action that does not fit the event is a
// failure, and OnFailure says what follows.
type Interceptor struct {
	// Name identifies the interceptor in receipts. It must be unique in a server.
	Name string
	// Priority orders the chain: lower first, then in the order given. Each
	// interceptor sees the output of the one before.
	Priority int
	// Timeout bounds each run. Zero means [DefaultTimeout].
	Timeout time.Duration
	// OnFailure is [Fail] if empty.
	OnFailure FailureMode
	// TrackFiles and Watch add to those of the [Config], for an interceptor that needs them.
	TrackFiles bool
	Watch      []string

	// OnStart runs once, before the harness starts.
	OnStart func(context.Context, *Rollout) error
	// OnRequest runs before each model call. It may return [Replace], [Drop],
	// [Note], [Sampling] and [Terminate].
	OnRequest func(context.Context, *Request) ([]Action, error)
	// OnResponse runs before the harness sees a reply. It may return
	// [ToolMessage], [AssistantMessage], [Continue] and [Terminate].
	OnResponse func(context.Context, *Response) ([]Action, error)
	// OnToolCall runs just before a call does. It may return [ToolMessage],
	// [Arguments], [Ask] and [Terminate].
	OnToolCall func(context.Context, *Call) ([]Action, error)
	// OnToolResult runs on each real result, as the model would see it. It may
	// return [Replace], [Note], [Undo] and [Terminate].
	OnToolResult func(context.Context, *Result) ([]Action, error)
	// OnError observes a failed model call, or another function's failure. Its
	// own failure is recorded and changes nothing.
	OnError func(context.Context, *Failure) error
	// OnEnd runs once, after the harness has ended and before the seal.
	OnEnd func(context.Context, *End) error
}

// FailureMode says what follows when an interceptor fails.
type FailureMode string

const (
	// Fail ends the rollout as failed, with a reply that no client retries.
	Fail FailureMode = "fail"
	// Block keeps the call from running, or the message from its reader, and lets
	// the rollout go on. In OnStart and OnEnd, where there is nothing to block,
	// it is Fail.
	Block FailureMode = "block"
	// Ignore carries on as if the interceptor had allowed the event. It is for observers.
	Ignore FailureMode = "ignore"
)
