package interception

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// The judge_*.go files and this one say, for each event, which actions fit it and
// what they do to the conversation. They know nothing of sessions, so [Check] judges
// a stored rollout by the same steps.

func (j *judge) start(ctx context.Context) *ending.Report {
	end := j.run(ctx, stage{event: onStart, bind: func(ic *Interceptor) invocation { return observing(ic.OnStart, j.rollout) }})
	if end != nil {
		return end
	}
	return j.restore()
}

func (j *judge) end(ctx context.Context, end trace.Ending) *ending.Report {
	return j.run(ctx, stage{event: onEnd, bind: func(ic *Interceptor) invocation { return observing(ic.OnEnd, &End{j.rollout, end}) }})
}

func (j *judge) failure(ctx context.Context, f Failure) {
	f.Rollout = j.rollout
	j.run(ctx, stage{event: onError, bind: func(ic *Interceptor) invocation { return observing(ic.OnError, &f) }})
}

func (j *judge) callEvent(c trace.ToolCall) *Call {
	return &Call{Rollout: j.rollout, ID: c.ID, Name: c.Name, RawArguments: c.Arguments}
}

// call decides, once, whether a call is answered, or runs, and with which arguments.
func (j *judge) call(ctx context.Context, call *conversation.Call) *ending.Report {
	if call.Decided {
		return nil
	}
	call.Decided = true
	proposed := call.ToolCall
	var answer *ToolMessage
	var asks []pendingAsk
	end := j.run(ctx, stage{
		event: onToolCall, toolCallID: call.ID,
		bind:  func(ic *Interceptor) invocation { return acting(ic.OnToolCall, j.callEvent(proposed)) },
		check: func(a Action) error { return checkCallAction(a, call.ID) },
		apply: func(actions []Action, receipt *trace.Receipt) bool {
			var questions []string
			for _, a := range actions {
				switch a := a.(type) {
				case Ask:
					questions = append(questions, a.Question)
				case ToolMessage:
					if answer == nil {
						answer = &a
					}
				case Arguments:
					proposed.Arguments = a.JSON
				}
			}
			if receipt.Decision != (Ask{}).decision() {
				return answer != nil
			}
			ask := Ask{Question: strings.Join(questions, "\n")}
			receipt.Approval = &trace.Approval{Question: ask.Question, Answer: "none"}
			if !j.person.present(j.log, receipt.Interceptor) {
				answer = refusal(call.ID, ask.Question)
				receipt.Decision = answer.decision()
				return true
			}
			asks = append(asks, pendingAsk{ask, len(j.receipts)})
			return false
		},
		block: func(notice string) []Action {
			return []Action{*refusal(call.ID, notice)}
		},
	})
	if end == nil && answer == nil && asks != nil {
		answer, end = j.askAll(ctx, asks, j.callEvent(proposed))
	}
	switch {
	case end != nil:
		call.Outcome = trace.NotRun
	case answer != nil:
		call.SetAnswer(answer.Content, answer.IsError)
	case proposed.Arguments != call.Arguments:
		j.conv.Change(call, proposed.Arguments)
	}
	return end
}

func checkCallAction(a Action, id string) error {
	switch a := a.(type) {
	case ToolMessage:
		if a.ID != id {
			return fmt.Errorf("answered the call %q, but was asked about %q", a.ID, id)
		}
		return checkContent(a.Content)
	case Ask:
		if strings.TrimSpace(a.Question) == "" {
			return errors.New("returned Ask with no question")
		}
		return nil
	case Arguments:
		if !json.Valid([]byte(a.JSON)) || !strings.HasPrefix(strings.TrimSpace(a.JSON), "{") {
			return errors.New("returned arguments that are not a JSON object")
		}
		return nil
	}
	return misfit(a, onToolCall)
}

// resultVerdict is what the interceptors made of a result.
type resultVerdict struct {
	content   trace.Content
	isError   bool
	rewritten bool
	notes     []string
}

// result judges the real result of a call.
func (j *judge) result(ctx context.Context, call *conversation.Call, mp *conversation.Mapping) *ending.Report {
	m := mp.Entry.Message()
	v, end := j.resultContent(ctx, call, m.Content, m.IsError)
	if v.rewritten {
		j.conv.Rewrite(mp, v.content, v.isError)
	}
	for _, note := range v.notes {
		mp.AddNote(note)
	}
	return end
}

// resultContent runs OnToolResult, and changes nothing in the conversation.
func (j *judge) resultContent(ctx context.Context, call *conversation.Call, content trace.Content, isError bool) (resultVerdict, *ending.Report) {
	return j.resultEvent(ctx, call.ToolCall, Result{Content: content, IsError: isError, effects: j.effectsOf(call.ID)})
}

// resultEvent is resultContent for an event that lacks only its rollout and its call. It does carry out an Undo.
func (j *judge) resultEvent(ctx context.Context, call trace.ToolCall, event Result) (resultVerdict, *ending.Report) {
	v := resultVerdict{content: event.Content, isError: event.IsError}
	undo := false
	end := j.run(ctx, stage{
		event: onToolResult, toolCallID: call.ID,
		bind: func(ic *Interceptor) invocation {
			e := event
			e.Rollout, e.Call, e.Content, e.IsError, e.effects.wanted = j.rollout, j.callEvent(call), v.content, v.isError, ic.Watch
			return acting(ic.OnToolResult, &e)
		},
		check: func(a Action) error {
			switch a := a.(type) {
			case Replace:
				return errors.Join(checkIndex(a.Index, 1), checkContent(a.Content))
			case Note:
				return nil
			case Undo:
				_, err := event.Changes()
				return err
			}
			return misfit(a, onToolResult)
		},
		apply: func(actions []Action, _ *trace.Receipt) bool {
			for _, a := range actions {
				switch a := a.(type) {
				case Replace:
					v.content, v.isError, v.rewritten = a.Content, *cmp.Or(a.IsError, &v.isError), true
				case Note:
					v.notes = append(v.notes, a.Text)
				case Undo:
					undo = true
				}
			}
			return false
		},
		block: func(notice string) []Action {
			return []Action{Replace{Content: trace.Text(notice), IsError: new(true)}, Undo{}}
		},
	})
	if undo && j.undo != nil {
		end = cmp.Or(end, j.undo(call.ID, event.effects.Effects))
	}
	return v, end
}

func misfit(a Action, event string) error {
	return fmt.Errorf("returned %s, which %s does not take", strings.ReplaceAll(fmt.Sprintf("%T", a), "interception.", ""), event)
}

func checkIndex(i, n int) error {
	if i < 0 || i >= n {
		return fmt.Errorf("changed message %d, but %d are new; only a new message can be changed", i, n)
	}
	return nil
}

func checkContent(content trace.Content) error {
	for _, p := range content {
		if p.Opaque != nil && !json.Valid(p.Opaque) {
			return errors.New("returned a content part that is not valid JSON")
		}
	}
	return nil
}
