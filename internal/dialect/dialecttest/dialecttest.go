// Package dialecttest plays both peers of the proxy in each API, for tests: an
// agent that keeps a history, and a provider that writes replies.
//
// It shares no code with package dialect, so that each checks the other, and it
// panics on what it cannot read.
package dialecttest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"strings"

	"github.com/interpose/interpose/trace"
)

// Object is a JSON object.
type Object = map[string]any

// Turn is what a model says.
type Turn struct {
	Text, Reasoning string
	Calls           []trace.ToolCall
	// Stop is the stop reason in the API's own words. A provider picks the usual
	// one if it is empty.
	Stop      string
	ID, Model string
	Usage     trace.Usage
}

// API is one of the model APIs.
type API struct {
	Name string
	// Path is the route below /v1, and History the member that holds the conversation.
	Path, History string
	// Done, Calling and Cut are its stop reasons.
	Done, Calling, Cut string

	request func(system string, tool Object) Object
	user    func(text string, images []string) Object
	results func(results []Result) []any
	// reply writes a provider's JSON reply, and events the same as a stream.
	reply  func(t Turn) Object
	events func(reply Object) []Object
	// gather is the inverse of events, and read that of reply. It also returns
	// the elements that a client adds to its history.
	gather func(events []Object) Object
	read   func(reply Object) (Turn, []any)
}

// APIs lists them all.
var APIs = []*API{Chat, Messages, Responses, Gemini}

// Secret stands in each provider's reply where only that provider can read it:
// as a signature, or as encrypted reasoning.
const Secret = "opaque-c2lnbmVk"

// Reply returns what a provider sends for t. A stream has many small deltas.
func (api *API) Reply(t Turn, stream bool) []byte {
	if t.Stop == "" {
		if t.Stop = api.Done; len(t.Calls) > 0 {
			t.Stop = api.Calling
		}
	}
	if !stream {
		return JSON(api.reply(t))
	}
	var out []byte
	for _, event := range api.events(Parse(JSON(api.reply(t)))) {
		if kind, named := event["type"]; named {
			out = fmt.Appendf(out, "event: %s\n", kind)
		}
		out = fmt.Appendf(out, "data: %s\n\n", JSON(event))
	}
	if api == Chat {
		out = append(out, "data: [DONE]\n\n"...)
	}
	return out
}

// Result is the result of a tool call.
type Result struct{ ID, Text string }

// Agent is a client that re-sends its history, and has one tool, bash.
type Agent struct {
	*API
	// Members are those of its requests, but for the history.
	Members  Object
	Elements []any
}

// NewAgent returns an agent that is about to send its first prompt.
func (api *API) NewAgent(system, prompt string, stream bool) *Agent {
	schema := Object{"type": "object", "properties": Object{"command": Object{"type": "string"}}}
	a := &Agent{API: api, Members: api.request(system, Object{"name": "bash", "description": "Runs a command.", "parameters": schema})}
	a.Elements, _ = a.Members[api.History].([]any)
	a.Members["model"], a.Members["stream"] = "asked-for", stream
	if stream && api == Chat {
		a.Members["stream_options"] = Object{"include_usage": true}
	}
	a.Say(prompt)
	return a
}

// Say adds a user message.
func (a *Agent) Say(text string, imageURLs ...string) {
	a.Elements = append(a.Elements, a.user(text, imageURLs))
}

// Report adds the results of one turn's calls.
func (a *Agent) Report(results ...Result) { a.Elements = append(a.Elements, a.results(results)...) }

// Body returns its next request.
func (a *Agent) Body() []byte {
	a.Members[a.History] = a.Elements
	if a.API != Gemini {
		return JSON(a.Members)
	}
	members := maps.Clone(a.Members)
	delete(members, "model")
	delete(members, "stream")
	return JSON(members)
}

// Route returns where its next request goes, below a rollout's URL.
func (a *Agent) Route() string {
	return a.RouteFor(Text(a.Members, "model"), a.Members["stream"] == true)
}

// RouteFor returns the route of a request, with the API's version.
func (api *API) RouteFor(model string, stream bool) string {
	switch {
	case api != Gemini:
		return "/v1" + api.Path
	case stream:
		return "/v1beta/models/" + model + ":streamGenerateContent?alt=sse"
	}
	return "/v1beta/models/" + model + api.Path
}

// Accept reads a reply, and adds it to the history.
func (a *Agent) Accept(body []byte) Turn {
	t, elements := a.read(a.Whole(body))
	a.Elements = append(a.Elements, elements...)
	return t
}

// Whole returns a reply as one object, also if it came as a stream.
func (a *Agent) Whole(body []byte) Object {
	if a.Members["stream"] == true {
		return Parse(JSON(a.gather(Events(body))))
	}
	return Parse(body)
}

// Events returns the JSON events of a stream.
func Events(body []byte) []Object {
	var events []Object
	for event := range strings.SplitSeq(string(body), "\n\n") {
		name := ""
		for line := range strings.SplitSeq(event, "\n") {
			switch field, text, _ := strings.Cut(line, ": "); {
			case strings.HasPrefix(line, "{"): // an error of Gemini's
				events = append(events, Parse([]byte(line)))
			case field == "event":
				name = text
			case field == "data" && text != "[DONE]":
				events = append(events, Parse([]byte(text)))
				if kind := Text(events[len(events)-1], "type"); kind != name {
					panic(fmt.Sprintf("event %q has type %q", name, kind))
				}
			}
		}
	}
	return events
}

// JSON encodes v.
func JSON(v any) []byte {
	var b bytes.Buffer
	enc := json.NewEncoder(&b)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(v); err != nil {
		panic(err)
	}
	return bytes.TrimSpace(b.Bytes())
}

// Parse decodes an object.
func Parse(data []byte) Object {
	var o Object
	if err := json.Unmarshal(data, &o); err != nil {
		panic(fmt.Sprintf("%v in %q", err, data))
	}
	return o
}

// At returns what a path of keys and indexes leads to in decoded JSON, or nil.
// A negative index counts from the end.
func At(v any, path ...any) any {
	for _, step := range path {
		switch step := step.(type) {
		case string:
			o, _ := v.(Object)
			v = o[step]
		case int:
			list, _ := v.([]any)
			if step < 0 {
				step += len(list)
			}
			if step < 0 || step >= len(list) {
				return nil
			}
			v = list[step]
		}
	}
	return v
}

// Text is [At] for a string.
func Text(v any, path ...any) string {
	s, _ := At(v, path...).(string)
	return s
}

// List is [At] for an array.
func List(v any, path ...any) []any {
	list, _ := At(v, path...).([]any)
	return list
}

func number(v any, path ...any) int {
	f, _ := At(v, path...).(float64)
	return int(f)
}

// pieces cuts s as a tokenizer might.
func pieces(s string) []string {
	var out []string
	for runes := []rune(s); len(runes) > 0; runes = runes[min(4, len(runes)):] {
		out = append(out, string(runes[:min(4, len(runes))]))
	}
	return out
}
