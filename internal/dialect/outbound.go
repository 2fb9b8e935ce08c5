package dialect

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"unsafe"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// Entry is one message of the model view.
type Entry struct {
	// Wire is the message as [Wire] gives it.
	Wire string
	// Message is rarely called, unless the upstream is native.
	Message func() *trace.Message
	// Item is the request's item that the entry stands for, or -1.
	Item int
	// Verbatim is set if the entry is that item, unchanged.
	Verbatim bool
}

// Outbound is a request to the upstream. It does not alias the harness's body.
type Outbound struct {
	Dialect Dialect
	// Path is the route below /v1. For Gemini it is what follows the model's name there.
	Path  string
	Model string
	// Messages holds the elements of the history, as JSON.
	Messages []string
	// Tools is in chat form, whatever the dialect. It must not be changed in place.
	Tools json.RawMessage
	// Settings holds every other member but stream, and may be edited.
	Settings map[string]json.RawMessage
	// Header holds the harness's headers that the upstream needs. It may be nil.
	Header http.Header
	// Dropped names what the request held and the upstream is not sent.
	Dropped []string
	// DroppedTools names the types of the tools among those.
	DroppedTools []string
	// Take, if set, is offered the members of a chat reply or chunk, and of its
	// choice, other than the message, usage and finish reason. The value is valid
	// only during the call. Returning true keeps the member from the harness.
	Take func(key string, value []byte) bool
	// OnPiece, if set, is called for each piece of a streamed reply. A keep-alive is none.
	OnPiece func()

	native        bool
	system, tools value // of a native request
}

// Outbound returns the upstream request for a model view. The error is an [*Error].
func (r *Request) Outbound(view []Entry, im Imposed) (*Outbound, error) {
	o := &Outbound{Dialect: Chat, Model: r.Model, Tools: r.Tools, Settings: map[string]json.RawMessage{}}
	if im.Model != "" {
		o.Model = im.Model
	}
	switch {
	case im.Native && r.unrelayable != "":
		return nil, &Error{Kind: Invalid, Message: r.unrelayable + " is not supported, as its calls could not be intercepted; declare it as a function tool"}
	case im.Native:
		if r.relay(view, o); r.updates {
			o.removeUpdates(im)
		}
	case r.untranslatable != "" && (r.strangeTurn || slices.ContainsFunc(view, holdsOpaque)):
		return nil, &Error{Kind: Invalid, Message: r.untranslatable + " has no form in Chat Completions; leave it out, or relay the request with --model-api native"}
	default:
		o.Messages = make([]string, len(view))
		for i := range view {
			o.Messages[i] = view[i].Wire
		}
		o.Dropped, o.DroppedTools = slices.Clone(r.dropped), r.droppedTools
		r.Dialect.chatSettings(r, o)
	}
	o.Path = o.Dialect.layout().path
	if err := cmp.Or(o.imposeSampling(im), o.imposeTools(im.Tools)); err != nil {
		return nil, err
	}
	o.offerServed(im)
	if o.Tools == nil && !o.native && r.Dialect != Chat {
		// Chat servers refuse these without tools; the other dialects allow them.
		delete(o.Settings, "tool_choice")
		delete(o.Settings, "parallel_tool_calls")
	}
	return o, nil
}

func (o *Outbound) gotPiece() {
	if o.OnPiece != nil {
		o.OnPiece()
	}
}

func (o *Outbound) drop(name string) { o.Dropped = withName(o.Dropped, name) }

func (o *Outbound) dropRest(prefix string, members object, known ...string) {
	o.Dropped = withRest(o.Dropped, prefix, members, known)
}

// holdsOpaque tells whether what cannot be translated is still there: an
// interceptor may have put text in its place.
func holdsOpaque(e Entry) bool {
	return slices.ContainsFunc(e.Message().Content, func(p trace.Part) bool { return p.Opaque != nil })
}

func (r *Request) relay(view []Entry, o *Outbound) {
	o.Dialect, o.Header, o.native = r.Dialect, r.header.Clone(), true
	o.tools = slices.Clone(r.rawTools)
	r.relayed.Store(true)
	o.copySettings(r.settings)
	r.Dialect.relay(r, view, o)
}

func (o *Outbound) copySettings(settings object) {
	for _, m := range settings {
		o.Settings[m.Key] = json.RawMessage(m.Value)
	}
}

// Count returns the upstream request that counts the tokens of the harness view.
// For a native upstream its Path is that of the route that counts; otherwise it is
// the chat request whose prompt is to be counted.
func (r *Request) Count(im Imposed) (*Outbound, error) {
	im.Sampling = nil
	o, err := r.Outbound(r.View(), im)
	if err == nil && o.Dialect != Chat {
		o.Path = o.Dialect.layout().countPath
	}
	return o, err
}

// View returns the harness view as a model view.
func (r *Request) View() []Entry {
	view := make([]Entry, len(r.Items))
	for i := range view {
		m := r.Message(i)
		view[i] = Entry{Wire: Wire(&m, i == 0), Message: func() *trace.Message { return &m }, Item: i, Verbatim: true}
	}
	return view
}

// Body returns the request's JSON in pieces, so that the history is not copied.
func (o *Outbound) Body(stream bool) []string {
	l := o.Dialect.layout()
	pieces := append(make([]string, 0, 2*len(o.Messages)+8), `{"`+l.history+`":[`)
	for i, m := range o.Messages {
		if i > 0 {
			pieces = append(pieces, ",")
		}
		pieces = append(pieces, m)
	}
	pieces = append(pieces, "]")
	if o.system != nil {
		pieces = append(pieces, `,"`+l.system+`":`, frozen(o.system))
	}
	tools := value(o.Tools)
	if o.native {
		tools = o.tools
	}
	if tools != nil {
		pieces = append(pieces, `,"tools":`, frozen(tools))
	}

	tail := make([]byte, 0, 256)
	inURL := o.Dialect == Gemini // the model, and whether to stream
	if o.Model != "" && !inURL {
		tail = rawjson.AppendString(append(tail, `,"model":`...), o.Model)
	}
	for _, name := range slices.Sorted(maps.Keys(o.Settings)) {
		tail = append(append(rawjson.AppendString(append(tail, ','), name), ':'), o.Settings[name]...)
	}
	if stream && !inURL {
		tail = append(tail, `,"stream":true`...)
		if o.Dialect == Chat {
			tail = append(tail, `,"stream_options":{"include_usage":true}`...)
		}
	}
	return append(pieces, frozen(append(tail, '}')))
}

// frozen returns b as a string without a copy. Nothing may write to b afterwards.
func frozen(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

// AnyModel is the name that interpose gives an agent when the user has named no model.
const AnyModel = "policy"
