package dialect

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

func (messages) relay(r *Request, view []Entry, o *Outbound) {
	if o.Header == nil {
		o.Header = http.Header{}
	}
	o.Header.Set("Anthropic-Version", cmp.Or(o.Header.Get("Anthropic-Version"), "2023-06-01"))

	h := history{r: r, o: o, loose: r.loose}
	if view = h.system(view, h.systemBlocks); o.system == nil && !r.Items[0].system {
		o.system = slices.Clone(r.system) // it holds no prompt, at most the billing line
	}
	var all []wireMessage
	for len(view) > 0 {
		n := h.sharing(view)
		if m := h.message(view[:n]); m != nil {
			all = append(all, wireMessage{view[n-1], m, h.role(view[0])})
		}
		view = view[n:]
	}
	h.placeSystemMessages(all)
	for _, m := range all {
		h.add(m.last, m.value)
	}
	h.end()
}

// wireMessage is an element of the history, with the last entry that it holds.
type wireMessage struct {
	last  Entry
	value value
	role  trace.Role
}

// placeSystemMessages gives the user's role to each system message that stands
// where the API refuses one, as before a note. They are allowed only after a user
// message, and before an assistant turn or the end. Where the harness itself has
// put two messages side by side, it is taken to know its upstream.
func (h *history) placeSystemMessages(all []wireMessage) {
	newlyAfter := func(i int) bool { return all[i-1].last.Item < 0 || all[i].last.Item != all[i-1].last.Item+1 }
	for start := 0; start < len(all); start++ {
		end := start
		for end < len(all) && all[end].role == trace.System {
			end++
		}
		if end == start {
			continue
		}
		if start > 0 && all[start-1].role == trace.Assistant && newlyAfter(start) || end < len(all) && all[end].role != trace.Assistant && newlyAfter(end) {
			for i := start; i < end; i++ {
				all[i].value = build("role", "user", "content", all[i].value.Get("content"))
			}
			h.o.drop("the role of a system message")
		}
		start = end
	}
}

func (h *history) systemBlocks(m *trace.Message, old value) value {
	blocks := mark(h.withoutBlanks(promptBlocks(m.Content)), markerOf(old.List()))
	if own := old.List(); len(own) > 0 {
		if line, _, _ := strings.Cut(own[0].Get("text").Text(), "\n"); strings.HasPrefix(line, billingLine) {
			blocks = slices.Insert(blocks, 0, build("type", "text", "text", line))
		}
	}
	return rawjson.Array(blocks...)
}

// withoutBlanks removes the text blocks that hold only white space. Anthropic's
// API writes such blocks, and refuses them in a request.
func (h *history) withoutBlanks(blocks []value) []value {
	return slices.DeleteFunc(blocks, func(b value) bool {
		blank := typeOf(b) == "text" && strings.TrimSpace(b.Get("text").Text()) == ""
		if blank {
			h.o.drop("a blank text block")
		}
		return blank
	})
}

func isThinking(block value) bool {
	kind := typeOf(block)
	return kind == "thinking" || kind == "redacted_thinking"
}

// message returns the wire message that holds these entries, or nil for an
// assistant turn that says nothing, which the API would refuse.
func (h *history) message(entries []Entry) value {
	var own value // the request's message that they stand for, if any
	var ownBlocks, blocks []value
	divided := map[span][][]value{}
	for _, e := range entries {
		var old []value
		if e.Item >= 0 {
			item := h.r.Items[e.Item]
			if divided[item.span] == nil {
				own = h.r.bytes(item.span)
				ownBlocks = Parts(own.Get("content"))
				divided[item.span] = byItem(ownBlocks, isResultBlock)
			}
			old = divided[item.span][item.nth]
		}
		blocks = append(blocks, h.blocks(e, old)...)
	}
	role := h.role(entries[0])
	switch {
	case own != nil && sameValues(blocks, ownBlocks):
		return own
	case role == trace.Assistant && !slices.ContainsFunc(blocks, func(b value) bool { return !isThinking(b) }):
		h.o.drop("an assistant turn with no text or call")
		return nil
	case own == nil && role == trace.Tool:
		return build("role", "user", "content", blocks)
	case own == nil:
		return build("role", string(role), "content", blocks)
	}
	return own.With("content", blocks)
}

func isResultBlock(block value) bool { return typeOf(block) == "tool_result" }

// blocks returns the blocks for one entry, given those that the request has for it.
func (h *history) blocks(e Entry, old []value) []value {
	switch h.role(e) {
	case trace.Assistant:
		m := e.Message()
		if e.Verbatim && stateOf(m, Messages) == nil && !renamed(m) {
			return old
		}
		return mark(h.withoutBlanks(turnBlocks(whole(m), toUpstream)), markerOf(old))
	case trace.Tool:
		id := wireCallID(e.Wire)
		if e.Verbatim {
			if id.Text() != old[0].Get("tool_use_id").Text() {
				return []value{old[0].With("tool_use_id", id)}
			}
			return old
		}
		m := e.Message()
		result := object{}.With("type", "tool_result", "tool_use_id", id, "content", m.Text())
		if !m.Content.IsText() {
			result = result.With("content", h.withoutBlanks(promptBlocks(m.Content)))
		}
		if m.IsError && m.Content.IsText() && strings.TrimSpace(m.Text()) == "" {
			h.o.drop("is_error of an empty result") // the API refuses the two together
		} else if m.IsError {
			result = result.With("is_error", true)
		}
		return mark([]value{result.Value()}, markerOf(old))
	}
	if e.Verbatim {
		return old
	}
	return mark(h.withoutBlanks(promptBlocks(e.Message().Content)), markerOf(old))
}

func promptBlocks(content trace.Content) []value {
	blocks := make([]value, len(content))
	for i, p := range content {
		head, data, inline := strings.Cut(p.ImageURL, ";base64,")
		switch {
		case p.Opaque != nil:
			blocks[i] = value(p.Opaque)
		case p.ImageURL == "":
			blocks[i] = build("type", "text", "text", p.Text)
		case inline && strings.HasPrefix(head, "data:"):
			blocks[i] = build("type", "image", "source", build("type", "base64", "media_type", head[len("data:"):], "data", data))
		default:
			blocks[i] = build("type", "image", "source", build("type", "url", "url", p.ImageURL))
		}
	}
	return blocks
}

// turnBlocks returns the blocks of an assistant turn: the provider's own if the
// message has them.
func turnBlocks(d delivery, to audience) []value {
	if state := stateOf(d.Message, Messages); state != nil {
		isCall := func(b value) bool { return typeOf(b) == "tool_use" }
		return d.patchCalls(state.Get("content"), isCall, func(block value, c trace.ToolCall) value {
			id, arguments := to.call(c)
			return block.With("id", id, "input", inputOf(arguments))
		})
	}
	var blocks []value
	if d.Reasoning != "" && to != toUpstream { // which would refuse it without a signature
		blocks = append(blocks, build("type", "thinking", "thinking", d.Reasoning, "signature", ""))
	}
	if text := d.Text(); text != "" {
		blocks = append(blocks, build("type", "text", "text", text))
	}
	for _, c := range d.ToolCalls {
		id, arguments := to.call(c)
		blocks = append(blocks, build("type", "tool_use", "id", id, "name", c.Name, "input", inputOf(arguments)))
	}
	return blocks
}
