package interception

import (
	"cmp"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// This file is for the calls that an agent reads out of a reply's text. One cannot be
// taken out of the text, so to block one is to withhold the whole reply.

// notRun is what the model is told of a call that was withheld with a blocked one.
const notRun = "Not run, because another call of this reply was blocked."

// splitCalls returns the calls that a reply makes through the API, and those in its text.
func splitCalls(calls []*conversation.Call) (native, inText []*conversation.Call) {
	for _, call := range calls {
		if call.InText {
			inText = append(inText, call)
		} else {
			native = append(native, call)
		}
	}
	return native, inText
}

// blockedInText reports whether a reply has calls in its text, and any of its calls was answered.
func blockedInText(calls []*conversation.Call) bool {
	hasText := slices.ContainsFunc(calls, func(call *conversation.Call) bool { return call.InText })
	return hasText && slices.ContainsFunc(calls, func(call *conversation.Call) bool { return call.Answer != nil })
}

// withholdBeside settles a call of a reply that is withheld as a whole.
func withholdBeside(call *conversation.Call) {
	if call.Answer != nil {
		return
	}
	call.Withdraw()
	if !call.InText { // the API wants a result for it
		call.SetAnswer(trace.Text(notRun), true)
		call.Outcome = trace.NotRun
	}
}

// answerInText returns the user message that follows a withheld reply.
func answerInText(calls []*conversation.Call) *conversation.Entry {
	var answers []string
	for _, call := range calls {
		if call.Answer != nil {
			answers = append(answers, call.Answer.Message().Text())
		}
	}
	if len(answers) < len(calls) {
		answers = append(answers, "No other command of this reply was run.")
	}
	return conversation.Written(trace.User, strings.Join(answers, "\n\n"))
}

// changedText returns a reply's text with the arguments that are to run.
func (d *dialogue) changedText(m *trace.Message, inText []*conversation.Call) (string, error) {
	changed := make([]string, len(inText))
	for i, call := range inText {
		changed[i] = call.Changed
	}
	if cmp.Or(changed...) == "" {
		return m.Text(), nil
	}
	return d.profile.Calls.Change(m.Text(), changed)
}

// checkChangesInText fails the rollout if an interceptor's change cannot be delivered.
func (d *dialogue) checkChangesInText(m *trace.Message, calls []*conversation.Call) *ending.Report {
	_, inText := splitCalls(calls)
	if _, err := d.changedText(m, inText); err != nil {
		return ending.InterceptorFailed.Because(err.Error())
	}
	return nil
}

// withChangesInText returns m as the harness is to get it.
func (d *dialogue) withChangesInText(m *trace.Message, inText []*conversation.Call) *trace.Message {
	if len(inText) == 0 {
		return m
	}
	// Only a replay under another profile fails here. The agent then gets no text, and runs nothing.
	text, _ := d.changedText(m, inText)
	text = d.relocate(text)
	if text == m.Text() {
		return m
	}
	changed := *m
	changed.Content, changed.ProviderState = trace.Text(text), nil
	return &changed
}
