package dialect

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// Request is what a harness asked for. KeepAlive, StreamError and Answer may be
// called at any time; its other methods are for one goroutine.
type Request struct {
	Dialect Dialect
	// Items is the harness view, flat, with the system prompt first. A Messages
	// user turn is a Tool item for each result and then one User item with a part
	// for each other block. A run of Responses assistant items is one Item.
	Items  []Item
	Model  string
	Stream bool
	// Tools is in chat form, or nil. Equal lists are one slice, in every rollout.
	Tools json.RawMessage
	// Fingerprint covers the model, the tools and the settings that affect sampling.
	Fingerprint Digest
	// Retry is set if the client says that it has sent this request before, and
	// RetryID if it has named the request so that a repeat can be known.
	Retry   bool
	RetryID string
	// Habits are those of the harness. Whoever knows it sets them, before Answer or WriteError.
	Habits Habits

	// These alias the caller's buffer, or are large, and go at the release.
	body             []byte
	system, rawTools value
	loose            []span // elements that hold no message
	parsed           map[span][]trace.Message

	notes
	settings   object
	toolsets   []*toolset
	tools      *toolset
	header     http.Header  // to relay
	wantsUsage bool         // in a chat stream
	forChat    bool         // as Reader.ForChat
	alive      atomic.Bool  // a keep-alive has started the stream
	relayed    atomic.Bool  // to a native upstream
	id         string       // of the reply, without a prefix
	events     atomic.Int32 // how many have been written, where they are numbered
	// For Gemini, place is the digest of the conversation, under which given notes the reply's calls.
	place Digest
	given *givenIDs
}

// Habits is what a harness does that its replies must allow for.
type Habits struct {
	// AltersRefusedRequests says that it meets a 400, 404 or 422 by sending the
	// conversation again in altered forms, each of which would be a fork.
	AltersRefusedRequests bool
	// TakesAliases says that it takes some undeclared arguments for declared ones,
	// and still runs FormerTools. It would then do what no guard had looked at.
	TakesAliases bool
	FormerTools  []string
}

// Item stands for one message of a request.
type Item struct {
	Role trace.Role
	Key  Digest
	// Spelling is set for an assistant turn.
	Spelling Spelling
	// CallIDs holds an assistant turn's calls, or the one that a result answers.
	// It is shared and must not be changed.
	CallIDs []string
	// Joined is set if the item comes from the same wire message as the one before.
	Joined bool

	system bool // it is the system member, and not an element
	nth    int32
	span
}

// span is where in the body an item's elements are.
type span struct{ start, end int32 }

// itemOf returns the item for the nth message of an element.
func itemOf(m *trace.Message, nth int) Item {
	item := Item{Role: m.Role, Key: Key(m), Joined: nth > 0, nth: int32(nth)}
	if m.Role == trace.Assistant {
		item.Spelling = SpellingOf(m)
	}
	if m.Role == trace.Tool {
		item.CallIDs = []string{m.ToolCallID}
	}
	for _, c := range m.ToolCalls {
		item.CallIDs = append(item.CallIDs, c.ID)
	}
	return item
}

// lacksID reports whether a call of m has no ID.
func lacksID(m trace.Message) bool {
	return slices.ContainsFunc(m.ToolCalls, func(c trace.ToolCall) bool { return c.ID == "" })
}

// add appends the items of the element at body[i].
func (r *Request) add(s *seen, i int, messages []trace.Message) {
	where := span{int32(i), int32(i + s.size)}
	for j := range s.items {
		r.Items = append(r.Items, s.items[j])
		r.Items[len(r.Items)-1].span = where
	}
	if len(s.items) == 0 {
		r.loose = append(r.loose, where)
	}
	r.keep(where, messages)
	r.note(s)
}

func (r *Request) note(s *seen) {
	if s.notes != nil {
		r.notes.add(s.notes)
	}
	if s.tools != nil {
		r.toolsets = append(r.toolsets, s.tools)
	}
}

func (r *Request) keep(where span, messages []trace.Message) {
	if messages == nil {
		return
	}
	if r.parsed == nil {
		r.parsed = map[span][]trace.Message{}
	}
	r.parsed[where] = messages
}

func (r *Request) bytes(where span) value { return r.body[where.start:where.end:where.end] }

// elements returns the elements that an item was read from.
func (r *Request) elements(item Item) []value {
	if r.Dialect.layout().runs && item.Role == trace.Assistant {
		return rawjson.Array(r.bytes(item.span)).List()
	}
	return []value{r.bytes(item.span)}
}

// Message returns item i, which is parsed now if it was recognised by its hash.
// The result does not alias the body.
func (r *Request) Message(i int) trace.Message {
	m := r.asSent(i)
	if r.Dialect != Gemini {
		return m
	}
	ids := r.Items[i].CallIDs // as restored
	if m.Role == trace.Tool {
		m.ToolCallID, m.Name = ids[0], ""
	}
	for j := range m.ToolCalls {
		m.ToolCalls[j].ID = ids[j]
	}
	return m
}

