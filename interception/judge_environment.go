package interception

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/trace"
)

// The environment's events, by their names in receipts.
const (
	toolEvent = "tool"
	userEvent = "user"
)

func isEnvironments(event string) bool { return event == toolEvent || event == userEvent }

// serve runs a call that the interceptors have let pass, and puts its result to them.
func (j *judge) serve(ctx context.Context, call *conversation.Call) *ending.Report {
	call.Served, call.Outcome, call.Started = true, trace.Unknown, time.Now()
	result, end := j.runTool(ctx, call)
	if result == nil {
		if end.Kind == ending.Terminated {
			call.Outcome = trace.Executed
		}
		return end
	}
	call.SetServed(result.Content, result.IsError)
	if end != nil {
		return end
	}
	return j.result(ctx, call, call.ServedResult)
}

// runTool returns a result, an ending or both.
func (j *judge) runTool(ctx context.Context, call *conversation.Call) (result *ToolMessage, _ *ending.Report) {
	tool, known := j.env.tools[call.Name]
	if !known {
		return refusal(call.ID, fmt.Sprintf("There is no tool named %.80q.", call.Name)), nil
	}
	event := j.callEvent(call.ToolCall)
	event.RawArguments = cmp.Or(call.Changed, strings.TrimSpace(call.Arguments), "{}")
	if err := tool.arguments.Check(event.RawArguments); err != nil {
		return refusal(call.ID, fmt.Sprintf("Invalid arguments for %s: %v", call.Name, err)), nil
	}

	run := func(ctx context.Context, event *Call) ([]Action, error) {
		actions, err := tool.Run(ctx, event)
		if err == nil && !has[ToolMessage](actions) && !has[Terminate](actions) {
			err = errors.New("returned no result")
		}
		return actions, err
	}
	end, _ := j.runOne(ctx, stage{
		event: toolEvent, toolCallID: call.ID,
		bind: func(*Interceptor) invocation { return acting(run, event) },
		check: func(a Action) error {
			if _, isResult := a.(ToolMessage); !isResult {
				return misfit(a, "a tool")
			}
			return checkCallAction(a, call.ID)
		},
		apply: func(actions []Action, receipt *trace.Receipt) bool {
			result = take[ToolMessage](actions, receipt)
			return true
		},
	}, &Interceptor{Name: tool.Name, Timeout: tool.Timeout})
	return result, end
}

// user returns what the user says to a reply, or nil.
func (j *judge) user(ctx context.Context, v replyVerdict) (said *Continue, _ *ending.Report) {
	event := j.responseEvent(v.reply)
	if v.replacement != nil {
		event.Text, event.Reasoning, event.Stopping = v.replacement.Text, "", true
	}
	user := j.env.User
	end, _ := j.runOne(ctx, stage{
		event: userEvent,
		bind:  func(*Interceptor) invocation { return acting(user.Reply, &event) },
		check: func(a Action) error {
			next, speaks := a.(Continue)
			switch {
			case !speaks:
				return misfit(a, "a user")
			case strings.TrimSpace(next.Text) == "":
				return errors.New("returned an empty message; to end the conversation, return none")
			}
			return nil
		},
		apply: func(actions []Action, receipt *trace.Receipt) bool {
			said = take[Continue](actions, receipt)
			return true
		},
	}, &Interceptor{Name: cmp.Or(user.Name, userEvent), Timeout: user.Timeout})
	if end != nil {
		return nil, end
	}
	return said, nil
}

func is[A Action](a Action) bool {
	_, ok := a.(A)
	return ok
}

func has[A Action](actions []Action) bool { return slices.ContainsFunc(actions, is[A]) }

// take returns the first action of the kind that is the environment's plain answer, or
// nil. That is no intervention, so the receipt's decision is that of the others.
func take[A Action](actions []Action, receipt *trace.Receipt) *A {
	i := slices.IndexFunc(actions, is[A])
	if i < 0 {
		return nil
	}
	receipt.Decision = weightiest(slices.DeleteFunc(slices.Clone(actions), is[A]))
	return new(actions[i].(A))
}

// savedState is what the trace last said of the environment's state.
type savedState struct {
	state   json.RawMessage
	unsaved string
	// restoring is true until a fork has its parent's state.
	restoring bool
}

// noteState puts the environment's state in a receipt, if it has changed.
func (j *judge) noteState(receipt *trace.Receipt) {
	if j.env == nil || j.saved.restoring {
		return
	}
	state, err := j.save()
	switch {
	case err != nil && j.saved.unsaved == "":
		j.saved = savedState{unsaved: redact.Secrets(err.Error(), j.secrets...)}
		receipt.Unsaved = j.saved.unsaved
	case err == nil && (j.saved.unsaved != "" || !bytes.Equal(state, j.saved.state)):
		j.saved = savedState{state: bytes.Clone(state)}
		receipt.State = j.saved.state
		if state == nil {
			receipt.State = json.RawMessage("null")
		}
	}
}

func (j *judge) save() (json.RawMessage, error) {
	if j.env.Save == nil {
		return nil, errors.New("the environment has no Save")
	}
	state, err := j.env.Save(j.rollout)
	changed := err == nil && state != nil && !bytes.Equal(state, j.saved.state)
	if changed && !json.Valid(state) {
		return nil, errors.New("the environment's Save returned something that is not JSON")
	}
	return state, err
}

// restore gives a fork the state that its parent had.
func (j *judge) restore() *ending.Report {
	if !j.saved.restoring {
		return nil
	}
	j.saved.restoring = false
	state := j.saved.state
	if string(state) == "null" {
		state = nil
	}
	if err := j.env.Restore(j.rollout, state); err != nil {
		return ending.EnvironmentFailed.For(err, "the state could not be restored: "+redact.Secrets(err.Error(), j.secrets...))
	}
	return nil
}
