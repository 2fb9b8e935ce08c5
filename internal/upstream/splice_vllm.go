package upstream

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// vllmSplicer takes the chat route's three steps one by one: render, generate
// from ids, and parse what was generated.
type vllmSplicer struct{}

func (vllmSplicer) render(ctx context.Context, c *call, out *dialect.Outbound) (*rendered, error) {
	return c.renderAt(ctx, c.server.api+"/chat/completions/render", out, "token_ids")
}

func (v vllmSplicer) sample(ctx context.Context, c *call, r *rendered, ids []int32) (*capture, error) {
	got, list := c.newCapture(), rawjson.Value(formatIDs(ids))
	var generated rawjson.Object
	generate := r.rest.With("token_ids", list, "return_token_ids", true)
	prompt, _ := readIDs(list, got.known) // our own text is well formed
	c.wantRoutingAfter(prompt.shared, got)
	if got.offset > 0 {
		generate = generate.With("sampling_params", generate.Get("sampling_params").Object().With(c.engine.routingOffset, got.offset).Value())
	}
	read := asJSON(func(v rawjson.Value) error {
		reply, choices := v.Object(), v.Get("choices").List()
		if len(choices) != 1 {
			return fmt.Errorf("the reply has %d choices", len(choices))
		}
		for name, member := range choices[0].Members() {
			got.take(string(name), member)
		}
		if echoed := reply.Get("prompt_token_ids"); !echoed.IsEmpty() {
			list = echoed
		}
		got.take("prompt_token_ids", list)
		if !reply.Get("usage").IsObject() {
			reply = reply.With("usage", rawjson.Build("prompt_tokens", len(ids), "completion_tokens", len(got.listed)))
		}
		finish, err := c.meaningOf(cmp.Or(choices[0].Get("finish_reason").Text(), "stop"), 0)
		if err != nil {
			used := trace.Usage{PromptTokens: len(ids), CompletionTokens: len(got.listed)}
			return withBeginning(err, got, &dialect.Reply{Usage: used})
		}
		choice := choices[0].Object().Without("logprobs", "routed_experts", "sampling_mask", "weight_versions").With("finish_reason", finish)
		generated = reply.With("choices", []rawjson.Value{choice.Value()}).Value().Object() // a copy
		return nil
	})
	request := c.request(c.server.root+"/inference/v1/generate", []string{string(generate.Value())})
	err := c.send(ctx, request, func(resp *http.Response) error { return got.readBody(resp, read) })
	if err != nil {
		return nil, err
	}
	if got.reply, err = v.parse(ctx, c, generated, slices.Concat(c.sampledBefore(), got.listed)); err != nil {
		return nil, err
	}
	return got, nil
}

// parse returns the chat reply for what was generated, whose ids are sampled.
func (vllmSplicer) parse(ctx context.Context, c *call, generated rawjson.Object, sampled []int32) (*dialect.Reply, error) {
	choice := generated.Get("choices").List()[0].Object()
	finish := choice.Get("finish_reason").Text()
	// The chat route leaves the end token out of the text, and derender would spell it.
	if finish == "stop" && len(sampled) > 0 {
		sampled = sampled[:len(sampled)-1]
	}
	var parsed rawjson.Value
	withUsage := func(v rawjson.Value) error {
		parsed = v.Object().With("usage", generated.Get("usage")).Value()
		return nil
	}
	var err error
	if len(sampled) == 0 { // derender refuses that
		err = withUsage(rawjson.Value(`{"choices":[{"message":{"content":""}}]}`))
	} else {
		choice = choice.With("token_ids", rawjson.Value(formatIDs(sampled)))
		head := rawjson.Object{}.With("generate_response", generated.With("choices", []rawjson.Value{choice.Value()}).Value())
		if c.out.Model != "" {
			head = head.With("model", c.out.Model)
		}
		body := slices.Concat([]string{strings.TrimSuffix(string(head.Value()), "}"), `,"chat_request":`}, c.out.Body(false), []string{"}"})
		err = c.fetchJSON(ctx, c.request(c.server.api+"/chat/completions/derender", body), withUsage)
	}
	if err != nil {
		return nil, err
	}
	c.out.Take = new(capture).take // only to keep the fields from the harness
	reply, err := c.out.ReadReply(parsed)
	if err != nil {
		return nil, replyFault(err)
	}
	if reply.FinishReason = finish; finish == "stop" && len(reply.Message.ToolCalls) > 0 {
		reply.FinishReason = "tool_calls"
	}
	return reply, nil
}
