package dialect

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/internal/sse"
	"github.com/interpose/interpose/trace"
)

// chatReply gathers a reply from one completion, or from the chunks of a stream.
type chatReply struct {
	take             func(string, []byte) bool
	envelope, choice merged
	reason           string
	// collected counts the members that add up from chunk to chunk.
	collected int
}

// read takes in a completion or a chunk, and returns its choice's member named part.
func (c *chatReply) read(v value, part string) (value, error) {
	var choices, found value
	for key, v := range v.Members() {
		switch string(key) {
		case "choices":
			choices = v
		case "error":
			if !isBlank(v) {
				return nil, reported(v)
			}
		case "id", "object", "created", "model":
			c.taken(key, v)
		case "usage":
			c.envelope.set(key, v)
		default:
			if !c.taken(key, v) {
				c.envelope.set(key, v)
			}
		}
	}
	if choices == nil && v.Get("object").Text() == "error" {
		return nil, reported(v)
	}
	for i, choice := range choices.Elements() {
		for key, v := range choice.Members() {
			switch string(key) {
			case part:
				found = v
			case "finish_reason":
				c.reason = cmp.Or(v.Text(), c.reason)
			case "index":
				i = max(i, v.Int())
			case "message", "delta":
			case "logprobs":
				if !c.taken(key, v) {
					c.choice.extend(key, v)
					c.collect(v)
				}
			default:
				if !c.taken(key, v) {
					c.choice.set(key, v)
				}
			}
		}
		if i > 0 {
			return nil, errors.New("the reply has more than one choice")
		}
	}
	return found, nil
}

func (c *chatReply) taken(key []byte, v value) bool {
	taken := c.take != nil && c.take(string(key), v)
	if taken {
		c.collect(v)
	}
	return taken
}

func (c *chatReply) collect(v value) {
	if !v.IsNull() {
		c.collected++
	}
}

func (c *chatReply) reply(message value) (*Reply, error) {
	var d decoder
	reply := &Reply{Message: readChatTurn(&d, d.object(message, "")), FinishReason: c.reason, envelope: c.envelope.object(), choice: c.choice.object()}
	reply.stopString = cmp.Or(reply.choice.Get("stop_reason").Text(), reply.choice.Get("matched_stop").Text()) // vLLM, SGLang
	usage := reply.envelope.Get("usage").Object()
	reply.Usage = trace.Usage{
		PromptTokens:     usage.Get("prompt_tokens").Int(),
		CompletionTokens: usage.Get("completion_tokens").Int(),
		CachedTokens:     usage.Get("prompt_tokens_details").Get("cached_tokens").Int(),
		ReasoningTokens:  cmp.Or(usage.Get("completion_tokens_details").Get("reasoning_tokens").Int(), usage.Get("reasoning_tokens").Int()),
	}
	return reply, d.garbled("choices[0].message")
}

func (chat) readReply(o *Outbound, v value) (*Reply, error) {
	c := chatReply{take: o.Take}
	message, err := c.read(v, "message")
	if err != nil {
		return nil, err
	}
	return c.reply(message)
}

func (chat) answer(r *Request, d delivery) []byte {
	usage := d.envelope.Get("usage")
	if !usage.IsObject() {
		usage = build("prompt_tokens", d.usage.PromptTokens, "completion_tokens", d.usage.CompletionTokens,
			"total_tokens", d.usage.PromptTokens+d.usage.CompletionTokens)
	}
	head := object{}.With("id", "chatcmpl-"+r.id, "object", "chat.completion", "created", int(time.Now().Unix()), "model", r.Model)
	head = underlay(head, d.envelope.Without("usage"))
	if !r.Stream {
		choice := object{}.With("index", 0, "message", chatTurn(d, toHarness), "finish_reason", d.reason)
		return head.With("choices", []value{underlay(choice, d.choice).Value()}, "usage", usage).Value()
	}

	head = head.With("object", "chat.completion.chunk")
	first := build("index", 0, "delta", chatTurn(d, toHarnessStream), "finish_reason", rawjson.Null)
	last := underlay(object{}.With("index", 0, "delta", object{}, "finish_reason", d.reason), d.choice).Value()
	out := sse.Append(make([]byte, 0, len(first)+1024), "", head.With("choices", []value{first}).Value())
	out = sse.Append(out, "", head.With("choices", []value{last}).Value())
	if r.wantsUsage {
		out = sse.Append(out, "", head.With("choices", []value{}, "usage", usage).Value())
	}
	return sse.Append(out, "", []byte("[DONE]"))
}

func (chat) keepAlive(*Request, bool) []byte { return []byte(": keep-alive\n\n") }

func (chat) errorBody(e *Error) value {
	kind, code, message := "invalid_request_error", "", e.Message
	switch status := e.status(); {
	case e.Kind == Overflow:
		// Clients look for the code, or for these words.
		code, message = "context_length_exceeded", "This model's maximum context length is exceeded. "+e.Message
		if e.Limit > 0 {
			message = fmt.Sprintf("This model's maximum context length is %d tokens. However, your messages resulted in %d tokens.", e.Limit, max(e.Tokens, e.Limit+1))
		}
	case e.Kind == Ended:
		code = "rollout_ended"
	case e.Kind == Unauthorized:
		code = "invalid_api_key"
	case status == http.StatusTooManyRequests:
		kind, code = "rate_limit_error", "rate_limit_exceeded"
	case status >= 500:
		kind = "server_error"
	}
	return build("error", build("message", message, "type", kind, "param", nullable(e.Param), "code", nullable(code)))
}

func nullable(s string) value {
	if s == "" {
		return rawjson.Null
	}
	return rawjson.String(s)
}

func (c chat) streamError(_ *Request, e *Error) []byte { return sse.Append(nil, "", c.errorBody(e)) }
