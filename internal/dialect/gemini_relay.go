package dialect

import (
	"cmp"
	"mime"
	"path"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// unsigned is what Google documents as the signature of a call that Gemini did not
// write. The API refuses a turn whose first call has none.
const unsigned = "skip_thought_signature_validator"

// contents writes the conversation of a native Gemini request.
type contents struct {
	history
	// calls holds each functionCall that has been written, by the ID that its result has.
	calls map[string]value
}

func (gemini) relay(r *Request, view []Entry, o *Outbound) {
	c := contents{history{r: r, o: o}, map[string]value{}}
	view = c.system(view, func(m *trace.Message, _ value) value { return build("parts", promptParts(m.Content)) })
	for len(view) > 0 {
		n := c.sharing(view)
		if c.role(view[0]) == trace.Assistant {
			c.add(view[0], c.modelTurn(view[0])...)
		} else {
			c.add(view[0], c.userTurn(view[:n]))
		}
		view = view[n:]
	}
}

func (c *contents) modelTurn(e Entry) []value {
	m := e.Message()
	var elements []value
	if e.Verbatim && stateOf(m, Gemini) == nil && !renamed(m) {
		elements = c.r.elements(c.r.Items[e.Item])
	} else if parts := modelParts(whole(m), toUpstream); len(parts) > 0 {
		elements = []value{build("role", "model", "parts", parts)}
	} else {
		c.o.drop("an assistant turn with no text or call")
	}
	waiting := m.ToolCalls
	for _, element := range elements {
		for _, part := range oneOrMany(element.Get("parts")) {
			if isCallPart(part) && len(waiting) > 0 {
				id, _ := toUpstream.call(waiting[0])
				c.calls[id] = fields(part).Get("functionCall")
				waiting = waiting[1:]
			}
		}
	}
	return elements
}

// userTurn returns the content that holds these entries.
func (c *contents) userTurn(entries []Entry) value {
	var own value // the request's content that they stand for, if any
	var parts []value
	divided := map[span][][]value{}
	for _, e := range entries {
		var old []value
		if e.Item >= 0 && !c.r.Items[e.Item].system {
			item := c.r.Items[e.Item]
			if divided[item.span] == nil {
				own = c.r.bytes(item.span)
				divided[item.span] = byItem(oneOrMany(own.Get("parts")), isResultPart)
			}
			old = divided[item.span][item.nth]
		}
		switch {
		case c.role(e) == trace.Tool:
			parts = append(parts, c.result(e, old))
		case e.Verbatim:
			parts = append(parts, old...)
		default:
			parts = append(parts, promptParts(e.Message().Content)...)
		}
	}
	if own != nil && sameValues(parts, oneOrMany(own.Get("parts"))) {
		return own
	}
	return build("role", "user", "parts", parts)
}

// result returns the part for a result, given the request's own if it has one. It
// has an ID only if the model wrote one.
func (c *contents) result(e Entry, old []value) value {
	id, name := wireCallID(e.Wire), rawjson.String("tool")
	var own value
	if old != nil {
		own = fields(old[0]).Get("functionResponse")
		name = own.Get("name")
	}
	if call := c.calls[id.Text()]; call != nil {
		id, name = optional(call.Get("id").Text()), call.Get("name")
	}
	if e.Verbatim && id.Text() == own.Get("id").Text() {
		return old[0]
	}
	if e.Verbatim {
		return build("functionResponse", own.With("id", id))
	}
	m := e.Message()
	member := "output"
	if m.IsError {
		member = "error"
	}
	result := build("id", id, "name", name, "response", build(member, m.Text()))
	if !m.Content.IsText() {
		result = result.With("parts", promptParts(slices.DeleteFunc(slices.Clone(m.Content), trace.Part.IsText)))
	}
	return build("functionResponse", result)
}

func promptParts(content trace.Content) []value {
	parts := make([]value, len(content))
	for i, p := range content {
		head, data, inline := strings.Cut(p.ImageURL, ";base64,")
		switch {
		case p.Opaque != nil:
			parts[i] = value(p.Opaque)
		case p.ImageURL == "":
			parts[i] = build("text", p.Text)
		case inline && strings.HasPrefix(head, "data:"):
			parts[i] = build("inlineData", build("mimeType", head[len("data:"):], "data", data))
		default:
			kind := cmp.Or(mime.TypeByExtension(path.Ext(p.ImageURL)), "image/jpeg")
			parts[i] = build("fileData", build("mimeType", kind, "fileUri", p.ImageURL))
		}
	}
	return parts
}

// modelParts returns the parts of an assistant turn: the provider's own if the
// message has them.
func modelParts(d delivery, to audience) []value {
	if state := stateOf(d.Message, Gemini); state != nil {
		return d.patchCalls(state.Get("parts"), isCallPart, func(part value, c trace.ToolCall) value {
			o := fields(part)
			call := o.Get("functionCall").With("args", inputOf(c.Arguments))
			if to != toUpstream {
				call = call.With("id", c.ID)
			}
			return o.With("functionCall", call).Value()
		})
	}
	var parts []value
	if d.Reasoning != "" && to != toUpstream {
		parts = append(parts, build("text", d.Reasoning, "thought", true))
	}
	if text := d.Text(); text != "" {
		parts = append(parts, build("text", text))
	}
	for i, c := range d.ToolCalls {
		id, arguments := to.call(c)
		part := build("functionCall", build("id", id, "name", c.Name, "args", inputOf(arguments)))
		if i == 0 && to == toUpstream {
			part = part.With("thoughtSignature", unsigned)
		}
		parts = append(parts, part)
	}
	return parts
}
