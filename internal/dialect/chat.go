package dialect

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// chat is OpenAI's Chat Completions API.
//
// Its provider state is {"message": {...}, "calls": [{...}, ...], "reasoning": ...}:
// the members of an assistant turn, and of each of its calls, that trace.Message has no
// field for, and where its reasoning stood.
type chat struct{ openAI }

func (chat) Name() string   { return "chat" }
func (chat) layout() layout { return layout{path: "/chat/completions", history: "messages"} }

func (chat) Routes() []Route {
	return append([]Route{{http.MethodPost, "/v1/chat/completions", Turn}}, modelRoutes...)
}

// modelRoutes are the same at OpenAI and at Anthropic.
var modelRoutes = []Route{{http.MethodGet, "/v1/models", ListModels}, {http.MethodGet, "/v1/models/MODEL", ShowModel}}

// openAI is what OpenAI's two APIs have in common.
type openAI struct{}

func (openAI) Key(h http.Header) string {
	scheme, token, _ := strings.Cut(h.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return strings.TrimSpace(token)
}

func (openAI) SetKey(h http.Header, key string) { h.Set("Authorization", "Bearer "+key) }
func (openAI) NewCallID() string                { return newID("call_") }

func (chat) readSystem(*decoder, value) []trace.Message { return nil }

func (chat) readElement(d *decoder, v value) []trace.Message {
	o := d.object(v, "")
	var m trace.Message
	switch role := d.text(o, "", "role"); role {
	case "assistant":
		m = readChatTurn(d, o)
		d.expect(!lacksID(m), nil, ".tool_calls[].id", "a string in each call")
		return []trace.Message{m}
	case "system", "developer":
		m.Role, m.Name = trace.System, d.optionalText(o, "", "name")
	case "user":
		m.Role, m.Name = trace.User, d.optionalText(o, "", "name")
	case "tool":
		m.Role, m.ToolCallID, m.IsError = trace.Tool, d.text(o, "", "tool_call_id"), o.Get("is_error").IsTrue()
		m.Name = d.optionalText(o, "", "name")
	case "function":
		d.fail(".role", `the legacy role "function" is not supported; use "tool"`)
	default:
		d.fail(".role", "must be system, developer, user, assistant or tool, not %q", clip(role))
	}
	content := o.Get("content")
	d.expect(m.Role == trace.Tool || !content.IsNull(), content, ".content", "a string or an array of parts")
	m.Content = readContent(d, content, ".content", readChatPart)
	d.dropRest("messages[].", o, "role", "name", "content", "tool_call_id", "is_error")
	return []trace.Message{m}
}

// readContent reads what every dialect allows as content: nothing, a string, or
// a list of parts.
func readContent(d *decoder, v value, at string, readPart func(*decoder, object, string) trace.Part) trace.Content {
	if v.IsString() {
		return trace.Text(v.Text())
	}
	d.expect(v.IsNull() || v.IsArray(), v, at, "a string or an array of parts")
	var content trace.Content
	for i, part := range v.Elements() {
		at := index(at, i)
		content = append(content, readPart(d, d.object(part, at), at))
	}
	return content
}

// opaque returns a part that is passed on unread. A cache marker moves from turn
// to turn, so it is no part of it.
func opaque(o object) trace.Part {
	return trace.Part{Opaque: json.RawMessage(o.Without("cache_control").Value().Compact())}
}

func readChatPart(d *decoder, o object, at string) trace.Part {
	if o.Get("type").IsEmpty() && o.Get("text").IsString() {
		o = o.With("type", "text")
	}
	switch d.text(o, at, "type") {
	case "text":
		d.dropRest("messages[].content[].", o, "type", "text")
		return trace.Part{Text: d.text(o, at, "text")}
	case "image_url":
		image := o.Get("image_url")
		url := cmp.Or(image.Text(), image.Get("url").Text())
		d.expect(url != "", image, at+".image_url", `an object with a "url"`)
		return trace.Part{ImageURL: url, Detail: image.Get("detail").Text()}
	}
	return opaque(o)
}

// readChatTurn reads an assistant turn, of a request or of a reply.
func readChatTurn(d *decoder, o object) trace.Message {
	thoughts, said := SplitThoughts(o.Get("content"))
	reasoning, reasoningPlace := readReasoning(o, thoughts)
	m := trace.Message{
		Role:      trace.Assistant,
		Name:      d.optionalText(o, "", "name"),
		Content:   readContent(d, said, ".content", readChatPart),
		Reasoning: reasoning,
	}
	if refusal := o.Get("refusal").Text(); refusal != "" && m.Text() == "" {
		m.Content = trace.Text(refusal)
	}
	if !isBlank(o.Get("function_call")) {
		d.fail(".function_call", "is a legacy form that is not supported; use tool_calls")
	}
	var callExtras []value
	for i, v := range d.list(o.Get("tool_calls"), ".tool_calls") {
		at := index(".tool_calls", i)
		call := d.object(v, at)
		if kind := call.Get("type").Text(); kind != "" && kind != "function" {
			d.fail(at+".type", `must be "function", not %q`, clip(kind))
		}
		if isBlank(call.Without("type", "index").Value()) {
			continue
		}
		f := d.object(call.Get("function"), at+".function")
		c := trace.ToolCall{ID: d.optionalText(call, at, "id"), Name: d.optionalText(f, at+".function", "name")}
		if arguments := f.Get("arguments"); arguments.IsObject() { // as some servers send them
			c.Arguments = string(arguments.Compact())
		} else {
			c.Arguments = d.optionalText(f, at+".function", "arguments")
		}
		m.ToolCalls = append(m.ToolCalls, c)
		if extra := unknown(call, "id", "type", "function", "index"); extra != nil {
			for len(callExtras) < len(m.ToolCalls)-1 {
				callExtras = append(callExtras, value("{}"))
			}
			callExtras = append(callExtras, extra)
		}
	}
	extra := unknown(o, "role", "name", "content", "reasoning", "reasoning_content", "tool_calls", "function_call", "cache_control")
	if extra != nil || callExtras != nil || reasoningPlace != nil {
		state := build("message", extra, "reasoning", reasoningPlace)
		if callExtras != nil {
			state = state.With("calls", callExtras)
		}
		m.ProviderState = json.RawMessage(build(Chat.Name(), state))
	}
	return m
}

// isBlank reports whether v says nothing. Some servers write every member that there
// is, with empty strings and zeros in those that do not apply.
func isBlank(v value) bool {
	if !v.IsObject() {
		return v.IsEmpty() || v.IsFalse() || string(v) == "0"
	}
	return !slices.ContainsFunc(v.Object(), func(m rawjson.Member) bool { return !isBlank(m.Value) })
}

// unknown returns a copy of the members of o that have a value and are not among
// known, or nil.
func unknown(o object, known ...string) value {
	var rest object
	for _, m := range o {
		if !m.Value.IsEmpty() && !slices.Contains(known, m.Key) {
			rest = append(rest, m)
		}
	}
	if rest == nil {
		return nil
	}
	return rest.Value().Compact()
}

func (chat) readTools(d *decoder, t *toolset, list value) {
	for i, v := range list.Elements() {
		at := index("", i)
		o := d.object(v, at)
		if o.Get("type").IsEmpty() { // some clients leave it out, and some servers need it
			v = o.With("type", "function").Value()
		} else if kind := o.Get("type").Text(); kind != "function" {
			d.fail(at+".type", `must be "function", not %q`, clip(kind))
		}
		name := d.text(d.object(o.Get("function"), at+".function"), at+".function", "name")
		t.add(d, at, tool{canonical: name, name: name, chat: v})
	}
}

func (chat) nativeTool(function value) value { return build("type", "function", "function", function) }

func (chat) chatSettings(r *Request, o *Outbound) { o.copySettings(r.settings) }

func (chat) relay(r *Request, view []Entry, o *Outbound) {
	for _, e := range view {
		wire := e.Wire
		if e.Item >= 0 && r.Items[e.Item].Role != trace.Assistant {
			own := r.bytes(r.Items[e.Item].span)
			if !e.Verbatim {
				own = own.With("content", keepMarker(rawjson.ReadOnly(wire).Get("content"), own.Get("content")))
			}
			if id := wireCallID(wire); id.Text() != own.Get("tool_call_id").Text() {
				own = own.With("tool_call_id", id)
			}
			if role := rawjson.ReadOnly(wire).Get("role"); role.Text() == string(trace.User) && r.Items[e.Item].Role == trace.System {
				own = own.With("role", role)
			}
			wire = string(own)
		}
		o.Messages = append(o.Messages, wire)
	}
}

// keepMarker returns content with the cache marker of the content that it replaces.
func keepMarker(content, old value) value {
	marker := markerOf(old.List())
	if marker == nil {
		return content
	}
	return rawjson.Array(mark(Parts(content), marker)...)
}

// Parts returns content as a list, also if it is a string.
func Parts(content value) []value {
	if content.IsString() {
		return []value{build("type", "text", "text", content)}
	}
	return content.List()
}

// markerOf returns the last cache marker among blocks, or nil.
func markerOf(blocks []value) value {
	for _, b := range slices.Backward(blocks) {
		if marker := b.Get("cache_control"); !marker.IsNull() {
			return marker
		}
		if marker := markerOf(b.Get("content").List()); marker != nil {
			return marker
		}
	}
	return nil
}

// mark puts a cache marker, if there is one, on the last block that can bear it.
func mark(blocks []value, marker value) []value {
	for i := len(blocks) - 1; i >= 0 && marker != nil; i-- {
		if !isThinking(blocks[i]) {
			blocks[i], marker = blocks[i].With("cache_control", marker), nil
		}
	}
	return blocks
}
