package dialect

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/internal/sse"
	"github.com/interpose/interpose/trace"
)

var finishReasons = map[string]string{
	"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "refusal": "content_filter",
	"max_tokens": "length", "model_context_window_exceeded": "length", "server_timeout": "length",
}

var stopReasons = map[string]string{"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "content_filter": "refusal"}

func (messages) readReply(_ *Outbound, v value) (*Reply, error) {
	o := v.Compact().Object()
	if failure := o.Get("error"); !isBlank(failure) {
		return nil, reported(failure)
	}
	var d decoder
	content := o.Get("content")
	d.expect(content.IsArray(), content, ".content", "an array")
	reason, usage := o.Get("stop_reason").Text(), o.Get("usage").Object()
	cached := usage.Get("cache_read_input_tokens").Int()
	reply := &Reply{
		Message:      readBlocks(&d, content.List()),
		FinishReason: cmp.Or(finishReasons[reason], reason),
		Usage: trace.Usage{
			PromptTokens:     usage.Get("input_tokens").Int() + usage.Get("cache_creation_input_tokens").Int() + cached,
			CompletionTokens: usage.Get("output_tokens").Int(),
			CachedTokens:     cached,
			ReasoningTokens:  usage.Get("output_tokens_details").Get("thinking_tokens").Int(),
		},
		envelope: o.Without("id", "type", "role", "model", "content").Value().Object(),
	}
	reply.Message.ProviderState = json.RawMessage(build(Messages.Name(), build("content", content)))
	return reply, d.garbled("message")
}

// blockDeltas puts one streamed block together.
type blockDeltas struct {
	members merged
	input   []byte
}

func (b *blockDeltas) add(delta value) {
	for key, v := range delta.Members() {
		switch string(key) {
		case "type":
		case "partial_json":
			b.input = v.AppendText(b.input)
		case "citation":
			b.members.extend([]byte("citations"), rawjson.Array(v))
		case "signature":
			b.members.set(key, v)
		default:
			b.members.extend(key, v)
		}
	}
}

func (m messages) readStream(o *Outbound, events *sse.Reader) (*Reply, error) {
	var message, usage merged
	var blocks []*blockDeltas
	update := func(v value) {
		for key, v := range v.Members() {
			if string(key) != "usage" {
				message.set(key, v)
				continue
			}
			for key, v := range v.Members() {
				usage.set(key, v)
			}
		}
	}
	for {
		event, err := nextEvent(events)
		if err != nil {
			return nil, err
		}
		switch typeOf(event) {
		case "error":
			return nil, reported(event.Get("error"))
		case "message_start":
			update(event.Get("message"))
		case "message_delta":
			update(event.Get("delta"))
			update(event.Object().Without("type", "delta").Value())
		case "content_block_start":
			if event.Get("index").Int() != len(blocks) {
				return nil, errors.New("the reply is malformed: a content block is missing or repeated")
			}
			b := &blockDeltas{}
			for key, v := range event.Get("content_block").Members() {
				b.members.extend(key, v)
			}
			blocks = append(blocks, b)
		case "content_block_delta":
			i := event.Get("index").Int()
			if i < 0 || i >= len(blocks) {
				return nil, errors.New("the reply is malformed: a delta comes before its content block")
			}
			blocks[i].add(event.Get("delta"))
			o.gotPiece()
		case "message_stop":
			return m.assemble(o, message.object().With("usage", usage.object()), blocks)
		}
	}
}

func (m messages) assemble(o *Outbound, message object, blocks []*blockDeltas) (*Reply, error) {
	if message.Get("stop_reason").IsNull() {
		return nil, errCut
	}
	content := make([]value, len(blocks))
	var written []string // the arguments of each call, as the model wrote them
	for i, b := range blocks {
		block, arguments := b.members.object(), string(b.input)
		if arguments != "" {
			block = block.With("input", inputOf(arguments))
		}
		if content[i] = block.Value(); typeOf(content[i]) == "tool_use" {
			written = append(written, arguments)
		}
	}
	reply, err := m.readReply(o, message.With("content", content).Value())
	if err != nil {
		return nil, err
	}
	for i, arguments := range written {
		c := &reply.Message.ToolCalls[i]
		c.Arguments = cmp.Or(arguments, c.Arguments)
	}
	return reply, nil
}

func (messages) answer(r *Request, d delivery) []byte {
	reason := cmp.Or(stopReasons[d.reason], stopReasons[fit("", len(d.ToolCalls))])
	ending := object{}.With("stop_reason", reason, "stop_sequence", rawjson.Null)
	isStopString := func(v value) bool { return v.Text() == d.stopString }
	if d.asSampled && d.reason == "stop" && d.stopString != "" && slices.ContainsFunc(r.settings.Get("stop_sequences").List(), isStopString) {
		ending = ending.With("stop_reason", "stop_sequence", "stop_sequence", d.stopString)
	}
	rest := d.envelope.Without("stop_reason", "stop_sequence", "stop_details", "usage")
	if d.asSampled && !d.envelope.Get("stop_reason").IsNull() {
		ending = ending.With("stop_reason", d.envelope.Get("stop_reason"), "stop_details", d.envelope.Get("stop_details"))
		if sequence := d.envelope.Get("stop_sequence"); sequence != nil {
			ending = ending.With("stop_sequence", sequence)
		}
	}
	usage := underlay(d.envelope.Get("usage").Object(), object{}.With(
		"input_tokens", max(0, d.usage.PromptTokens-d.usage.CachedTokens), "output_tokens", d.usage.CompletionTokens,
		"cache_read_input_tokens", d.usage.CachedTokens, "cache_creation_input_tokens", 0))
	head := underlay(object{}.With("id", "msg_"+r.id, "type", "message", "role", "assistant", "model", r.Model), rest)
	blocks := turnBlocks(d, toHarness)
	for i, block := range blocks {
		if r.Habits.TakesAliases && typeOf(block) == "tool_use" {
			blocks[i] = r.withoutAliases(block)
		}
	}
	if !r.Stream {
		return underlay(head.With("content", blocks, "usage", usage), ending).Value()
	}

	out := make([]byte, 0, 2048)
	emit := func(kind string, pairs ...any) {
		out = sse.Append(out, kind, object{}.With("type", kind).With(pairs...).Value())
	}
	emit("message_start", "message", head.With(
		"content", []value{}, "stop_reason", rawjson.Null, "stop_sequence", rawjson.Null, "usage", usage.With("output_tokens", 0)))
	for i, v := range blocks {
		start, deltas := splitBlock(v.Compact().Object())
		emit("content_block_start", "index", i, "content_block", start)
		for _, delta := range deltas {
			emit("content_block_delta", "index", i, "delta", delta)
		}
		emit("content_block_stop", "index", i)
	}
	emit("message_delta", "delta", ending.With("container", rest.Get("container")), "usage", usage, "context_management", rest.Get("context_management"))
	emit("message_stop")
	return out
}

// splitBlock returns a block as it starts, and the deltas that complete it.
func splitBlock(block object) (object, []value) {
	switch block.Get("type").Text() {
	case "text":
		return block.With("text", ""), []value{build("type", "text_delta", "text", block.Get("text"))}
	case "thinking":
		deltas := []value{build("type", "thinking_delta", "thinking", block.Get("thinking"))}
		if signature := block.Get("signature"); !signature.IsEmpty() {
			deltas = append(deltas, build("type", "signature_delta", "signature", signature))
		}
		return block.With("thinking", "", "signature", ""), deltas
	case "tool_use", "server_tool_use", "mcp_tool_use":
		return block.With("input", object{}), []value{build("type", "input_json_delta", "partial_json", string(block.Get("input")))}
	}
	return block, nil
}

func (messages) keepAlive(*Request, bool) []byte {
	return sse.Append(nil, "ping", []byte(`{"type":"ping"}`))
}

var errorTypes = map[int]string{
	http.StatusUnauthorized: "authentication_error", http.StatusForbidden: "permission_error", http.StatusNotFound: "not_found_error",
	http.StatusRequestEntityTooLarge: "request_too_large", http.StatusTooManyRequests: "rate_limit_error", 529: "overloaded_error",
}

func (messages) errorBody(e *Error) value {
	kind, message := "invalid_request_error", e.Message
	if e.status() >= 500 {
		kind = "api_error"
	}
	if e.Kind == Overflow {
		// Claude Code compacts on these words, and reads the sizes if they are there.
		message = "prompt is too long: " + e.Message
		if e.Limit > 0 {
			message = fmt.Sprintf("prompt is too long: %d tokens > %d maximum", max(e.Tokens, e.Limit+1), e.Limit)
		}
	}
	return build("type", "error", "error", build("type", cmp.Or(errorTypes[e.status()], kind), "message", message))
}

func (m messages) streamError(_ *Request, e *Error) []byte {
	return sse.Append(nil, "error", m.errorBody(e))
}
