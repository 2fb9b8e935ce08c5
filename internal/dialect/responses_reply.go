package dialect

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/internal/sse"
	"github.com/interpose/interpose/trace"
)

func (responses) readReply(_ *Outbound, v value) (*Reply, error) {
	o := v.Object()
	if failure := o.Get("error"); !isBlank(failure) {
		return nil, reported(failure)
	}
	usage := o.Get("usage").Object()
	reply := &Reply{
		Usage: trace.Usage{
			PromptTokens:     usage.Get("input_tokens").Int(),
			CompletionTokens: usage.Get("output_tokens").Int(),
			CachedTokens:     usage.Get("input_tokens_details").Get("cached_tokens").Int(),
			ReasoningTokens:  usage.Get("output_tokens_details").Get("reasoning_tokens").Int(),
		},
		// The tools and instructions are only an echo of the request, and are large.
		envelope: o.Without("id", "object", "model", "status", "error", "incomplete_details", "output", "tools", "instructions").Value().Compact().Object(),
	}
	switch status := o.Get("status").Text(); status {
	case "", "completed":
	case "incomplete":
		reply.FinishReason = o.Get("incomplete_details").Get("reason").Text()
		if reply.FinishReason == "" || reply.FinishReason == "max_output_tokens" {
			reply.FinishReason = "length"
		}
	default:
		return nil, fmt.Errorf("the reply has status %q", clip(status))
	}

	var d decoder
	var pieces []trace.Message
	output := o.Get("output").Compact()
	d.expect(output.IsArray(), output, ".output", "an array")
	for i, item := range output.Elements() {
		at := index(".output", i)
		pieces = append(pieces, readOutputItem(&d, d.object(item, at), at))
	}
	if d.unrelayable != "" {
		d.fail(".output", "holds %s, though no such tool was offered", d.unrelayable)
	}
	reply.Message = joinTurn(pieces)
	reply.Message.ProviderState = json.RawMessage(build(Responses.Name(), build("output", output)))
	return reply, d.garbled("response")
}

func (rs responses) readStream(o *Outbound, events *sse.Reader) (*Reply, error) {
	var items []value
	for {
		event, err := nextEvent(events)
		if err != nil {
			return nil, err
		}
		switch kind := typeOf(event); kind {
		case "error":
			if failure := event.Get("error"); failure != nil {
				event = failure
			}
			return nil, reported(event)
		case "response.output_item.done":
			if item := event.Get("item"); item != nil {
				items = append(items, item.Compact())
			}
		case "response.completed", "response.incomplete", "response.failed":
			response := underlay(event.Get("response").Object(), object{}.With("status", kind[len("response."):]))
			// Some servers leave the items out here, and some nowhere else.
			if len(items) > len(response.Get("output").List()) || response.Get("output").IsNull() {
				response = response.With("output", items)
			}
			return rs.readReply(o, response.Value())
		default:
			if strings.HasSuffix(kind, ".delta") {
				o.gotPiece()
			}
		}
	}
}

// response returns what every response object has, over the members of extra.
func (r *Request) response(status string, extra object) object {
	o := object{}.With("id", "resp_"+r.id, "object", "response", "status", status, "model", r.Model,
		"output", []value{}, "error", rawjson.Null, "incomplete_details", rawjson.Null, "tools", []value{})
	return underlay(underlay(o, extra), object{}.With("created_at", int(time.Now().Unix()), "tool_choice", "auto", "parallel_tool_calls", true))
}

// event appends a numbered event. The first of a stream is always response.created.
func (r *Request) event(out []byte, kind string, pairs ...any) []byte {
	n := int(r.events.Add(1)) - 1
	return sse.Append(out, kind, object{}.With("type", kind, "sequence_number", n).With(pairs...).Value())
}

// opening starts the stream, unless a keep-alive has done so.
func (r *Request) opening() []byte {
	if r.alive.Load() {
		return nil
	}
	r.events.Store(0)
	return r.event(nil, "response.created", "response", r.response("in_progress", nil))
}

func (responses) answer(r *Request, d delivery) []byte {
	status, details := "completed", rawjson.Null
	switch d.reason {
	case "length":
		status, details = "incomplete", build("reason", "max_output_tokens")
	case "content_filter":
		status, details = "incomplete", build("reason", d.reason)
	}
	usage := underlay(d.envelope.Get("usage").Object(), object{}.With(
		"input_tokens", d.usage.PromptTokens, "input_tokens_details", build("cached_tokens", d.usage.CachedTokens, "cache_write_tokens", 0),
		"output_tokens", d.usage.CompletionTokens, "output_tokens_details", build("reasoning_tokens", d.usage.ReasoningTokens),
		"total_tokens", d.usage.PromptTokens+d.usage.CompletionTokens))
	items := r.outputItems(d, toHarness)
	response := r.response(status, d.envelope).With("output", items, "incomplete_details", details, "usage", usage)
	if !r.Stream {
		return response.Value()
	}
	out := r.opening()
	for i, item := range items {
		out = r.itemEvents(out, i, item.Compact().Object())
	}
	return r.event(out, "response."+status, "response", response)
}

func (r *Request) itemEvents(out []byte, i int, item object) []byte {
	emit := func(kind string, pairs ...any) {
		out = r.event(out, kind, append([]any{"item_id", item.Get("id"), "output_index", i}, pairs...)...)
	}
	added := func(pairs ...any) {
		start := item.With(pairs...)
		if item.Get("status") != nil {
			start = start.With("status", "in_progress")
		}
		out = r.event(out, "response.output_item.added", "output_index", i, "item", start)
	}
	switch item.Get("type").Text() {
	case "message":
		added("content", []value{})
		for j, part := range item.Get("content").Elements() {
			if text := part.Get("text"); typeOf(part) == "output_text" {
				emit("response.content_part.added", "content_index", j, "part", part.With("text", ""))
				emit("response.output_text.delta", "content_index", j, "delta", text, "logprobs", []value{})
				emit("response.output_text.done", "content_index", j, "text", text, "logprobs", []value{})
			} else {
				emit("response.content_part.added", "content_index", j, "part", part)
			}
			emit("response.content_part.done", "content_index", j, "part", part)
		}
	case functionCall:
		added("arguments", "")
		emit("response.function_call_arguments.delta", "delta", item.Get("arguments"))
		emit("response.function_call_arguments.done", "arguments", item.Get("arguments"))
	case customCall:
		added("input", "")
		emit("response.custom_tool_call_input.delta", "delta", item.Get("input"))
		emit("response.custom_tool_call_input.done", "input", item.Get("input"))
	default:
		added()
	}
	return r.event(out, "response.output_item.done", "output_index", i, "item", item)
}

// keepAlive sends an event, as a comment does not reset Codex's idle timer.
func (responses) keepAlive(r *Request, first bool) []byte {
	if !first {
		return r.event(nil, "response.in_progress", "response", r.response("in_progress", nil))
	}
	defer r.alive.Store(true)
	return r.opening()
}

func (responses) errorBody(e *Error) value { return Chat.errorBody(e) }

func (rs responses) streamError(r *Request, e *Error) []byte {
	// Codex samples again on every code but these two.
	code := "invalid_prompt"
	failure := rs.errorBody(e).Get("error")
	if e.Kind == Overflow || e.passing() {
		code = cmp.Or(failure.Get("code").Text(), "server_error")
	}
	failure = build("code", code, "message", failure.Get("message"))
	// OpenAI's SDK raises an exception only for an "error" in the event itself.
	return r.event(r.opening(), "response.failed", "response", r.response("failed", nil).With("error", failure), "error", failure)
}
