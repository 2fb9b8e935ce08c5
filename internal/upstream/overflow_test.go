package upstream

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/interpose/interpose/internal/dialect"
)

func nested(message string) http.HandlerFunc {
	return respond(400, fmt.Sprintf(`{"error":{"message":%q,"type":"BadRequestError"}}`, message))
}

func flat(message string) http.HandlerFunc {
	return respond(400, fmt.Sprintf(`{"object":"error","message":%q,"type":"BadRequestError","code":400}`, message))
}

func TestOverflowIsRecognised(t *testing.T) {
	for name, tc := range map[string]struct {
		answer        http.HandlerFunc
		tokens, limit int
	}{
		"vLLM":             {nested("This model's maximum context length is 4096 tokens. However, your prompt contains 5000 input tokens, which exceeds this limit even without any output tokens."), 5000, 4096},
		"vLLM, bound":      {nested("This model's maximum context length is 4096 tokens. However, you requested 0 output tokens and your prompt contains at least 4097 input tokens"), 0, 4096},
		"vLLM, characters": {nested("This model's maximum context length is 4096 tokens. However, your prompt contains 900000 characters (more than 40960 characters, which is the upper bound for 4096 input tokens)."), 0, 4096},
		"vLLM, ids":        {nested("The decoder prompt (length 5000) is longer than the maximum model length of 4096. Make sure"), 5000, 4096},
		"vLLM, length":     {nested("Input length (5000) exceeds model's maximum context length (4096)."), 5000, 4096},
		"SGLang":           {flat("The input (5000 tokens) is longer than the model's context length (4096 tokens)."), 5000, 4096},
		"SGLang 1":         {flat("Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens). This model's maximum context length is 4090 tokens on this server."), 5000, 4090},
		"SGLang, full":     {flat("Requested token count exceeds the model's maximum context length of 4096 tokens. You requested a total of 36096 tokens: 4096 tokens from the input messages and 32000 tokens for the completion."), 4096, 4096},
		"llama.cpp":        {nested("request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it"), 5000, 4096},
		"llama.cpp, 500":   {respond(500, `{"error":{"message":"too big","type":"exceed_context_size_error"}}`), 0, 0},
		"Anthropic":        {nested("prompt is too long: 5000 tokens > 4096 maximum"), 5000, 4096},
		"OpenAI":           {nested("This model's maximum context length is 4096 tokens. However, your messages resulted in 5000 tokens."), 5000, 4096},
		"OpenAI, code":     {respond(400, `{"error":{"message":"Too much.","code":"context_length_exceeded"}}`), 0, 0},
		"GLM":              {nested("Input length 5000 exceeds the maximum allowed input length of 4096 tokens"), 0, 4096},
		"Kimi":             {nested("Your request exceeded model token limit: 4096"), 0, 4096},
		"LM Studio":        {nested("The model is loaded with context length of only 4096 tokens"), 0, 4096},
		"Mistral":          {nested("Prompt contains 5000 tokens, too large for model with 4096 maximum context length"), 0, 4096},
		"Gemini":           {nested("The input token count (5000) exceeds the maximum number of tokens allowed (4096)."), 5000, 4096},
		"TGI":              {respond(422, `{"error":"Input validation error: `+"`inputs`"+` must have less than 4096 tokens. Given: 5000"}`), 0, 4096},
		"Bedrock":          {nested("Input is too long for requested model."), 0, 0},
		"MiniMax":          {nested("invalid params, context window exceeds limit"), 0, 0},
		"a prompt's limit": {nested("total number of tokens in the prompt cannot exceed 4096 - received 5000"), 0, 4096},
		"with pictures":    {nested("Total tokens of image and text exceed max message tokens."), 0, 0},
		"too many":         {nested("Too many input tokens."), 0, 0},
		"a gateway":        {respond(500, `{"detail":"ContextWindowExceededError: no room"}`), 0, 0},
		"the user's words": {respond(503, `{"error":"Zu viele Token."}`), 0, 0},
		"in a stream":      {events("data: {\"error\":{\"message\":\"Your input exceeds the context window of this model.\"}}\n\n"), 0, 0},
	} {
		server := play(t, tc.answer)
		_, err := connect(t, Config{URLs: []string{server.URL}, OverflowTexts: []string{"zu viele"}}).Route("r").Sample(t.Context(), hello(t), nil)
		if e := refusal(t, err); e.Kind != dialect.Overflow || e.Tokens != tc.tokens || e.Limit != tc.limit || len(server.requests()) != 1 {
			t.Errorf("%s: error = %+v after %d requests", name, e, len(server.requests()))
		}
	}
}

