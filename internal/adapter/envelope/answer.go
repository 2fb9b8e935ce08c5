package envelope

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

// Answer is a peer's answer to one event. The zero value allows the event.
type Answer struct {
	ID      int64              `json:"id"`
	Actions []json.RawMessage  `json:"actions"`
	Metrics map[string]float64 `json:"metrics"`
	// State is kept for the peer, and comes back with the rollout's later events.
	State json.RawMessage `json:"state"`
	// Stateful says that the peer itself holds state for the rollout, which a restart would lose.
	Stateful bool `json:"stateful"`
	// Value answers a reward event, and Note says why.
	Value *float64 `json:"value"`
	Note  string   `json:"note"`
	// Values and Notes are the same for a group_reward event.
	Values []*float64 `json:"values"`
	Notes  []string   `json:"notes"`
	Error  *string    `json:"error"`
}

// ParseAnswer reads an answer. No text at all is the zero Answer. An unknown
// field is an error: a misspelt denial must not pass for consent.
func ParseAnswer(data []byte) (*Answer, error) {
	var a Answer
	if len(bytes.TrimSpace(data)) == 0 {
		return &a, nil
	}
	return &a, Decode(data, &a)
}

// Decode reads one JSON object, all of whose fields v must have. The error quotes
// the start of data.
func Decode(data []byte, v any) error {
	data = bytes.TrimSpace(bytes.TrimPrefix(data, []byte("\uFEFF")))
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.DisallowUnknownFields()
	dec.UseNumber()
	err := errors.New("it is not a JSON object")
	if bytes.HasPrefix(data, []byte("{")) {
		if err = dec.Decode(v); err == nil && dec.InputOffset() < int64(len(data)) {
			err = errors.New("more follows the JSON object")
		}
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		err = fmt.Errorf("field %q cannot be a JSON %s", wrong.Field, wrong.Value)
	}
	if err != nil {
		return fmt.Errorf("bad answer %.120q: %s", data, strings.TrimPrefix(err.Error(), "json: "))
	}
	return nil
}

type action struct {
	Type      string                `json:"type"`
	Reason    string                `json:"reason"`
	Reward    float64               `json:"reward"`
	ID        string                `json:"id"`
	Content   trace.Content         `json:"content"`
	IsError   *bool                 `json:"is_error"`
	Arguments json.RawMessage       `json:"arguments"`
	Command   *string               `json:"command"`
	Text      string                `json:"text"`
	Question  string                `json:"question"`
	Value     float64               `json:"value"`
	Name      string                `json:"name"`
	Index     int                   `json:"index"`
	Settings  interception.Sampling `json:"settings"`
}

// deciding lists the events that take actions.
var deciding = []string{OnRequest, OnResponse, OnToolCall, OnToolResult, OnTool, OnUser}

// shapes has, for each type of action, the events that take it and its fields.
var shapes = map[string]struct{ events, required, optional []string }{
	"terminate":         {deciding, nil, []string{"reason", "reward"}},
	"reward":            {deciding, []string{"value"}, []string{"name"}},
	"mask":              {deciding, []string{"reason"}, nil},
	"tool_message":      {[]string{OnResponse, OnToolCall, OnTool}, []string{"content"}, []string{"id", "is_error"}},
	"arguments":         {[]string{OnToolCall}, nil, []string{"arguments", "command"}},
	"ask":               {[]string{OnToolCall}, []string{"question"}, nil},
	"undo":              {[]string{OnToolResult}, nil, nil},
	"assistant_message": {[]string{OnResponse}, []string{"text"}, nil},
	"continue":          {[]string{OnResponse, OnUser}, []string{"text"}, nil},
	"replace":           {[]string{OnRequest, OnToolResult}, []string{"content"}, []string{"index", "is_error"}},
	"drop":              {[]string{OnRequest}, []string{"index"}, []string{"reason"}},
	"note":              {[]string{OnRequest, OnToolResult}, []string{"text"}, nil},
	"sampling":          {[]string{OnRequest}, []string{"settings"}, nil},
}

// readAction checks an action's form against the event that it answers.
func (e *Event) readAction(raw json.RawMessage) (a action, err error) {
	var fields map[string]json.RawMessage
	if err := Decode(raw, &fields); err != nil {
		return a, err
	}
	_ = json.Unmarshal(fields["type"], &a.Type) // anything but a string is no known type
	shape, ok := shapes[a.Type]
	if !ok {
		return a, fmt.Errorf("action %.120q needs a type: one of %s", raw, strings.Join(slices.Sorted(maps.Keys(shapes)), ", "))
	}
	if !slices.Contains(shape.events, e.Event) {
		return a, fmt.Errorf("%s takes no %q action; that is for %s", e.Event, a.Type, strings.Join(shape.events, ", "))
	}
	if a.Type == "replace" && e.Event == OnRequest {
		shape.required = []string{"content", "index"}
	}
	for _, name := range shape.required {
		if present(fields[name]) == nil {
			return a, fmt.Errorf("a %q action needs %q", a.Type, name)
		}
	}
	for name := range fields {
		if name != "type" && !slices.Contains(shape.required, name) && !slices.Contains(shape.optional, name) {
			return a, fmt.Errorf("a %q action has no field %.40q", a.Type, name)
		}
	}
	return a, Decode(raw, &a)
}

func (e *Event) action(raw json.RawMessage) (interception.Action, error) {
	a, err := e.readAction(raw)
	if err != nil {
		return nil, err
	}
	switch a.Type {
	case "terminate":
		return interception.Terminate{Reason: a.Reason, Reward: a.Reward}, nil
	case "tool_message":
		if a.ID == "" && e.call != nil {
			a.ID = e.call.ID
		}
		return interception.ToolMessage{ID: a.ID, Content: a.Content, IsError: a.IsError != nil && *a.IsError}, nil
	case "arguments":
		switch {
		case a.Command != nil && a.Arguments == nil:
			return e.call.ReplaceCommand(*a.Command)
		case a.Command == nil && bytes.HasPrefix(a.Arguments, []byte("{")):
			return interception.Arguments{JSON: string(a.Arguments)}, nil
		}
		return nil, errors.New(`an "arguments" action needs either an "arguments" object or a "command"`)
	case "reward":
		return interception.Reward{Value: a.Value, Name: a.Name}, nil
	case "mask":
		return interception.Mask{Reason: a.Reason}, nil
	case "undo":
		return interception.Undo{}, nil
	case "ask":
		return interception.Ask{Question: a.Question}, nil
	case "assistant_message":
		return interception.AssistantMessage{Text: a.Text}, nil
	case "continue":
		return interception.Continue{Text: a.Text}, nil
	case "replace":
		return interception.Replace{Index: a.Index, Content: a.Content, IsError: a.IsError}, nil
	case "drop":
		return interception.Drop{Index: a.Index, Reason: a.Reason}, nil
	case "note":
		return interception.Note{Text: a.Text}, nil
	}
	return a.Settings, nil
}

// Apply records an answer's metrics and returns its actions, or its error.
func (e *Event) Apply(answer *Answer) ([]interception.Action, error) {
	for name, value := range answer.Metrics {
		e.Source.Metric(name, value)
	}
	if answer.Error != nil {
		return nil, errors.New(*answer.Error)
	}
	var actions []interception.Action
	for _, raw := range answer.Actions {
		a, err := e.action(raw)
		if err != nil {
			return nil, err
		}
		actions = append(actions, a)
	}
	return actions, nil
}
