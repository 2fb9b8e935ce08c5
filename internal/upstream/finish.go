package upstream

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/rawjson"
)

// The meanings that [Config.FinishReasons] can give.
var meanings = []string{"stop", "length", "error"}

var (
	// stopReasons say that the model ended its turn, in the words of one server or another.
	stopReasons = []string{"stop", "tool_calls", "function_call", "tool_call", "tool_use", "end_turn", "stop_sequence", "eos", "eos_token", "complete"}
	// keptReasons are documented, and have no word in Chat Completions or need none.
	keptReasons = []string{"content_filter", "pause_turn", "compaction"}
	// cutReason matches those that say that the reply met a limit. vLLM has one on repetition.
	cutReason = regexp.MustCompile(`length|max_?\w*tokens|token_limit|context_(window|size|limit)|truncat|repetition`)
)

// meaningOf returns a server's finish reason in Chat Completions terms. A generation
// that the server gave up on comes as an ordinary reply too, with what was sampled
// until then. That is a fault, and so is any reason that is not known.
func (c *Client) meaningOf(reason string, calls int) (string, error) {
	word := cmp.Or(c.cfg.FinishReasons[reason], strings.ToLower(reason))
	switch {
	case reason == "stop", reason == "tool_calls":
		return reason, nil
	case slices.Contains(stopReasons, word) && calls > 0:
		return "tool_calls", nil
	case slices.Contains(stopReasons, word):
		return "stop", nil
	case slices.Contains(keptReasons, word):
		return word, nil
	case cutReason.MatchString(word):
		return "length", nil
	}
	f := &fault{passing: true, aborted: word == "abort", text: fmt.Sprintf("the generation ended with finish_reason %.80q", reason)}
	_, f.ofSample = unparsable().find(word)
	if word != "abort" && word != "error" && !f.ofSample {
		f.cure = "If that is a normal end or a cut, say so with --finish-reason."
	}
	return "", f
}

// checkFinish finds out how a chat reply that says "tool_calls" really ended.
// vLLM says that whenever it has parsed a call, also of a generation that was cut
// or aborted, and some of its parsers make a whole call of half of one. The last
// token tells. Without it, only a cut at a known limit shows. got may be nil.
func (c *call) checkFinish(ctx context.Context, reply *dialect.Reply, got *capture) error {
	if reply.FinishReason != "tool_calls" || c.out.Dialect != dialect.Chat || c.engine != nil && !c.engine.hidesFinish {
		return nil
	}
	used := reply.Usage
	asked := func(name string) bool { return rawjson.Value(c.out.Settings[name]).Int() == used.CompletionTokens }
	atLimit := used.CompletionTokens > 0 && (used.PromptTokens+used.CompletionTokens == c.window || slices.ContainsFunc(maxTokensNames, asked))
	if c.tellsEnds && got != nil && len(got.listed) == used.CompletionTokens && len(got.listed) > 0 {
		if got.metStop {
			return nil
		}
		if whole, err := c.endsTurn(ctx, got.listed[len(got.listed)-1]); whole || err != nil {
			return err
		}
		if !atLimit {
			return c.unended("the engine aborted it, or cut it at a limit below max_tokens")
		}
	}
	if atLimit {
		reply.FinishReason = "length"
	}
	return nil
}

func (c *call) unended(why string) error {
	return &fault{url: c.server.api + c.out.Path, passing: true, aborted: true, mayBeWhole: true, text: "a tool call has no known end token: " + why}
}

// finishIfEnded asks about the last token again, since checkFinish cannot during a weight update.
func (vllmSplicer) finishIfEnded(ctx context.Context, next *call) (bool, error) {
	if !next.begun.mayBeWhole {
		return false, nil
	}
	sampled := next.sampledBefore()
	if whole, err := next.endsTurn(ctx, sampled[len(sampled)-1]); whole || err != nil {
		return whole, err
	}
	next.begun.mayBeWhole = false
	return false, nil
}

// endsTurn reports whether vLLM stops at this token. It is asked once for each,
// by having it sample nothing else.
func (c *call) endsTurn(ctx context.Context, id int32) (ends bool, err error) {
	if ends, ok := c.endTokens.Load(id); ok {
		return ends.(bool), nil
	}
	// A paused engine would hold the question, and the trainer may be waiting for this call.
	if c.gate.updatedSince(c.ticket) {
		return false, c.unended("a weight update may have aborted it")
	}
	only := rawjson.Value(formatIDs([]int32{id}))
	body := rawjson.Object{}.With("prompt", only, "allowed_token_ids", only, "max_tokens", 2, "top_k", 1, "return_token_ids", true)
	if c.out.Model != "" {
		body = body.With("model", c.out.Model)
	}
	err = c.fetchJSON(ctx, c.request(c.server.api+"/completions", []string{string(body.Value())}), func(v rawjson.Value) error {
		for _, choice := range v.Get("choices").Elements() {
			finish := choice.Get("finish_reason").Text()
			if _, err := c.meaningOf(cmp.Or(finish, "stop"), 0); err != nil {
				return err
			}
			if ids, _ := parseIDs(choice.Get("token_ids")); len(ids) > 0 && ids[0] == id {
				ends = finish == "stop"
				c.endTokens.Store(id, ends)
				return nil
			}
		}
		return &fault{text: "the engine did not keep to allowed_token_ids"}
	})
	return ends, err
}
