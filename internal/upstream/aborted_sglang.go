package upstream

import (
	"context"
	"errors"
	"slices"
	"strconv"

	"github.com/interpose/interpose/internal/rawjson"
)

// SGLang says "abort" even if the reply ended in the step that the abort met.
// To go on from there would sample past the end of the turn.

// longestStep bounds the tokens of one step, which are several under speculative decoding.
const longestStep = 16

var errPastTheEnd = errors.New("the engine sampled past the end of the turn before it aborted")

func (s sglangSplicer) finishIfEnded(ctx context.Context, next *call) (ended bool, err error) {
	finish, err := s.hiddenFinish(ctx, next)
	if finish == "" || err != nil {
		return false, err
	}
	last := *next.begun.Reply
	last.FinishReason = finish
	reply, err := s.parse(ctx, next, &last, next.sampledBefore())
	if err != nil {
		return false, err
	}
	next.begun.Reply = reply
	return true, nil
}

// hiddenFinish returns "stop" or "length", or "" if the reply has not ended.
func (s sglangSplicer) hiddenFinish(ctx context.Context, next *call) (string, error) {
	stopped, err := s.metEndToken(ctx, next)
	isUsedUp := func(name string) bool { return string(next.out.Settings[name]) == "0" }
	switch {
	case err != nil:
		return "", err
	case stopped:
		return "stop", nil
	case slices.ContainsFunc(maxTokensNames, isUsedUp):
		return "length", nil
	}
	return "", nil
}

// metEndToken reports whether the last token ends the turn. It is an error if one before it does.
func (s sglangSplicer) metEndToken(ctx context.Context, next *call) (bool, error) {
	sampled, settings := next.sampledBefore(), next.out.Settings
	if string(settings["ignore_eos"]) == "true" {
		return false, nil
	}
	step := sampled[max(0, len(sampled)-longestStep):]
	stopIDs, _ := parseIDs(rawjson.Value(settings["stop_token_ids"]))
	special, err := s.hasSpecial(ctx, next, step)
	if err != nil {
		return false, err
	}
	for i, id := range step {
		ends := slices.Contains(stopIDs, id)
		if !ends && special {
			if ends, err = s.endsTurn(ctx, next, id); err != nil {
				return false, err
			}
		}
		if ends && i < len(step)-1 {
			return false, errPastTheEnd
		}
		if ends {
			return true, nil
		}
	}
	return false, nil
}

// hasSpecial reports whether any of these is a special token, as end tokens are. It needs no sampling, unlike endsTurn.
func (sglangSplicer) hasSpecial(ctx context.Context, c *call, ids []int32) (bool, error) {
	var texts [2]string
	for i, skips := range []bool{false, true} {
		body := rawjson.Build("model", c.out.Model, "tokens", rawjson.Value(formatIDs(ids)), "skip_special_tokens", skips)
		err := c.fetchJSON(ctx, c.request(c.server.api+"/detokenize", []string{string(body)}), func(v rawjson.Value) error {
			texts[i] = v.Get("text").Text()
			return nil
		})
		if err != nil {
			return false, err
		}
	}
	return texts[0] != texts[1], nil
}

// endsTurn reports whether SGLang stops at this token. It is asked once for each, with a bias for nothing else.
func (sglangSplicer) endsTurn(ctx context.Context, c *call, id int32) (ends bool, err error) {
	if ends, ok := c.endTokens.Load(id); ok {
		return ends.(bool), nil
	}
	bias := rawjson.Build(strconv.Itoa(int(id)), 100)
	body := rawjson.Build("model", c.out.Model, "prompt", rawjson.Value(formatIDs([]int32{id})), "logit_bias", bias, "max_tokens", 2, "temperature", 0)
	err = c.fetchJSON(ctx, c.request(c.server.api+"/completions", []string{string(body)}), func(v rawjson.Value) error {
		for _, choice := range v.Get("choices").Elements() {
			if _, err := c.meaningOf(choice.Get("finish_reason").Text(), 0); err != nil {
				return err
			}
			ends = string(choice.Get("matched_stop")) == strconv.Itoa(int(id))
			c.endTokens.Store(id, ends)
			return nil
		}
		return &fault{text: "the engine did not say whether a token ends the turn"}
	})
	return ends, err
}