// An overflow is scored, so a fault that only sounds like one must not pass for it.
func TestOtherErrorsAreNoOverflow(t *testing.T) {
	for _, text := range []string{
		"context deadline exceeded",
		"Request too large: your input tokens exceed the rate limit of 4096 tokens per minute",
		"messages[2].name: string too long. Expected a string with maximum length 64",
		"Too many tokens, please wait before trying again.",
		"CUDA out of memory",
	} {
		if (&fault{status: 400, text: text}).overflow() != nil {
			t.Errorf("%q is taken for an overflow", text)
		}
	}
}

func TestMaxTokensIsClampedToWhatFits(t *testing.T) {
	for name, tc := range map[string]struct {
		answer     http.HandlerFunc
		next, then any // max_tokens on the second request, and on a later call
	}{
		"vLLM":        {nested("This model's maximum context length is 32768 tokens. However, you requested 32000 output tokens and your prompt contains at least 769 input tokens"), nil, 32000.0},
		"vLLM, exact": {nested("This model's maximum context length is 32768 tokens. However, you requested 32000 output tokens and your prompt contains 1000 input tokens"), 31768.0, 32000.0},
		"vLLM, older": {nested("'max_tokens' or 'max_completion_tokens' is too large: 32000. This model's maximum context length is 4096 tokens and your request has 96 input tokens"), 4000.0, 32000.0},
		"vLLM, cap":   {nested("max_tokens=32000 cannot be greater than max_model_len=max_total_tokens=4096. Please request fewer output tokens."), 4096.0, 4096.0},
		"SGLang":      {flat("Requested token count exceeds the model's maximum context length of 4096 tokens. You requested a total of 32096 tokens: 96 tokens from the input messages and 32000 tokens for the completion."), 4000.0, 32000.0},
		"SGLang, cap": {flat("max_completion_tokens is too large: 32000.This model supports at most 4096 completion tokens."), 4096.0, 4096.0},
		"OpenAI":      {nested("This model's maximum context length is 4096 tokens. However, you requested 32096 tokens (96 in the messages, 32000 in the completion)."), 4000.0, 32000.0},
		"Anthropic":   {nested("input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000"), 10000.0, 32000.0},
		"Claude, cap": {nested("max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens for this model"), 8192.0, 8192.0},
	} {
		server := play(t, tc.answer, fine)
		route := connect(t, Config{URLs: []string{server.URL}, Retries: -1}).Route("r")
		for range 2 {
			if _, err := route.Sample(t.Context(), hello(t), nil); err != nil {
				t.Fatalf("%s: %v", name, err)
			}
		}
		if seen := server.requests(); seen[1].body["max_tokens"] != tc.next || seen[2].body["max_tokens"] != tc.then {
			t.Errorf("%s: max_tokens = %v and %v, want %v and %v", name, seen[1].body["max_tokens"], seen[2].body["max_tokens"], tc.next, tc.then)
		}

		// A server that goes on refusing is not asked for ever.
		stubborn := play(t, tc.answer)
		_, err := connect(t, Config{URLs: []string{stubborn.URL}}).Route("r").Sample(t.Context(), hello(t), nil)
		if err == nil || len(stubborn.requests()) != 2 {
			t.Errorf("%s: got %v after %d requests", name, err, len(stubborn.requests()))
		}
	}
}

func TestThinkingBudgetStaysBelowAClampedMaxTokens(t *testing.T) {
	server := play(t, nested("input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000"),
		respond(200, `{"content":[],"stop_reason":"end_turn"}`))
	out := outbound(t, dialect.Messages, `{"max_tokens":32000,"thinking":{"type":"enabled","budget_tokens":31999},"messages":[{"role":"user","content":"hi"}]}`)
	if _, err := connect(t, Config{URLs: []string{server.URL}}).Route("r").Sample(t.Context(), out, nil); err != nil {
		t.Fatal(err)
	}
	if got := fmt.Sprint(server.requests()[1].body["thinking"]); got != "map[budget_tokens:9999 type:enabled]" {
		t.Errorf("thinking = %s", got)
	}
}
