// Package envelope is interpose.event.v1: the JSON in which an interceptor
// outside the process is told of an event, and in which it answers.
// docs/interpose.event.v1.schema.json describes the same format.
package envelope

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

// Format names this version of the envelope.
const Format = "interpose.event.v1"

// The names of the events. The last four are no interceptor's: two ask for
// scores, and OnTool and OnUser are for an environment.
const (
	OnStart       = "on_start"
	OnRequest     = "on_request"
	OnResponse    = "on_response"
	OnToolCall    = "on_tool_call"
	OnToolResult  = "on_tool_result"
	OnError       = "on_error"
	OnEnd         = "on_end"
	OnReward      = "reward"
	OnGroupReward = "group_reward"
	OnTool        = "tool"
	OnUser        = "user"
)

// Events lists an interceptor's events.
var Events = []string{OnStart, OnRequest, OnResponse, OnToolCall, OnToolResult, OnError, OnEnd}

// Handled lists all that a long-lived peer can have a handler for.
var Handled = slices.Concat(Events, []string{OnReward, OnGroupReward, OnTool, OnUser})

// Event is one event on the wire. As it is made, it lacks all that can be known
// from earlier events; [Event.Complete] adds that.
type Event struct {
	Format string `json:"format"`
	Event  string `json:"event"`
	// ID, Slot and Handler are set on a stream.
	ID      int64  `json:"id,omitempty"`
	Slot    int64  `json:"slot,omitempty"`
	Handler string `json:"handler,omitempty"`

	Rollout  *Rollout  `json:"rollout,omitempty"`
	Request  *Request  `json:"request,omitempty"`
	Response *Response `json:"response,omitempty"`
	Call     *Call     `json:"call,omitempty"`
	Result   *Result   `json:"result,omitempty"`
	Error    *Failure  `json:"error,omitempty"`
	End      *End      `json:"end,omitempty"`
	Reward   *Reward   `json:"reward,omitempty"`
	Group    *Group    `json:"group,omitempty"`

	// Source is the rollout that the event belongs to.
	Source *interception.Rollout `json:"-"`
	// State is what the peer last gave to be kept for the rollout.
	State json.RawMessage `json:"-"`
	call  *interception.Call
}

// Rollout is the wire form of [interception.Rollout].
type Rollout struct {
	ID        string          `json:"id"`
	Task      json.RawMessage `json:"task,omitempty"`
	Group     string          `json:"group,omitempty"`
	Metadata  json.RawMessage `json:"metadata,omitempty"`
	Harness   string          `json:"harness,omitempty"`
	Workspace string          `json:"workspace,omitempty"`
	State     json.RawMessage `json:"state,omitempty"`
}

// Request is the wire form of [interception.Request]. Messages and Tools are
// set by [Event.Complete].
type Request struct {
	Branch   trace.Branch    `json:"branch"`
	Agent    string          `json:"agent,omitempty"`
	New      []Message       `json:"new"`
	Messages []Message       `json:"messages,omitempty"`
	Tools    json.RawMessage `json:"tools,omitempty"`

	source *interception.Request
}

// Response is the wire form of [interception.Response].
type Response struct {
	Branch       trace.Branch `json:"branch"`
	Agent        string       `json:"agent,omitempty"`
	Text         string       `json:"text"`
	Reasoning    string       `json:"reasoning,omitempty"`
	ToolCalls    []Call       `json:"tool_calls"`
	Stopping     bool         `json:"stopping"`
	Continued    int          `json:"continued"`
	FinishReason string       `json:"finish_reason"`
	Usage        trace.Usage  `json:"usage"`
}

// Call is the wire form of [interception.Call].
type Call struct {
	ID           string               `json:"id"`
	Name         string               `json:"name"`
	Arguments    json.RawMessage      `json:"arguments,omitempty"`
	RawArguments string               `json:"raw_arguments"`
	Command      string               `json:"command"`
	Writes       []interception.Write `json:"writes,omitempty"`
}

// Content has Parts only if it is more than text.
type Content struct {
	Text  string        `json:"text"`
	Parts trace.Content `json:"parts,omitempty"`
}

// Message is the wire form of [trace.Message].
type Message struct {
	Role trace.Role `json:"role"`
	Content
	Reasoning  string `json:"reasoning,omitempty"`
	ToolCalls  []Call `json:"tool_calls,omitempty"`
	ToolCallID string `json:"tool_call_id,omitempty"`
	IsError    bool   `json:"is_error,omitempty"`
}

