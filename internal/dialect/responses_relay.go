package dialect

import (
	"cmp"
	"strconv"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

func (responses) relay(r *Request, view []Entry, o *Outbound) {
	h := history{r: r, o: o, loose: r.loose}
	callTypes := map[string]string{} // by ID
	for _, e := range h.system(view, func(m *trace.Message, _ value) value { return rawjson.String(m.Text()) }) {
		var own []value
		if e.Item >= 0 {
			own = r.elements(r.Items[e.Item])
		}
		switch h.role(e) {
		case trace.Assistant:
			items := h.turnItems(e, own)
			for _, item := range items {
				callTypes[item.Get("call_id").Text()] = typeOf(item)
			}
			h.add(e, items...)
		case trace.Tool:
			h.add(e, resultItems(e, own, callTypes)...)
		default:
			h.add(e, promptItem(e, own))
		}
	}
	h.end()
}

func (h *history) turnItems(e Entry, own []value) []value {
	m := e.Message()
	if e.Verbatim && stateOf(m, Responses) == nil && !renamed(m) {
		return own
	}
	items := h.r.outputItems(whole(m), toUpstream)
	// OpenAI's API refuses reasoning that leads to no item, as in a reply that was cut.
	for len(items) > 0 && typeOf(items[len(items)-1]) == "reasoning" {
		h.o.drop("reasoning with no item after it")
		items = items[:len(items)-1]
	}
	// An item of an unknown type may have been taken for the model's in error.
	written := map[string]bool{"": true, "message": true, "reasoning": true}
	for _, item := range items {
		written[typeOf(item)] = true
	}
	for _, item := range own {
		if !written[typeOf(item)] && item.Get("call_id") == nil {
			items = append(items, item)
		}
	}
	return items
}

func resultItems(e Entry, own []value, callTypes map[string]string) []value {
	id := wireCallID(e.Wire)
	item := build("type", cmp.Or(outputTypes[callTypes[id.Text()]], outputTypes[functionCall]))
	if own != nil {
		item = own[0]
	}
	if id.Text() != item.Get("call_id").Text() {
		item = item.With("call_id", id)
	}
	if e.Verbatim {
		return []value{item}
	}
	content := e.Message().Content
	if typeOf(item) != outputTypes[searchCall] {
		if content.IsText() {
			return []value{item.With("output", content.Text())}
		}
		return []value{item.With("output", itemParts(content))}
	}
	// This result can only be a list of tools, so other text has to follow it.
	item = item.With("execution", "client", "status", "completed")
	if tools, err := rawjson.Parse([]byte(content.Text())); err == nil && tools.IsArray() {
		return []value{item.With("tools", tools)}
	}
	return []value{item.With("tools", []value{}), userItem(content)}
}

func promptItem(e Entry, own []value) value {
	if e.Verbatim && own[0].IsObject() {
		return own[0]
	}
	switch m := e.Message(); {
	case own != nil && own[0].Get("content") != nil:
		return own[0].With("content", itemParts(m.Content))
	case isWholeItem(m.Content):
		return value(m.Content[0].Opaque)
	case m.Role == trace.System:
		return userItem(m.Content).With("role", "developer")
	default:
		return userItem(m.Content)
	}
}

// isWholeItem reports whether content stands for an item that is no message, such
// as a compaction. The parts of a message have types that start with "input_".
func isWholeItem(content trace.Content) bool {
	return len(content) == 1 && content[0].Opaque != nil && !strings.HasPrefix(typeOf(value(content[0].Opaque)), "input_")
}

func userItem(content trace.Content) value {
	return build("type", "message", "role", "user", "content", itemParts(content))
}

func itemParts(content trace.Content) []value {
	parts := make([]value, len(content))
	for i, p := range content {
		switch {
		case p.Opaque != nil:
			parts[i] = value(p.Opaque)
		case p.ImageURL != "":
			parts[i] = build("type", "input_image", "image_url", p.ImageURL, "detail", cmp.Or(p.Detail, "auto"))
		default:
			parts[i] = build("type", "input_text", "text", p.Text)
		}
	}
	return parts
}

// outputItems returns the items of an assistant turn: the provider's own if the
// message has them.
func (r *Request) outputItems(d delivery, to audience) []value {
	if state := stateOf(d.Message, Responses); state != nil {
		return d.patchCalls(state.Get("output"), isCallItem, func(item value, c trace.ToolCall) value {
			return withCall(item.Object(), c, to)
		})
	}
	var items []value
	start := func(kind, prefix string) object {
		if to == toUpstream { // which would look for an ID among its own
			return object{}.With("type", kind)
		}
		return object{}.With("type", kind, "id", prefix+r.id+strconv.Itoa(len(items)), "status", "completed")
	}
	if d.Reasoning != "" && to != toUpstream {
		// Codex forgets a reasoning item that has no summary.
		items = append(items, start("reasoning", "rs_").With(
			"summary", []value{}, "content", []value{build("type", "reasoning_text", "text", d.Reasoning)}).Value())
	}
	if text := d.Text(); text != "" || len(d.ToolCalls) == 0 {
		items = append(items, start("message", "msg_").With(
			"role", "assistant", "content", []value{build("type", "output_text", "text", text, "annotations", []value{})}).Value())
	}
	for _, c := range d.ToolCalls {
		var item object
		switch t, declared := r.tools.lookup(c.Name); {
		case !declared:
			item = start(functionCall, "fc_").With("name", c.Name)
		case t.kind == searchCall:
			item = start(searchCall, "tsc_").With("execution", "client")
		case t.kind == "local_shell_call": // its result may name it by either ID
			item = start(t.kind, "").With("id", c.ID)
		case t.kind == "shell_call", t.kind == "apply_patch_call":
			item = start(t.kind, "tc_")
		case t.kind == customCall:
			item = start(customCall, "ctc_").With("name", t.name, "namespace", optional(t.namespace))
		default:
			item = start(functionCall, "fc_").With("name", t.name, "namespace", optional(t.namespace))
		}
		items = append(items, withCall(item, c, to))
	}
	return items
}

// withCall returns the item of a call with c's ID and arguments.
func withCall(item object, c trace.ToolCall, to audience) value {
	id, arguments := to.call(c)
	item = item.With("call_id", id)
	if name := builtInOf(item, "_call"); name != "" {
		tool := builtIns[name]
		return item.With(tool.member, tool.body(inputOf(arguments).Object())).Value()
	}
	switch item.Get("type").Text() {
	case customCall:
		// Arguments without a string "input" give none, as that is what an interceptor reads.
		return item.With("input", inputOf(arguments).Get("input").Text()).Value()
	case searchCall:
		return item.With("arguments", inputOf(arguments)).Value()
	}
	return item.With("arguments", arguments).Value()
}
