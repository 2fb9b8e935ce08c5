package agent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/interpose/interpose/toolhook"
)

// Hook is an agent's own hook format. Its hooks only stop or change a call: what
// the model sees of a result is decided when the agent next calls the model.
type Hook struct {
	// Name is the last element of the hook's route, /tool/NAME.
	Name string
	// toolCall returns a call as the model would write it, given the hook's view of it.
	toolCall func(name string, input json.RawMessage) (string, json.RawMessage)
	// input returns the tool input by which the hook delivers changed arguments.
	input func(e event, proposed string, changed json.RawMessage) (json.RawMessage, error)
}

// event holds the members that both agents' hook events have in common.
type event struct {
	Name     string          `json:"hook_event_name"`
	Tool     string          `json:"tool_name"`
	Input    json.RawMessage `json:"tool_input"`
	ID       string          `json:"tool_use_id"`
	ParentID string          `json:"parent_tool_use_id"`
	Dir      string          `json:"cwd"`
	Agent    string          `json:"agent_id"`
}

const preToolUse = "PreToolUse"

func readEvent(body []byte) (e event, _ error) {
	if json.Unmarshal(body, &e) != nil || e.Name == "" {
		return e, errors.New("the body is no hook event: want a JSON object with the strings hook_event_name, tool_name and tool_use_id")
	}
	return e, nil
}

// Parse reads a hook event. The Phase is empty if the event needs no decision,
// and Content is always nil. Name and Arguments are those that a model would
// write for the call.
func (h *Hook) Parse(body []byte) (toolhook.Request, error) {
	e, err := readEvent(body)
	if err != nil {
		return toolhook.Request{}, err
	}
	r := toolhook.Request{ToolCallID: e.ID, ParentID: e.ParentID}
	switch e.Name {
	case preToolUse:
		r.Phase = toolhook.Before
	case "PostToolUse":
		r.Phase = toolhook.After
	case "PostToolUseFailure":
		r.Phase, r.IsError = toolhook.After, true
	default:
		return toolhook.Request{}, nil
	}
	if e.ID == "" {
		return toolhook.Request{}, errors.New("tool_use_id: is required")
	}
	r.Name, r.Arguments = h.toolCall(e.Tool, e.Input)
	return r, nil
}

// Dir returns the working folder that an event tells of, or "". A subagent's does not last.
func (*Hook) Dir(body []byte) string {
	if e, err := readEvent(body); err == nil && e.Agent == "" {
		return e.Dir
	}
	return ""
}

// Answer returns the agent's form of the reply to the event in body. It is an
// error, and the call must be denied, if the hook cannot deliver all that the
// reply's Arguments change of the proposed ones, which are the model's text.
func (h *Hook) Answer(body []byte, proposed string, reply toolhook.Reply) ([]byte, error) {
	e, err := readEvent(body)
	if err != nil {
		return nil, err
	}
	switch {
	case e.Name != preToolUse, reply.Action == toolhook.Allow && reply.Arguments == nil:
		// No opinion. Codex takes a bare "allow" for a failure of the hook.
		return []byte("{}"), nil
	case reply.Action != toolhook.Allow:
		// The model reads this only where the server cannot put the result in its place:
		// for a nested call, or when the agent calls its model elsewhere.
		return h.Deny(reply.Content.Text()), nil
	case !json.Valid(reply.Arguments) || bytes.TrimSpace(reply.Arguments)[0] != '{':
		return nil, errors.New("the changed arguments are not a JSON object")
	}
	input, err := h.input(e, proposed, reply.Arguments)
	if err != nil {
		return nil, fmt.Errorf("%s cannot be given the changed arguments: %w", h.Name, err)
	}
	return decision{Decision: "allow", Input: input}.encode(), nil
}

// Deny returns the answer that keeps a call from running.
func (*Hook) Deny(reason string) []byte {
	// Codex runs the call if the reason is blank, or if "continue" is set beside it.
	if strings.TrimSpace(strings.ReplaceAll(reason, ".", "")) == "" {
		reason = "this call was not run"
	}
	return decision{Decision: "deny", Reason: reason}.encode()
}

type decision struct {
	Event    string          `json:"hookEventName"`
	Decision string          `json:"permissionDecision"`
	Reason   string          `json:"permissionDecisionReason,omitempty"`
	Input    json.RawMessage `json:"updatedInput,omitempty"`
}

func (d decision) encode() []byte {
	d.Event = preToolUse
	body, _ := json.Marshal(map[string]decision{"hookSpecificOutput": d}) // Input has been checked.
	return body
}
