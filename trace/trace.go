// Package trace defines the record of a rollout: canonical messages, the graph
// that they form, the tool-call ledger and the training rows derived from them.
// It does no I/O.
//
// The graph is the model view. The path from a root to a sampled node is the
// conversation that the model was sent when it wrote that node.
package trace

import (
	"encoding/json"
	"slices"
	"time"
)

// Format names the JSON form of a [Trace].
const Format = "interpose.trace.v1"

// Trace is everything recorded of one rollout.
type Trace struct {
	Format string `json:"format"`
	Summary
	// ScoreNotes holds the note of each score whose latest attempt has one.
	ScoreNotes map[string]string `json:"score_notes,omitempty"`
	// Nodes is in order of creation: Nodes[i].ID is i, and a parent precedes
	// its children.
	Nodes []Node `json:"nodes"`
	// ToolCalls is the ledger, in the order in which the calls were made.
	ToolCalls  []LedgerEntry `json:"tool_calls"`
	ModelCalls []ModelCall   `json:"model_calls"`
	Receipts   []Receipt     `json:"receipts"`
	// Files is empty unless the rollout's files were tracked. It is stored and sealed,
	// and is no part of the JSON form, where the ledger tells what each call did.
	Files []FileStep `json:"-"`
	// Superseded says that its turns train in another rollout, which it is resumed by or from. It then has no rows.
	Superseded bool `json:"-"`
}

// Path returns the nodes from a root down to the node with this ID.
func (t *Trace) Path(id int) []Node {
	var path []Node
	for at := &id; at != nil; at = t.Nodes[*at].Parent {
		path = append(path, t.Nodes[*at])
	}
	slices.Reverse(path)
	return path
}

// Replies returns the IDs of the replies that the harness or the environment was given,
// in order. Turn K of a rollout is the Kth of them.
func (t *Trace) Replies() []int {
	var ids []int
	for _, n := range t.Nodes {
		given := !n.Hidden || n.Served
		if n.Message.Role == Assistant && n.Origin != FromHarness && n.Original == nil && n.CopyOf == nil && given {
			ids = append(ids, n.ID)
		}
	}
	return ids
}

// Origin says who wrote a message.
type Origin string

// The origins of a message.
const (
	FromHarness     Origin = "harness"
	FromModel       Origin = "model"
	FromInterceptor Origin = "interceptor"
	FromEnvironment Origin = "environment" // a served tool's result, or a simulated user's words
)

// Node is one message at one place in the model view.
type Node struct {
	ID int `json:"id"`
	// Parent is nil for a root.
	Parent *int   `json:"parent"`
	Origin Origin `json:"origin"`
	// Sampled is true if the model wrote this message, here, in this rollout.
	Sampled bool    `json:"sampled"`
	Branch  Branch  `json:"branch"`
	Message Message `json:"message"`
	// Original is the message as it was before an interceptor rewrote it.
	Original *Message `json:"original,omitempty"`
	// Replaces names the sampled sibling that this message was delivered in place of.
	Replaces *int `json:"replaces,omitempty"`
	// CopyOf names the node where this message first stood, if the harness
	// carried it here from another place.
	CopyOf *int `json:"copy_of,omitempty"`
	// Agent names the subagent that a reply was sampled for, if the harness named it.
	Agent string `json:"agent,omitempty"`
	// Hidden marks an assistant turn that the harness was never given.
	Hidden bool `json:"hidden,omitempty"`
	// Served marks a hidden turn that the environment answered, with its tools or its user.
	Served bool `json:"served,omitempty"`
	// Fork says why this node stands beside an earlier child of its parent:
	// "resample", "compaction" or "edit". It is set by [Trace.Label].
	Fork string `json:"fork,omitempty"`
	// Tokens is set on a sampled node whose token ids were captured.
	Tokens *Tokens `json:"tokens,omitempty"`
}

// Outcome says what became of a tool call.
type Outcome string

// The outcomes of a tool call.
const (
	Pending  Outcome = "pending"  // released, in a rollout that is still open
	Executed Outcome = "executed" // it ran
	Answered Outcome = "answered" // an interceptor gave its result, and it did not run
	NotRun   Outcome = "not_run"
	Unknown  Outcome = "unknown" // released, and no result came
)

// LedgerEntry records the fate of one tool call.
type LedgerEntry struct {
	ID       string `json:"id"`
	NativeID string `json:"native_id,omitempty"`
	Name     string `json:"name"`
	// Node is the assistant turn that made the call. It is nil for a nested
	// call: one that the harness reported and no recorded turn proposed.
	Node    *int    `json:"node"`
	Outcome Outcome `json:"outcome"`
	// Served marks a call that went to the environment, and not to the harness.
	Served bool `json:"served,omitempty"`
	// Arguments is set where no message holds them: for a nested call, and for one
	// that was read out of its turn's text. ParentID is set if the harness named the
	// call that a nested one came from.
	Arguments string `json:"arguments,omitempty"`
	ParentID  string `json:"parent_id,omitempty"`
	// ExecutedArguments is set if an interceptor changed what ran.
	ExecutedArguments string `json:"executed_arguments,omitempty"`
	// Result holds a result that is known and is not a node yet: its Message,
	// Origin and Original are set. The seal turns it into a node, unless the
	// call is nested.
	Result *Result `json:"result,omitempty"`
	// Changes is nil unless files were tracked, and Touched unless some were watched.
	// A store derives both from [Trace.Files].
	Changes []Change `json:"changes,omitzero"`
	Touched []string `json:"touched,omitzero"`
	// Started is when the call was released, and Ended when its result came.
	Started time.Time `json:"started,omitzero"`
	Ended   time.Time `json:"ended,omitzero"`
}

