package upstream

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/rawjson"
)

// sglangSplicer uses the chat route's input_ids, which takes the template's place.
type sglangSplicer struct{}

func (sglangSplicer) render(ctx context.Context, c *call, out *dialect.Outbound) (*rendered, error) {
	return c.renderAt(ctx, c.server.api+"/tokenize", out, "tokens")
}

func (s sglangSplicer) sample(ctx context.Context, c *call, _ *rendered, ids []int32) (got *capture, err error) {
	out := *c.out
	out.Settings = maps.Clone(out.Settings)
	out.Settings["input_ids"] = formatIDs(ids)
	if c.begun != nil { // its parser would see only the end of a call
		out.Tools = nil
		delete(out.Settings, "tool_choice")
	}
	got = c.newCapture()
	got.unspliced = "the engine did not take input_ids"
	if err = c.completeWithKeptSets(ctx, &out, got.known.count(), got); err != nil {
		return nil, err
	}
	// What is recorded is the prompt that the engine reports, not the one sent.
	if p := got.prompt; p != nil && p.shared <= len(ids) && slices.Equal(p.rest, ids[p.shared:]) && p.shared >= got.known.count() {
		got.unspliced = ""
	}
	if c.begun != nil {
		got.reply, err = s.parse(ctx, c, got.reply, slices.Concat(c.sampledBefore(), got.listed))
	}
	return got, err
}

// parse returns the reply that has these ids, of which last is only the last stretch.
// It takes the chat route's steps one by one: from ids to text, the reasoning, and the calls.
func (sglangSplicer) parse(ctx context.Context, c *call, last *dialect.Reply, sampled []int32) (*dialect.Reply, error) {
	var err error
	ask := func(path string, body rawjson.Value) (answer rawjson.Value) {
		r := c.request(c.server.root+path, nil)
		if body != nil {
			r.body = []string{string(body)}
		}
		if err == nil {
			err = c.fetchJSON(ctx, r, func(v rawjson.Value) error {
				answer = slices.Clone(v)
				return nil
			})
		}
		return answer
	}
	finish := last.FinishReason
	if finish == "stop" {
		sampled = sampled[:len(sampled)-1] // the end token is no part of the text
	}
	info := ask("/server_info", nil)
	text := ask("/v1/detokenize", rawjson.Build("model", c.out.Model, "tokens", rawjson.Value(formatIDs(sampled)), "skip_special_tokens", false)).Get("text").Text()

	message := rawjson.Object{}.With("role", "assistant")
	if parser := info.Get("reasoning_parser").Text(); parser != "" {
		parts := ask("/separate_reasoning", rawjson.Build("text", text, "reasoning_parser", parser))
		if parts.Get("reasoning_text").Text() == "" && c.begun.reasons { // the template opened the reasoning
			parts = ask("/separate_reasoning", rawjson.Build("text", "<think>"+text, "reasoning_parser", parser))
		}
		text, message = parts.Get("text").Text(), message.With("reasoning_content", parts.Get("reasoning_text").Text())
	}
	var calls []rawjson.Value
	offered := !rawjson.Value(c.out.Tools).IsEmpty() && rawjson.Value(c.out.Settings["tool_choice"]).Text() != "none"
	if parser := info.Get("tool_call_parser").Text(); parser != "" && offered {
		parsed := ask("/parse_function_call", rawjson.Build("text", text, "tool_call_parser", parser, "tools", rawjson.Value(c.out.Tools)))
		for _, call := range parsed.Get("calls").Elements() {
			function := rawjson.Build("name", call.Get("name"), "arguments", call.Get("parameters"))
			calls = append(calls, rawjson.Build("id", "call_"+rand.Text(), "type", "function", "function", function))
		}
		if calls != nil {
			text, message = parsed.Get("normal_text").Text(), message.With("tool_calls", calls)
		}
	}
	if err != nil {
		return nil, err
	}
	if finish == "stop" && calls != nil {
		finish = "tool_calls"
	}
	choice := rawjson.Build("message", message.With("content", text).Value(), "finish_reason", finish)
	reply, err := c.out.ReadReply(rawjson.Build("choices", []rawjson.Value{choice}))
	if err != nil {
		return nil, replyFault(err)
	}
	reply.Usage = last.Usage
	return reply, nil
}
