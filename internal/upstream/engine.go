package upstream

import (
	"encoding/json"
	"fmt"

	"github.com/interpose/interpose/internal/dialect"
)

// engine says how one kind of inference server is asked for token ids. One
// reader, capture, understands the answers of all.
type engine struct {
	name string
	// ask holds the settings that make it return ids and logprobs.
	ask map[string]string
	// streams is true if it returns them in a stream too.
	streams bool
	// tokenizeApart is true if a reply does not carry its prompt's ids.
	tokenizeApart bool
	// hidesFinish is true if it says "tool_calls" of an unfinished reply too.
	hidesFinish bool
	// shifts is true if it can go on past its context window, by forgetting tokens.
	shifts  bool
	splicer splicer
	// routingOffset is the setting for the first position whose expert routing is wanted.
	routingOffset string
	// These say how to make it parse tool calls, report the logprobs of the
	// distribution that it sampled from, sample from token ids, and give kept sets.
	toolsCure, logprobsCure, idsCure, keptCure string
	// defaultsCure says how to make it tell its own sampling settings, or have none.
	defaultsCure string
}

var (
	vllm = &engine{
		name:          "vllm",
		ask:           map[string]string{"logprobs": "true", "top_logprobs": "0", "return_token_ids": "true", "return_weight_versions": "true"},
		streams:       true,
		hidesFinish:   true,
		splicer:       vllmSplicer{},
		routingOffset: "routed_experts_prompt_start",
		toolsCure:     "Start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser.",
		logprobsCure:  "Start vLLM with --logprobs-mode processed_logprobs.",
		idsCure:       "To sample from token ids, start a recent vLLM with --enable-scale-out.",
		keptCure:      "Sample without them, or set top_k and start vLLM with --return-sampling-mask and --enable-scale-out.",
		defaultsCure:  "start vLLM with --enable-scale-out, so that it tells its defaults.",
	}
	sglang = &engine{
		name: "sglang",
		// Versions differ in which of these they know. Routing comes only if the server has it on.
		ask: map[string]string{
			"logprobs": "true", "return_token_ids": "true", "return_prompt_token_ids": "true",
			"return_meta_info": "true", "return_routed_experts": "true",
		},
		splicer:       sglangSplicer{},
		routingOffset: "routed_experts_start_len",
		toolsCure:     "Start SGLang with the model's --tool-call-parser.",
		logprobsCure:  "Start SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB.",
		idsCure:       "To sample from token ids, use a recent SGLang, behind no router that lacks /v1/tokenize or drops input_ids.",
		keptCure:      "Sample without them, or set a top_k within SGLang's --sampling-mask-max-tokens.",
		defaultsCure:  "start SGLang with --sampling-defaults openai.",
	}
	llamacpp = &engine{
		name:          "llamacpp",
		ask:           map[string]string{"logprobs": "true", "top_logprobs": "1"}, // 0 would turn logprobs off
		tokenizeApart: true,
		shifts:        true,
		toolsCure:     "Start llama-server with --jinja, and a model whose template has tools.",
		logprobsCure:  "llama.cpp always does: sample with temperature 1, top_k 0, top_p 1 and min_p 0.",
		keptCure:      "Sample with top_k 0, top_p 1 and min_p 0.",
	}
	// unknownEngine asks in the words of all three, to see which answers.
	unknownEngine = &engine{
		name: "auto",
		ask: map[string]string{
			"logprobs": "true", "top_logprobs": "1", "return_token_ids": "true",
			"return_prompt_token_ids": "true", "return_meta_info": "true",
		},
		toolsCure: "Turn on the server's tool-call parser, and use a model that was trained with tools.",
	}
)

func engineNamed(name string) *engine {
	for _, e := range []*engine{vllm, sglang, llamacpp} {
		if e.name == name {
			return e
		}
	}
	return nil
}

func (e *engine) cannotSplice() error {
	return fmt.Errorf("--splice needs vLLM or SGLang: %s parses no tool calls from a prompt of token ids", e.name)
}

// againstCapture lists the settings with which a harness could keep ids from
// being returned, or make them other than those of the recorded conversation.
var againstCapture = []string{
	"n", "echo", "include_reasoning", "use_beam_search", "truncate_prompt_tokens",
	"top_logprobs", "logprob_token_ids", "prompt_logprobs", "n_probs", "post_sampling_probs", "response_fields",
	"n_cmpl", "n_cache_reuse", "session_params", "mm_payload",
	"input_ids", "kv_transfer_params", "routed_experts_prompt_start", "routed_experts_start_len",
	"return_sampling_mask", "return_flat_raw_sampling_mask", "sampling_logprobs_mode",
}

// askForTokens does nothing if e is nil.
func (e *engine) askForTokens(out *dialect.Outbound) {
	if e == nil {
		return
	}
	for _, name := range againstCapture {
		delete(out.Settings, name)
	}
	for name, value := range e.ask {
		out.Settings[name] = json.RawMessage(value)
	}
}
