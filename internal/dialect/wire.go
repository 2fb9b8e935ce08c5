package dialect

import (
	"cmp"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// Wire returns m as a chat upstream is sent it: with the IDs that the model
// wrote, its chat provider state, and its reasoning where the server wrote it. A
// system message that is not leading becomes a user message, because many chat
// templates allow it nowhere else.
func Wire(m *trace.Message, leading bool) string {
	if m.Role == trace.Assistant {
		return string(chatTurn(whole(m), toUpstream).Value())
	}
	role := m.Role
	if role == trace.System && !leading {
		role = trace.User
	}
	buf := scratch.Get().(*[]byte)
	defer scratch.Put(buf)
	b := rawjson.AppendString(append((*buf)[:0], `{"role":`...), string(role))
	if m.Name != "" {
		b = rawjson.AppendString(append(b, `,"name":`...), m.Name)
	}
	if m.Role == trace.Tool {
		b = rawjson.AppendString(append(b, `,"tool_call_id":`...), cmp.Or(m.NativeID, m.ToolCallID))
	}
	*buf = append(appendChatContent(append(b, `,"content":`...), m.Content), '}')
	return string(*buf)
}

// FromWire is the inverse of [Wire]. The wire form has no IsError, and only one ID.
func FromWire(wire string) trace.Message {
	var d decoder
	return Chat.readElement(&d, rawjson.ReadOnly(wire))[0]
}

func appendChatContent(b []byte, c trace.Content) []byte {
	if c.IsText() {
		return rawjson.AppendString(b, c.Text())
	}
	parts := make([]value, len(c))
	for i, p := range c {
		switch {
		case p.Opaque != nil:
			parts[i] = value(p.Opaque)
		case p.ImageURL != "":
			parts[i] = build("type", "image_url", "image_url", build("url", p.ImageURL, "detail", optional(p.Detail)))
		default:
			parts[i] = build("type", "text", "text", p.Text)
		}
	}
	return append(b, rawjson.Array(parts...)...)
}

// audience says whom an assistant turn is written for.
type audience int

const (
	toUpstream audience = iota // with the model's own IDs
	toHarness
	toHarnessStream
)

// call returns the ID and the arguments of c that the audience gets.
func (a audience) call(c trace.ToolCall) (id, arguments string) {
	if a == toUpstream {
		return cmp.Or(c.NativeID, c.ID), c.Arguments
	}
	return c.ID, c.Arguments
}

func chatTurn(d delivery, to audience) object {
	content := rawjson.Null
	if len(d.Content) > 0 || len(d.ToolCalls) == 0 {
		content = appendChatContent(nil, d.Content)
	}
	state := stateOf(d.Message, Chat)
	reasoningPlace := bothNames
	if to == toUpstream {
		reasoningPlace = state.Get("reasoning")
	}
	turn := withReasoning(object{}.With("role", "assistant", "name", optional(d.Name), "content", content), d.Reasoning, reasoningPlace)

	extras := state.Get("calls").List()
	calls := make([]value, len(d.ToolCalls))
	for i, c := range d.ToolCalls {
		id, arguments := to.call(c)
		call := object{}.With("id", id, "type", "function", "function", build("name", c.Name, "arguments", arguments))
		if to == toHarnessStream {
			call = call.With("index", i)
		}
		if d.kept[i] < len(extras) {
			call = underlay(call, extras[d.kept[i]].Object())
		}
		calls[i] = call.Value()
	}
	if len(calls) > 0 {
		turn = turn.With("tool_calls", calls)
	}
	return underlay(turn, state.Get("message").Object())
}

// underlay returns o and then the members of extra that o does not have.
func underlay(o, extra object) object {
	own := o
	for _, m := range extra {
		if own.Get(m.Key) == nil {
			o = append(o, m)
		}
	}
	return o
}
