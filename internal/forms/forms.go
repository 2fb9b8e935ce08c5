// Package forms writes a conversation in another form, for a server that refuses it
// as it is: one whose template insists on alternating roles, say, or that will not
// take back a call that the policy got wrong.
//
// A [Search] finds the forms that a server wants by trying them. Each form changes
// only the messages that need it, and [Request.In] reports every change for the trace.
package forms

import (
	"encoding/json"
	"regexp"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// Request is what a form is applied to.
type Request struct {
	// Messages holds the elements of the history, as JSON, and Tools is in chat form.
	Messages []string
	Tools    json.RawMessage
	// Chat is false for the other APIs. Their relays leave only arguments to mend.
	Chat bool
}

// form is one way in which a server may want a conversation.
type form struct {
	name  string
	apply func(Request, []message) []message
	// hint matches a refusal that asks for the form.
	hint *regexp.Regexp
	// ofMistakes marks a form that changes only what a policy got wrong, and is tried
	// after any refusal. The others change sound conversations too, so they need their
	// hint, or they would be learnt from a fault that passed while they were being tried.
	ofMistakes bool
	// group is shared by forms of which one at most can hold.
	group string
}

func hint(pattern string) *regexp.Regexp { return regexp.MustCompile("(?i)" + pattern) }

const unknownMember = `unsupported|not (supported|permitted|allowed)|(unknown|unexpected|unrecognized|extra|additional) (field|propert|key|input|param)`

// all lists the forms in the order in which they are applied. docs/models.md describes them.
var all = []form{
	{name: "object_arguments", apply: objectArguments, hint: hint(`arguments`), ofMistakes: true},
	{name: "plain_arguments", apply: plainArguments, hint: hint(`arguments|surrogate`), ofMistakes: true},
	{name: "unknown_calls_as_text", apply: unknownCallsAsText, hint: hint(`\bname\b|unknown (tool|function)`), ofMistakes: true},
	{name: "no_empty_turns", apply: noEmptyTurns, hint: hint(`empty|blank|content or`), ofMistakes: true},
	{name: "no_markers", apply: noMarkers, hint: hint(`marker|special token|<\|`), ofMistakes: true},
	{name: "unique_ids", apply: uniqueIDs, hint: hint(`duplicate|unique`), ofMistakes: true},
	{name: "short_ids", apply: shortIDs, hint: hint(`call.?ids?\b`)},
	{name: "single_calls", apply: singleCalls, hint: hint(`(single|one|multiple|parallel|several|many)[ _-](tool|function|call)|template|jinja`)},
	{name: "no_null_content", apply: noNullContent, hint: hint(`NoneType|content\b.*\bnull|\bnull\b.*content`)},
	{name: "no_extra_members", apply: noExtraMembers, hint: hint(unknownMember)},
	{name: "reasoning_content", apply: reasoningAs("reasoning_content"), hint: hint(`reasoning|thinking`), group: "reasoning"},
	{name: "reasoning", apply: reasoningAs("reasoning"), hint: hint(`reasoning|thinking`), group: "reasoning"},
	{name: "no_reasoning", apply: reasoningAs(""), hint: hint(`reasoning|thinking`), group: "reasoning"},
	{name: "no_system", apply: noSystem, hint: hint(`system (role|message|prompt)s? (is |are )?not|not support (the )?system`)},
	{name: "alternating_roles", apply: alternatingRoles, hint: hint(`alternat|\b(roles?|turns?|user|assistant)\b|consecutive|successive|template|jinja|message (order|sequence)`)},
}

// Set is a set of forms. The zero value leaves a conversation as it is.
type Set uint32

// forArguments holds the first two, which are about the arguments of calls.
const forArguments Set = 0b11

func (s Set) has(i int) bool { return s&(1<<i) != 0 }

// with returns s with form i, and without the others of its group.
func (s Set) with(i int) Set {
	for j, other := range all {
		if other.group != "" && other.group == all[i].group {
			s &^= 1 << j
		}
	}
	return s | 1<<i
}

// Union returns the forms of both sets. Where two exclude each other, newer's holds.
func (s Set) Union(newer Set) Set {
	for i := range all {
		if newer.has(i) {
			s = s.with(i)
		}
	}
	return s
}

// Names returns the names of the forms.
func (s Set) Names() (names []string) {
	for i, f := range all {
		if s.has(i) {
			names = append(names, f.name)
		}
	}
	return names
}

// message is a message on its way through the forms. It stands for those of the
// request from the index from up to the index to.
type message struct {
	rawjson.Value
	from, to int
	// forms holds those that have changed it.
	forms Set
	// fresh is true if the form that is being applied has.
	fresh bool
}

func (m message) role() trace.Role { return trace.Role(m.Get("role").Text()) }

func (m message) calls() []rawjson.Value { return m.Get("tool_calls").List() }

// as returns m with other JSON.
func (m message) as(v rawjson.Value) message {
	m.Value, m.fresh = v, true
	return m
}

// with returns m with members set, or removed where the value is a nil [rawjson.Value].
func (m message) with(pairs ...any) message { return m.as(m.With(pairs...)) }

// over returns m, standing for other's messages too.
func (m message) over(other message) message {
	m.from, m.to = min(m.from, other.from), max(m.to, other.to)
	m.forms, m.fresh = m.forms|other.forms, true
	return m
}

// Sent is a request in some forms.
type Sent struct {
	Messages []string
	// Changes says how they differ from the request's.
	Changes []trace.PromptChange
}

// In returns the request in these forms.
func (r Request) In(set Set) Sent {
	if !r.Chat {
		set &= forArguments
	}
	if set == 0 {
		return Sent{Messages: r.Messages}
	}
	messages := make([]message, len(r.Messages))
	for i, text := range r.Messages {
		messages[i] = message{Value: rawjson.ReadOnly(text), from: i, to: i + 1}
	}
	for i, f := range all {
		if !set.has(i) {
			continue
		}
		messages = f.apply(r, messages)
		for j, m := range messages {
			if m.fresh {
				messages[j].forms, messages[j].fresh = m.forms|1<<i, false
			}
		}
	}

	var sent Sent
	for len(messages) > 0 {
		// Messages that stand for the same ones make one change.
		whole, n := messages[0], 1
		for ; n < len(messages) && messages[n].from < whole.to; n++ {
			whole = whole.over(messages[n])
		}
		sent.add(r, whole, messages[:n])
		messages = messages[n:]
	}
	return sent
}

func (s *Sent) add(r Request, whole message, parts []message) {
	if whole.forms == 0 {
		s.Messages = append(s.Messages, r.Messages[whole.from])
		return
	}
	change := trace.PromptChange{At: whole.from, Count: whole.to - whole.from, Forms: whole.forms.Names()}
	for _, m := range parts {
		s.Messages = append(s.Messages, string(m.Value))
		change.Messages = append(change.Messages, json.RawMessage(m.Value))
	}
	s.Changes = append(s.Changes, change)
}

// eachTurn applies f to the assistant's messages.
func eachTurn(messages []message, f func(message) message) []message {
	for i, m := range messages {
		if m.role() == trace.Assistant {
			messages[i] = f(m)
		}
	}
	return messages
}
