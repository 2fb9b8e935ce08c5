package interception

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// question is a prompt that is about to go to the model.
type question struct {
	label conversation.Label
	tools json.RawMessage
	// unseen holds its new messages. A Note stays with last, if that is not nil.
	unseen []*conversation.Mapping
	last   *conversation.Mapping
	// afresh is true if it goes on from no turn, and prose is what may stand for results in it.
	afresh bool
	prose  func() conversation.Prose
	// messages returns a function that lists the whole prompt as it stands now.
	messages func() func() []*trace.Message
}

// promptVerdict is what the interceptors gave for one sample alone.
type promptVerdict struct {
	notes    []*conversation.Entry
	sampling Sampling
}

// prompt judges the new messages of a prompt. What was hidden before is hidden in
// them too, results that they retell go to OnToolResult, and then OnRequest runs.
func (j *judge) prompt(ctx context.Context, q question) (promptVerdict, *ending.Report) {
	for _, mp := range q.unseen {
		j.conv.HideQuotes(mp, conversation.Setting{Afresh: q.afresh, Tools: q.tools != nil})
	}
	if j.chain.handles(onToolResult) {
		if end := j.prose(ctx, q.prose()); end != nil {
			return promptVerdict{}, end
		}
	}
	for _, mp := range q.unseen {
		mp.Seen = true
	}
	return j.request(ctx, q)
}

func (j *judge) request(ctx context.Context, q question) (promptVerdict, *ending.Report) {
	var v promptVerdict
	// event is what the running interceptor was given, and shown the mappings of its New.
	var event *Request
	var shown []*conversation.Mapping
	end := j.run(ctx, stage{
		event: onRequest,
		bind: func(ic *Interceptor) invocation {
			shown = slices.DeleteFunc(slices.Clone(q.unseen), func(mp *conversation.Mapping) bool { return mp.Entry == nil })
			event = j.requestEvent(q, shown, v.notes)
			return acting(ic.OnRequest, event)
		},
		check: func(a Action) error { return checkRequestAction(a, event.New) },
		apply: func(actions []Action, receipt *trace.Receipt) bool {
			for _, a := range actions {
				switch a := a.(type) {
				case Replace:
					if mp := shown[a.Index]; mp.Entry != nil {
						j.conv.Rewrite(mp, a.Content, *cmp.Or(a.IsError, &mp.Entry.Message().IsError))
					}
				case Drop:
					receipt.Reason = a.Reason
					receipt.Dropped = append(receipt.Dropped, event.New[a.Index])
					j.conv.Drop(shown[a.Index], a.Reason)
				case Note:
					if q.last != nil {
						q.last.AddNote(a.Text)
					} else {
						v.notes = append(v.notes, conversation.Written(trace.User, a.Text))
					}
				case Sampling:
					v.sampling = merged(v.sampling, a)
				}
			}
			return false
		},
		block: func(notice string) (actions []Action) {
			for i, m := range event.New {
				if m.Role == trace.User {
					actions = append(actions, Drop{Index: i, Reason: notice})
				} else {
					actions = append(actions, Replace{Index: i, Content: trace.Text(notice)})
				}
			}
			return actions
		},
	})
	return v, end
}

func (j *judge) requestEvent(q question, shown []*conversation.Mapping, notes []*conversation.Entry) *Request {
	event := &Request{Rollout: j.rollout, Branch: cmp.Or(q.label.Branch(), trace.Main), Agent: q.label.Agent, Tools: q.tools}
	for _, mp := range shown {
		m := *mp.Entry.Message()
		m.Role = mp.Role
		event.New = append(event.New, m)
	}
	history := q.messages()
	event.messages = func() []*trace.Message {
		all := history()
		for _, note := range notes {
			all = append(all, note.Message())
		}
		return all
	}
	return event
}

func checkRequestAction(a Action, fresh []trace.Message) error {
	switch a := a.(type) {
	case Replace:
		return errors.Join(checkIndex(a.Index, len(fresh)), checkContent(a.Content))
	case Drop:
		if err := checkIndex(a.Index, len(fresh)); err != nil {
			return err
		}
		if role := fresh[a.Index].Role; role != trace.User {
			return fmt.Errorf("dropped a %s message; only a user message can be dropped, so replace this one", role)
		}
		return nil
	case Sampling:
		return dialect.CheckSampling(a)
	case Note:
		return nil
	}
	return misfit(a, onRequest)
}
