package interception

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// reply is a sampled message that the harness has not seen.
type reply struct {
	message *trace.Message
	calls   []*conversation.Call
	// served holds those of the calls that are for the environment.
	served []*conversation.Call
	label  conversation.Label
	record trace.ModelCall
	// continued counts the Continues in a row that led to it.
	continued int
}

// replyVerdict is what the interceptors made of a reply. What they made of each
// call is in that call.
type replyVerdict struct {
	reply
	replacement *AssistantMessage
	continued   *Continue
	// said is what the environment's user answered.
	said *Continue
}

// reply runs OnResponse, and then OnToolCall on each call that no hook will ask about.
// One that is for the environment runs before the next is judged.
func (j *judge) reply(ctx context.Context, r reply) (replyVerdict, *ending.Report) {
	v, end := j.response(ctx, r)
	if end != nil || v.replacement != nil {
		return v, end
	}
	if r.record.FinishReason == "length" && len(r.calls) > 0 {
		return v, ending.LimitReached.Because("the reply was cut at the token limit, in a tool call")
	}
	for _, call := range r.calls {
		if call.Hooked {
			continue
		}
		end := j.call(ctx, call)
		if end == nil && call.Answer == nil && slices.Contains(r.served, call) {
			end = j.serve(ctx, call)
		}
		if end != nil {
			return v, end
		}
	}
	return v, nil
}

func (j *judge) responseEvent(r reply) Response {
	return Response{
		Rollout: j.rollout, Branch: cmp.Or(r.label.Branch(), trace.Main), Agent: r.label.Agent,
		Text: r.message.Text(), Reasoning: r.message.Reasoning, Stopping: len(r.calls) == 0,
		Continued: r.continued, FinishReason: r.record.FinishReason, Usage: r.record.Usage,
	}
}

func (j *judge) response(ctx context.Context, r reply) (replyVerdict, *ending.Report) {
	v, event := replyVerdict{reply: r}, j.responseEvent(r)
	// open holds the calls that no interceptor has answered.
	open := slices.Clone(r.calls)
	indexOf := func(id string) int {
		return slices.IndexFunc(open, func(call *conversation.Call) bool { return call.ID == id })
	}
	end := j.run(ctx, stage{
		event: onResponse,
		bind: func(ic *Interceptor) invocation {
			e := event
			for _, call := range open {
				e.ToolCalls = append(e.ToolCalls, j.callEvent(call.ToolCall))
			}
			return acting(ic.OnResponse, &e)
		},
		check: func(a Action) error {
			switch a := a.(type) {
			case ToolMessage:
				if indexOf(a.ID) < 0 {
					return fmt.Errorf("answered the call %q, which is not an open call of this reply", a.ID)
				}
				return checkContent(a.Content)
			case Continue:
				if !event.Stopping {
					return errors.New("returned Continue for a reply that has tool calls; it applies when the model wants to stop")
				}
				return nil
			case AssistantMessage:
				return nil
			}
			return misfit(a, onResponse)
		},
		apply: func(actions []Action, receipt *trace.Receipt) bool {
			for _, a := range actions {
				switch a := a.(type) {
				case ToolMessage:
					if i := indexOf(a.ID); i >= 0 {
						open[i].SetAnswer(a.Content, a.IsError)
						open = slices.Delete(open, i, i+1)
					}
				case AssistantMessage:
					v.replacement, open = &a, nil
					event.Text, event.Reasoning, event.Stopping = a.Text, "", true
				case Continue:
					if r.continued >= MaxContinues {
						j.dropContinue(actions, receipt)
					} else if v.continued == nil {
						v.continued = &a
					}
				}
			}
			return false
		},
		block: func(notice string) (actions []Action) {
			if event.Stopping {
				return []Action{AssistantMessage{Text: notice}}
			}
			for _, call := range open {
				actions = append(actions, ToolMessage{ID: call.ID, Content: trace.Text(notice), IsError: true})
			}
			return actions
		},
	})
	return v, end
}

// dropContinue says, in its receipt and in the log, that a Continue has no effect.
func (j *judge) dropContinue(actions []Action, receipt *trace.Receipt) {
	isContinue := func(a Action) bool { return a.decision() == Continue{}.decision() }
	receipt.Decision = weightiest(slices.DeleteFunc(slices.Clone(actions), isContinue))
	receipt.Reason = fmt.Sprintf("Continue had no effect: the limit is %d in a row", MaxContinues)
	j.log.Warn().Str("interceptor", receipt.Interceptor).Msg(receipt.Reason + ", so the model stops here")
}