// Result is a tool result that waits in the ledger for its place in the graph.
type Result struct {
	Origin   Origin   `json:"origin"`
	Message  Message  `json:"message"`
	Original *Message `json:"original,omitempty"`
}

// ModelCall records one request to the model, with its retries.
type ModelCall struct {
	// Node is the sampled reply. It is nil if the call failed.
	Node  *int   `json:"node"`
	Model string `json:"model"`
	// NamedModel is set if the call went to one of the server's named models.
	NamedModel string `json:"named_model,omitempty"`
	// Dialect is the API that the harness spoke: chat, messages or responses.
	Dialect string `json:"dialect"`
	// Tools is the list of tools that the model was offered, in Chat Completions form.
	Tools json.RawMessage `json:"tools"`
	// Sampling is the object of all other request settings that went upstream.
	Sampling json.RawMessage `json:"sampling"`
	Usage    Usage           `json:"usage"`
	// FinishReason is in Chat Completions terms: stop, tool_calls, length, ...
	FinishReason string    `json:"finish_reason"`
	ModelVersion string    `json:"model_version"`
	Started      time.Time `json:"started"`
	Ended        time.Time `json:"ended"`
	Error        string    `json:"error"`
	// Dropped names what the request held and the upstream's dialect cannot say.
	Dropped []string `json:"dropped,omitempty"`
	// Untrainable says why the reply is in no training row although token
	// capture was on.
	Untrainable string `json:"untrainable,omitempty"`
	// Discarded is true if the model wrote a sample, and the Error is that the server
	// could not parse it. Each such sample is a ModelCall of its own.
	Discarded bool `json:"discarded,omitempty"`
	// Retries holds the errors of the call's earlier attempts, up to 20.
	Retries []string `json:"retries,omitempty"`
	// PromptChanges lists where the server was sent other messages than those of the
	// graph, because it refuses those.
	PromptChanges []PromptChange `json:"prompt_changes,omitempty"`
}

// PromptChange says what a server was sent in place of some messages of a prompt.
type PromptChange struct {
	// At is the index of the first of those messages, and Count their number.
	At    int `json:"at"`
	Count int `json:"count"`
	// Forms names the rules that made the change, such as "alternating_roles".
	Forms []string `json:"forms"`
	// Messages is what was sent. It is left out if it is the same as in the latest
	// earlier change with this At and Count.
	Messages []json.RawMessage `json:"messages,omitempty"`
}

// Usage counts tokens. PromptTokens includes CachedTokens, and
// CompletionTokens includes ReasoningTokens.
type Usage struct {
	PromptTokens     int `json:"prompt_tokens"`
	CompletionTokens int `json:"completion_tokens"`
	CachedTokens     int `json:"cached_tokens,omitempty"`
	ReasoningTokens  int `json:"reasoning_tokens,omitempty"`
}

// Approval records a question to a person about a call.
type Approval struct {
	Question string `json:"question"`
	// Answer is "allowed", "denied" or "none". With none the call did not run: the time
	// ran out, there was nobody to ask, or something else stopped the call first.
	Answer   string  `json:"answer"`
	WaitedMS float64 `json:"waited_ms"`
}

// Receipt records one run of one interceptor on one event.
type Receipt struct {
	Interceptor string `json:"interceptor"`
	// Event is on_start, on_request, on_response, on_tool_call, on_tool_result,
	// on_error or on_end, or an environment's "tool" or "user". In a fork,
	// "inherited" stands for a run on a replayed turn.
	Event string `json:"event"`
	// Node is the reply for on_response, and the request's last node for on_request.
	Node       *int   `json:"node,omitempty"`
	ToolCallID string `json:"tool_call_id,omitempty"`
	// Decision is "allow" if the interceptor did nothing and "error" if it
	// failed. Otherwise it is the weightiest thing that it did: terminate,
	// undo, answer, ask, replace, drop, rewrite, continue, note, sampling, mask or reward.
	Decision string `json:"decision"`
	// Reason is the reason given with a terminate, a drop or a person's answer, or
	// says that a Continue was past the limit.
	Reason string `json:"reason,omitempty"`
	// Approval is set if the interceptor asked for a person's.
	Approval *Approval `json:"approval,omitempty"`
	// Rewards holds, by name, what it gave to the event's turn, and Mask why that turn
	// is not to be trained on. See [Trace.Credits].
	Rewards map[string]float64 `json:"rewards,omitempty"`
	Mask    string             `json:"mask,omitempty"`
	// State is the environment's state after the run, if that has changed. Unsaved
	// says why, from here until the next State, it could not be saved.
	State   json.RawMessage `json:"state,omitempty"`
	Unsaved string          `json:"unsaved,omitempty"`
	// Dropped holds the messages that were kept from the model.
	Dropped    []Message `json:"dropped,omitempty"`
	Started    time.Time `json:"started"`
	DurationMS float64   `json:"duration_ms"`
	// Error has secrets removed.
	Error string `json:"error,omitempty"`
}
