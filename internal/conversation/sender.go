package conversation

import (
	"bytes"
	"encoding/json"

	"github.com/interpose/interpose/trace"
)

// Sender is what tells the agents and helpers of one rollout apart.
type Sender struct {
	label Label
	tools json.RawMessage
	// system is the request's system prompt, or nil.
	system *Mapping
}

// Sender returns the sender of the request.
func (p *Placement) Sender() Sender {
	sender := Sender{label: p.Label, tools: p.Tools}
	if len(p.steps) > 0 && p.steps[0].role == trace.System {
		sender.system = p.steps[0].mapping
	}
	return sender
}

// SameAgent reports whether the request seems to come from other. An agent may change
// its system prompt or its tools, but not both at once.
func (p *Placement) SameAgent(other Sender) bool {
	mine := p.Sender()
	switch {
	case mine.label.Agent != other.label.Agent, (mine.tools == nil) != (other.tools == nil):
		return false
	case mine.tools == nil:
		return mine.system == other.system
	case mine.system != nil && mine.system == other.system:
		return true
	}
	return bytes.Equal(mine.tools, other.tools)
}
