// Package dialect speaks the four model APIs: OpenAI Chat Completions,
// Anthropic Messages, OpenAI Responses and Google Gemini.
//
// One turn passes through it in four steps. A [Reader] turns the harness's body
// into a [Request]. [Request.Outbound] turns the model view into the upstream's
// request. [Outbound.ReadReply] or [Outbound.ReadStream] gives the [Reply], and
// [Request.Answer] writes what the harness gets. Every dialect is read into
// trace.Message and written from it, so there is no translator for a pair.
//
// Whatever is done once for each message may be plain and slow. Whatever is done
// for each message on each turn, which is all in reader.go and Outbound, may not.
package dialect

import (
	"crypto/rand"
	"net/http"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/internal/sse"
	"github.com/interpose/interpose/trace"
)

// Dialect is one of [All]. It is comparable.
type Dialect interface {
	// Name is "chat", "messages", "responses" or "gemini".
	Name() string
	// Routes lists what the dialect serves below a rollout's URL.
	Routes() []Route
	// Key returns the API key in a request's headers, and SetKey puts one there.
	Key(h http.Header) string
	SetKey(h http.Header, key string)
	// NewCallID returns an ID for a call that the model gave none, or a used one.
	NewCallID() string

	layout() layout

	// readElement reads one element of the history, and readSystem the member
	// that holds the system prompt.
	readElement(d *decoder, v value) []trace.Message
	readSystem(d *decoder, v value) []trace.Message
	readTools(d *decoder, t *toolset, list value)

	// chatSettings puts the request's settings into o by their chat names.
	chatSettings(r *Request, o *Outbound)
	// impose sets settings that are given by their chat names. A nil value removes one.
	impose(o *Outbound, settings object)
	// relay puts the view into o in this dialect's own form.
	relay(r *Request, view []Entry, o *Outbound)
	// nativeTool returns the declaration of a chat function.
	nativeTool(function value) value

	readReply(o *Outbound, v value) (*Reply, error)
	readStream(o *Outbound, events *sse.Reader) (*Reply, error)

	answer(r *Request, d delivery) []byte
	keepAlive(r *Request, first bool) []byte
	errorBody(e *Error) value
	streamError(r *Request, e *Error) []byte
}

// The dialects.
var (
	Chat      Dialect = chat{}
	Messages  Dialect = messages{}
	Responses Dialect = responses{}
	Gemini    Dialect = gemini{}
)

// All lists the dialects. A server has the routes of each, and takes its key header.
var All = []Dialect{Chat, Messages, Responses, Gemini}

// layout says where a dialect keeps things.
type layout struct {
	path    string // below /v1
	history string // the member that holds the conversation
	system  string // the member that holds the system prompt, if there is one
	// countPath is the route that counts a prompt, and countMember has the count in its reply.
	countPath, countMember string
	// runs is set if consecutive assistant elements make one turn.
	runs bool
	// lone is the first byte of a value that may stand for a history of one element, or 0.
	lone byte
}

type (
	value  = rawjson.Value
	object = rawjson.Object
)

var build = rawjson.Build

func typeOf(v value) string { return v.Get("type").Text() }

// optional returns s as JSON, or nil, which leaves a member out, if s is empty.
func optional(s string) value {
	if s == "" {
		return nil
	}
	return rawjson.String(s)
}

// newID returns an ID that no other reply has: Claude Code merges turns that share one.
func newID(prefix string) string { return prefix + rand.Text() }
