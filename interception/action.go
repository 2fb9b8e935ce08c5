package interception

import "github.com/interpose/interpose/trace"

// Action is something that an interceptor does about an event. The types of
// this package that implement it are passed by value.
type Action interface {
	// decision is the word for the action in a receipt.
	decision() string
}

// Terminate ends the rollout. What was intercepted is recorded and not
// delivered, no further tool starts, and no scorer replaces Reward.
type Terminate struct {
	Reason string
	Reward float64
}

// ToolMessage answers the call with this ID. The tool does not run, and the
// model sees exactly Content as its result.
type ToolMessage struct {
	ID      string
	Content trace.Content
	IsError bool
}

// Ask holds a call until a person has allowed it. The question is put once every
// interceptor has seen the call, and only if none has answered it. With no
// [Config.Approve] the call is denied at once, and the model sees Question.
type Ask struct {
	Question string
}

// Arguments changes what a call runs with. The model still sees the call as it
// wrote it. If the harness cannot be given the change, the rollout fails.
type Arguments struct {
	// JSON is the whole new arguments object.
	JSON string
}

// AssistantMessage replaces a reply, calls and all, with this text.
type AssistantMessage struct {
	Text string
}

// MaxContinues is how many [Continue] actions take effect in a row. The receipt of
// a further one says that it had none.
const MaxContinues = 8

// Continue keeps a model going that wants to stop. The harness does not see the
// reply; the model is sent Text as a user message, and is sampled again.
type Continue struct {
	Text string
}

// Replace changes what the model sees of a message or a result, now and on every
// later turn.
type Replace struct {
	// Index is the message's place in [Request.New]. It is 0 for a [Result].
	Index   int
	Content trace.Content
	// IsError changes that flag of a tool result, unless it is nil.
	IsError *bool
}

// Drop keeps a user message from the model, now and on every later turn. If that
// leaves the model nothing to answer, it is not called, and the harness gets
// Reason as the reply.
type Drop struct {
	// Index is the message's place in [Request.New].
	Index  int
	Reason string
}

// Note adds a user message that the model sees and the harness does not.
type Note struct {
	Text string
}

// Sampling overrides request settings, such as "temperature" or "max_tokens",
// by their Chat Completions names. As an action it holds for one model call.
// A nil value removes the setting.
type Sampling map[string]any

func (Terminate) decision() string        { return "terminate" }
func (ToolMessage) decision() string      { return "answer" }
func (Ask) decision() string              { return "ask" }
func (AssistantMessage) decision() string { return "replace" }
func (Drop) decision() string             { return "drop" }
func (Replace) decision() string          { return "rewrite" }
func (Arguments) decision() string        { return "rewrite" }
func (Continue) decision() string         { return "continue" }
func (Note) decision() string             { return "note" }
func (Sampling) decision() string         { return "sampling" }

// decisions lists the words of a receipt, weightiest first.
var decisions = []string{"terminate", "undo", "answer", "ask", "replace", "drop", "rewrite", "continue", "note", "sampling", "mask", "reward", "allow"}