// Result is the wire form of [interception.Result].
type Result struct {
	Call Call `json:"call"`
	Content
	IsError bool `json:"is_error"`
	// Changes is left out unless files are tracked, and Touched unless some are watched.
	Changes []trace.Change `json:"changes,omitzero"`
	Touched []string       `json:"touched,omitzero"`
	Late    bool           `json:"late,omitempty"`
}

// Failure is the wire form of [interception.Failure].
type Failure struct {
	Cause       trace.Cause `json:"cause"`
	Interceptor string      `json:"interceptor,omitempty"`
	Event       string      `json:"event,omitempty"`
	Message     string      `json:"message"`
}

// End is the wire form of [interception.End].
type End struct {
	Status trace.Status `json:"status"`
	Cause  trace.Cause  `json:"cause,omitempty"`
	Reason string       `json:"reason"`
}

// Reward is what a reward function is given.
type Reward struct {
	Trace  *trace.Trace `json:"trace"`
	Answer string       `json:"answer"`
}

// Group is what a group's reward function is given: each rollout's trace, and its final answer.
type Group struct {
	Traces  []*trace.Trace `json:"traces"`
	Answers []string       `json:"answers"`
}

// AddRollout says which rollout the event belongs to.
func (e *Event) AddRollout() {
	r := e.Source
	e.Rollout = &Rollout{r.ID, present(r.Task), r.Group, present(r.Metadata), r.Harness, r.Workspace, e.State}
}

// Complete makes the event stand by itself.
func (e *Event) Complete() {
	e.AddRollout()
	switch {
	case e.Request != nil:
		r := e.Request
		r.Messages, r.Tools = nil, present(r.source.Tools)
		for _, m := range r.source.Messages() {
			r.Messages = append(r.Messages, message(m, r.source.Rollout))
		}
		for _, m := range r.Messages {
			parseAll(m.ToolCalls)
		}
		for _, m := range r.New {
			parseAll(m.ToolCalls)
		}
	case e.Response != nil:
		parseAll(e.Response.ToolCalls)
	case e.Call != nil:
		e.Call.Arguments = Object(e.Call.RawArguments)
	case e.Result != nil:
		e.Result.Call.Arguments = Object(e.Result.Call.RawArguments)
	}
}

func parseAll(calls []Call) {
	for i := range calls {
		calls[i].Arguments = Object(calls[i].RawArguments)
	}
}

// Object returns a call's arguments if they are a JSON object, and else an empty one.
func Object(raw string) json.RawMessage {
	valid := []byte(strings.ToValidUTF8(strings.TrimSpace(raw), "\uFFFD"))
	if !bytes.HasPrefix(valid, []byte("{")) || !json.Valid(valid) {
		return json.RawMessage("{}")
	}
	return valid
}

// Line returns v as one line of JSON. It leaves <, > and & alone, so that a
// hook that greps its input finds them.
func Line(v any) ([]byte, error) {
	var b bytes.Buffer
	enc := json.NewEncoder(&b)
	enc.SetEscapeHTML(false)
	err := enc.Encode(v)
	return b.Bytes(), err
}

func present(raw json.RawMessage) json.RawMessage {
	if string(raw) == "null" {
		return nil
	}
	return raw
}

func content(c trace.Content) Content {
	if c.IsText() {
		return Content{Text: c.Text()}
	}
	return Content{c.Text(), c}
}

func call(c *interception.Call) Call {
	return Call{ID: c.ID, Name: c.Name, RawArguments: c.RawArguments, Command: c.Command(), Writes: c.Writes()}
}

func result(r *interception.Result) *Result {
	changes, _ := r.Changes() // the peer finds the field missing
	touched, _ := r.Touched()
	return &Result{call(r.Call), content(r.Content), r.IsError, changes, touched, r.Late}
}

func message(m *trace.Message, rollout *interception.Rollout) Message {
	out := Message{Role: m.Role, Content: content(m.Content), Reasoning: m.Reasoning, ToolCallID: m.ToolCallID, IsError: m.IsError}
	for _, c := range m.ToolCalls {
		out.ToolCalls = append(out.ToolCalls, call(&interception.Call{Rollout: rollout, ID: c.ID, Name: c.Name, RawArguments: c.Arguments}))
	}
	return out
}

func request(r *interception.Request) *Request {
	out := &Request{Branch: r.Branch, Agent: r.Agent, New: make([]Message, len(r.New)), source: r}
	for i := range r.New {
		out.New[i] = message(&r.New[i], r.Rollout)
	}
	return out
}

func response(r *interception.Response) *Response {
	calls := make([]Call, len(r.ToolCalls))
	for i, c := range r.ToolCalls {
		calls[i] = call(c)
	}
	return &Response{r.Branch, r.Agent, r.Text, r.Reasoning, calls, r.Stopping, r.Continued, r.FinishReason, r.Usage}
}