// asSent returns item i with the call IDs that the harness wrote.
func (r *Request) asSent(i int) trace.Message {
	item := r.Items[i]
	messages := r.parsed[item.span]
	if messages == nil {
		var d decoder // these bytes have been read without an error before
		if item.system {
			messages = r.Dialect.readSystem(&d, r.system)
		} else {
			for _, v := range r.elements(item) {
				messages = append(messages, r.readElement(&d, v)...)
			}
			if item.Role == trace.Assistant {
				messages = []trace.Message{joinTurn(messages)}
			}
		}
		r.keep(item.span, messages)
	}
	m := messages[item.nth]
	m.Content, m.ToolCalls = slices.Clone(m.Content), slices.Clone(m.ToolCalls)
	if r.forChat && r.Dialect != Chat && m.Reasoning != "" { // which name the server reads is not known
		m.ProviderState = json.RawMessage(build(Chat.Name(), build("reasoning", bothNames)))
	}
	return m
}

// readElement reads one element of the history. What [Reader.ForChat] does to a
// result it does to the whole element, because Claude Code puts a file that it has
// read beside the result. A prompt is left alone, and so is refused.
func (r *Request) readElement(d *decoder, v value) []trace.Message {
	messages := r.Dialect.readElement(d, v)
	if !r.forChat || r.Dialect == Chat || len(messages) == 0 || messages[0].Role != trace.Tool {
		return messages
	}
	for _, m := range messages {
		for i, p := range m.Content {
			if p.Opaque != nil {
				kind := clip(partKind(value(p.Opaque)))
				d.drop("a result's " + kind)
				m.Content[i] = trace.Part{Text: "[" + kind + " left out: this model cannot be shown it]"}
			}
		}
	}
	d.untranslatable = ""
	return messages
}

// joinTurn makes one assistant turn of its pieces.
func joinTurn(pieces []trace.Message) trace.Message {
	if len(pieces) == 1 {
		return pieces[0]
	}
	m := trace.Message{Role: trace.Assistant}
	var thoughts []string
	for _, p := range pieces {
		m.Content, m.ToolCalls = append(m.Content, p.Content...), append(m.ToolCalls, p.ToolCalls...)
		if p.Reasoning != "" {
			thoughts = append(thoughts, p.Reasoning)
		}
	}
	m.Reasoning = strings.Join(thoughts, "\n")
	return m
}

// Release gives the body back to the caller. Afterwards Message may not be
// called, nor Outbound for a native upstream.
func (r *Request) Release() {
	r.body, r.system, r.rawTools, r.loose, r.parsed = nil, nil, nil, nil, nil
}

// incidental lists the settings that do not affect what is sampled.
var incidental = []string{
	"stream", "stream_options", "metadata", "client_metadata", "prompt_cache_key", "prompt_cache_retention", "cache_control",
}

// finish derives all that needs the whole body.
func (r *Request) finish(h http.Header) error {
	if len(r.Items) == 0 || r.Items[len(r.Items)-1].system {
		return invalid(r.Dialect.layout().history, "is required, and must hold at least one message")
	}
	var d decoder
	model, stream := r.settings.Get("model"), r.settings.Get("stream")
	d.expect(model.IsNull() || model.IsString(), model, "model", "a string")
	d.expect(stream.IsNull() || stream.IsTrue() || stream.IsFalse(), stream, "stream", "true or false")
	d.checkSettings(r.Dialect, r.settings, "")
	r.tools = mergeToolsets(&d, r.toolsets)
	if d.err != nil {
		return d.errorAt("")
	}
	r.notes.add(&r.tools.notes)
	r.Model, r.Stream, r.Tools = model.Text(), stream.IsTrue(), r.tools.chat
	r.wantsUsage = r.settings.Get("stream_options").Get("include_usage").IsTrue()
	r.Fingerprint = fold(r.tools.sum, sum(r.settings.Without(incidental...).Value().AppendCanonical(nil)))
	r.settings = r.settings.Without("model", "stream", "stream_options")
	r.id = newID("")

	count, _ := strconv.Atoi(cmp.Or(h.Get("X-Stainless-Retry-Count"), "0"))
	r.Retry, r.RetryID = count > 0, cmp.Or(h.Get("Idempotency-Key"), h.Get("Anthropic-Retry-Group-Id"))
	for _, name := range []string{"Anthropic-Beta", "Anthropic-Version", "Openai-Beta", "X-Codex-Beta-Features"} {
		if values := h[name]; values != nil {
			if r.header == nil {
				r.header = http.Header{}
			}
			r.header[name] = slices.Clone(values)
		}
	}
	return nil
}
