package upstream

import (
	"cmp"
	"encoding/json"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/interpose/interpose/internal/dialect"
)

// Servers tell that a request is too long in prose only. Each list holds the
// ways in which they say one thing; the first that matches counts.
type phrases []*regexp.Regexp

func lazyPhrases(patterns ...string) func() phrases {
	return sync.OnceValue(func() (p phrases) {
		for _, pattern := range patterns {
			p = append(p, regexp.MustCompile("(?i)"+pattern))
		}
		return p
	})
}

// find returns the number that the phrase captures, if it captures one.
func (p phrases) find(text string) (n int, found bool) {
	for _, re := range p {
		if m := re.FindStringSubmatch(text); m != nil {
			n, _ = strconv.Atoi(m[len(m)-1])
			return n, true
		}
	}
	return 0, false
}

const overflowCode = "context_length_exceeded"

var (
	// contextSize says that the context is exceeded, and mostly how long it is.
	contextSize = lazyPhrases(
		`maximum context length (?:is|of) (\d+)`,                // OpenAI, vLLM, SGLang
		`maximum (?:model|context) length (?:of |\()(\d+)`,      // vLLM
		`model's context length \((\d+)`,                        // SGLang
		`exceeds the maximum allowed length \((\d+)`,            // SGLang
		`exceeds the available context size(?: \((\d+))?`,       // llama.cpp
		`prompt is too long(?:: \d+ tokens > (\d+))?`,           // Anthropic
		`exceed context limit: \d+ \+ \d+ > (\d+)`,              // Anthropic
		`exceeds the maximum number of tokens allowed \(?(\d+)`, // Gemini
		`exceeds the context window`,                            // OpenAI
		`input tokens exceed the configured limit of (\d+)`,
		`maximum (?:allowed input|prompt) length (?:is|of) (\d+)`,      // GLM, xAI
		`exceeded model token limit: (\d+)`,                            // Kimi
		`context length of only (\d+)`,                                 // LM Studio
		`with (\d+) maximum context length`,                            // Mistral
		`range of input length should be \[\d+, (\d+)`,                 // DashScope
		"`inputs` (?:tokens .* must be <=|must have less than) (\\d+)", // TGI
		`reduce the length of the (?:messages|prompt|input)`,           // Groq
		// Other servers say it much as those do.
		`tokens in the (?:input|prompt) (?:cannot|must not) exceed (\d+)`,
		`exceeds? (?:the )?max(?:imum)?[ _](?:input|prompt|message)[ _](?:tokens|length)`,
		`too many (?:input|prompt) tokens`,
		`(?:input|prompt|conversation) (?:is |was )?too (?:long|large)`,
		`(?:input|prompt)(?:[ _](?:length|size|tokens?)\b.{0,60})? (?:exceeds?|exceeded|(?:is )?(?:longer|greater|larger) than)\b`,
		`(?:exceed|(?:longer|greater|larger) than|overflow|not fit).{0,40}context[ _](?:length|window|size|limit)`,
		`context[ _-]?(?:length|window|size|limit)\b.{0,40}(?:exceed|overflow|is full|too small)`,
		`context[ _]?(?:length|window|size)?[ _]?(?:exceeded|overflow)`,
	)
	// rateLimit says that the tokens are too many for now, and not for the model.
	rateLimit = lazyPhrases(`rate.?limit|quota|per (?:min|hour|day)|\bTP[MD]\b`)
	// promptSize gives the prompt's exact length. vLLM's "at least N" is not that.
	promptSize = lazyPhrases(
		`(?:prompt contains|request has) (\d+) input tokens`,
		`(\d+) (?:tokens from|in) the (?:input )?messages`,
		`(?:input|input length|input token count|request|prompt) \((?:length )?(\d+)`,
		`(?:prompt is too long:|context limit:|messages resulted in) (\d+)`,
	)
	// withOutput says that the prompt and the tokens asked for are too long together.
	withOutput = lazyPhrases(`requested [1-9]\d* output tokens`, `(?:in|for) the completion`, `max_(?:completion_)?tokens`)
	// outputSize gives the most that the model writes, whatever the prompt.
	outputSize = lazyPhrases(
		`supports at most (\d+) completion tokens`,                        // OpenAI, SGLang
		`> (\d+), which is the maximum allowed number of output`,          // Anthropic
		`tokens=\d+ ?cannot be greater than max_model_len=(?:\w+=)?(\d+)`, // vLLM
	)
)

// knowOverflow marks f as an overflow if it has one of the user's wordings for that.
func (c *Client) knowOverflow(f *fault) {
	says := func(wording string) bool { return strings.Contains(strings.ToLower(f.text), strings.ToLower(wording)) }
	if slices.ContainsFunc(c.cfg.OverflowTexts, says) {
		f.code, f.passing, f.down, f.ofSample = overflowCode, false, false, false
	}
}

// overflow returns nil unless f says that the context window is exceeded.
func (f *fault) overflow() *dialect.Error {
	limit, found := contextSize().find(f.text)
	named := f.code == overflowCode || f.code == "exceed_context_size_error"
	if !found && !named {
		return nil
	}
	_, passes := rateLimit().find(f.text)
	if passes || f.status == http.StatusTooManyRequests {
		return nil
	}
	tokens, _ := promptSize().find(f.text)
	return &dialect.Error{Kind: dialect.Overflow, Tokens: tokens, Limit: limit}
}

// asksTooMuch reports whether f may be mended by asking for fewer tokens.
func (f *fault) asksTooMuch() bool {
	_, capped := outputSize().find(f.text)
	_, both := withOutput().find(f.text)
	e := f.overflow()
	return capped || both && e != nil && (e.Tokens == 0 || e.Limit == 0 || e.Tokens < e.Limit)
}

var maxTokensNames = []string{"max_tokens", "max_completion_tokens", "max_output_tokens"}

// lowerMaxTokens makes out ask for at most limit tokens, and reports whether it asked for more.
func lowerMaxTokens(out *dialect.Outbound, limit int) (changed bool) {
	for _, name := range maxTokensNames {
		if asked, _ := strconv.ParseFloat(string(out.Settings[name]), 64); asked > float64(limit) {
			out.Settings[name], changed = json.RawMessage(strconv.Itoa(limit)), true
			out.FitThinking()
		}
	}
	return changed
}

// clamp lowers the tokens that out asks for if f says that fewer would fit, and
// reports whether it did. Agents ask for 32,000 of any model.
func (c *Client) clamp(out *dialect.Outbound, f *fault) bool {
	if !f.asksTooMuch() {
		return false
	}
	if limit, capped := outputSize().find(f.text); capped {
		c.outputLimits.Store(out.Model, limit)
		return lowerMaxTokens(out, limit)
	}
	if e := f.overflow(); e.Tokens > 0 && e.Limit > 0 {
		return lowerMaxTokens(out, e.Limit-e.Tokens)
	}
	// What is left is unknown, and is what an engine allows if it is not told.
	// The Messages API must be told.
	if out.Dialect == dialect.Messages {
		asked, _ := strconv.Atoi(string(out.Settings["max_tokens"]))
		return lowerMaxTokens(out, cmp.Or(asked/2, 1))
	}
	before := len(out.Settings)
	for _, name := range maxTokensNames {
		delete(out.Settings, name)
	}
	return len(out.Settings) < before
}
