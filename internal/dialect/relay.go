package dialect

import (
	"slices"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// history writes the conversation of a native request.
type history struct {
	r     *Request
	o     *Outbound
	loose []span // those of the request that are not written yet
}

func (h *history) role(e Entry) trace.Role {
	if e.Item >= 0 {
		return h.r.Items[e.Item].Role
	}
	return e.Message().Role
}

// system writes the system member if the view opens with one, and returns the
// rest of the view. render is given what the request has there.
func (h *history) system(view []Entry, render func(m *trace.Message, old value) value) []Entry {
	if len(view) == 0 || h.role(view[0]) != trace.System || view[0].Item >= 0 && !h.r.Items[view[0].Item].system {
		return view
	}
	if h.o.system = slices.Clone(h.r.system); !view[0].Verbatim {
		h.o.system = render(view[0].Message(), h.r.system)
	}
	return view[1:]
}

// add writes the elements for an entry. An element of the request that holds no
// message, such as a list of tools, goes before the first entry that followed it.
func (h *history) add(e Entry, elements ...value) {
	for e.Item >= 0 && len(h.loose) > 0 && h.loose[0].start < h.r.Items[e.Item].start {
		h.o.Messages, h.loose = append(h.o.Messages, string(h.r.bytes(h.loose[0]))), h.loose[1:]
	}
	for _, v := range elements {
		h.o.Messages = append(h.o.Messages, string(v))
	}
}

func (h *history) end() {
	for _, where := range h.loose {
		h.o.Messages = append(h.o.Messages, string(h.r.bytes(where)))
	}
}

// sharing returns how many entries at the start of the view go in one wire message.
// Results share one, and so does what came in one with them.
func (h *history) sharing(view []Entry) int {
	n := 1
	for n < len(view) && h.role(view[n-1]) == trace.Tool {
		joined := view[n].Item >= 0 && h.r.Items[view[n].Item].Joined
		if !joined && h.role(view[n]) != trace.Tool {
			break
		}
		n++
	}
	return n
}

// byItem divides the parts of a wire message among its items: one for each result,
// and then one for the rest.
func byItem(parts []value, isResult func(value) bool) [][]value {
	var items [][]value
	var rest []value
	for _, part := range parts {
		if isResult(part) {
			items = append(items, []value{part})
		} else {
			rest = append(rest, part)
		}
	}
	return append(items, rest)
}

func sameValues(a, b []value) bool {
	return slices.EqualFunc(a, b, func(a, b value) bool { return string(a) == string(b) })
}

// wireCallID returns the ID by which the upstream knows the call that a result answers.
func wireCallID(wire string) value { return rawjson.ReadOnly(wire).Get("tool_call_id") }

// renamed reports whether the harness knows a call of m by another ID than the model.
func renamed(m *trace.Message) bool {
	return slices.ContainsFunc(m.ToolCalls, func(c trace.ToolCall) bool { return c.NativeID != "" })
}

// whole returns the delivery of m with all its calls.
func whole(m *trace.Message) delivery {
	return delivery{Message: m, kept: inOrder(len(m.ToolCalls))}
}

// patchCalls returns the elements of a stored reply without the calls that are
// not delivered, and with patch applied to the others.
func (d delivery) patchCalls(stored value, isCall func(value) bool, patch func(value, trace.ToolCall) value) []value {
	var elements []value
	sampled := 0
	for _, v := range stored.Elements() {
		if !isCall(v) {
			elements = append(elements, v)
			continue
		}
		if i := slices.Index(d.kept, sampled); i >= 0 {
			elements = append(elements, patch(v, d.ToolCalls[i]))
		}
		sampled++
	}
	return elements
}
