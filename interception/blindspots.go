package interception

import (
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"
)

// blindSpots tells the user, once for each server, where the agent keeps the
// interceptors from seeing its calls as calls.
type blindSpots struct {
	log zerolog.Logger
	// guarded is true if an interceptor waits for calls or results.
	guarded bool

	sampled, called    atomic.Bool
	noCalls, retelling sync.Once
}

// sealed takes note of one rollout. An agent that offers no tools will make no
// call in a later one either, so that need not wait for the server to close.
func (b *blindSpots) sealed(called, sampled, offeredTools bool) {
	if called {
		b.called.Store(true)
	}
	if sampled {
		b.sampled.Store(true)
	}
	if sampled && !offeredTools {
		b.warnIfNoCalls()
	}
}

func (b *blindSpots) warnIfNoCalls() {
	if !b.guarded || !b.sampled.Load() || b.called.Load() {
		return
	}
	b.noCalls.Do(func() {
		b.log.Warn().Msg("the guards on tool calls and results saw nothing: no tool call was made. " +
			"If the agent reads commands out of the model's text, they ran unguarded; give it a profile with [calls] (--harness FILE.toml)")
	})
}

func (b *blindSpots) warnOfRetelling() {
	b.retelling.Do(func() {
		b.log.Warn().Msg("the agent sent new text where a tool result was due, so that text is put to on_tool_result. " +
			"If it is a helper's prompt and no result, label that request with the header x-interpose-branch: side or subagent")
	})
}
