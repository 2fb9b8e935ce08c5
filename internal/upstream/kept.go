package upstream

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/rawjson"
)

// Under top-p, top-k or min-p a token is drawn from a part of the vocabulary: its kept set.
// A trainer needs that set to compute the token's probability as the engine did.

// draws reports whether the request's tokens are drawn at random. The probes at the start do not count.
func (c *call) draws() bool { return c.result != nil && c.setting("temperature", 1) > 0 }

// truncates reports whether the request leaves tokens out.
func (c *call) truncates() bool {
	return c.draws() && (c.setting("top_k", 0) > 0 || c.setting("top_p", 1) < 1 || c.setting("min_p", 0) > 0)
}

// mayTruncate reports whether the request leaves that to defaults which the engine does not tell.
func (c *call) mayTruncate() bool {
	isUnset := func(name string) bool { return rawjson.Value(c.out.Settings[name]).IsNull() }
	return c.defaults.untold && c.draws() && slices.ContainsFunc([]string{"top_k", "top_p", "min_p"}, isUnset)
}

// setting returns the request's value, or else the engine's default.
func (c *call) setting(name string, otherwise float64) float64 {
	for _, text := range []string{string(c.out.Settings[name]), string(c.defaults.values.Get(name))} {
		if value, err := strconv.ParseFloat(text, 64); err == nil {
			return value
		}
	}
	return otherwise
}

// mayGetKeptSets is true until the server has shown that it gives none.
func (c *call) mayGetKeptSets() bool { return c.truncates() && !c.server.lacksKeptSets.Load() }

// sampleForKeptSets samples from ids, since that is the only route on which vLLM gives
// kept sets. If it returns neither a capture nor an error, the request is to be sent as it is.
func (c *call) sampleForKeptSets(ctx context.Context) (got *capture, err error) {
	if c.engine != vllm || !c.mayGetKeptSets() || c.cannotSampleFromIDs() != "" {
		return nil, nil
	}
	whole, err := c.engine.splicer.render(ctx, c, c.out)
	if err == nil {
		got, err = c.engine.splicer.sample(ctx, c, whole, whole.ids)
	}
	f := asFault(err)
	if f != nil && f.status == http.StatusNotFound || err == nil && got.kept == nil {
		c.server.lacksKeptSets.Store(true)
	}
	if f != nil && !f.passing && !f.ofSample {
		return nil, nil
	}
	return got, err
}

// These read SGLang's refusals. It may give kept sets, and yet refuse a large top_k, or a set that has grown too large.
var (
	aboutKeptSets   = regexp.MustCompile(`(?i)sampling.mask`)
	aboutOneRequest = regexp.MustCompile(`top_k|min_p|exceeds`)
)

// completeWithKeptSets is completeAfter that asks SGLang for kept sets. It gives them only under top-k.
func (c *call) completeWithKeptSets(ctx context.Context, out *dialect.Outbound, shared int, got *capture) error {
	if c.engine == sglang && c.mayGetKeptSets() && c.setting("top_k", 0) > 0 {
		err := c.completeAfter(ctx, withSetting(out, "return_sampling_mask", "true"), shared, got)
		f := asFault(err)
		if f == nil || !aboutKeptSets.MatchString(f.text) {
			return err
		}
		if !aboutOneRequest.MatchString(f.text) {
			c.server.lacksKeptSets.Store(true)
		}
	}
	return c.completeAfter(ctx, out, shared, got)
}

func (c *capture) takeKept(sets rawjson.Value) error {
	for _, set := range sets.Elements() {
		ids, err := parseIDs(set)
		if err != nil {
			return err
		}
		c.kept = append(c.kept, ids)
	}
	return nil
}

// checkKept makes sure that each sampled token is in its set.
func (c *capture) checkKept(ids []int32) error {
	if c.kept != nil && !slices.EqualFunc(c.kept, ids, slices.Contains[[]int32]) {
		return fmt.Errorf("the reply's %d kept sets do not hold its %d sampled tokens", len(c.kept), len(ids))
	}
	return nil
}

// warnOfNoKeptSets is for a reply that has none.
func (c *call) warnOfNoKeptSets() {
	switch {
	case c.truncates():
		c.firstWarning("kept sets").Msg("top_p, top_k or min_p is in effect, and the engine does not say which tokens were kept, " +
			"so a trainer cannot recompute these logprobs. " + c.engine.keptCure)
	case c.mayTruncate():
		c.firstWarning("untold defaults").Msg("the engine may be narrowing each draw as the model's generation_config.json asks, and rows " +
			"would not show it. Sample with top_k -1, top_p 1 and min_p 0, or " + c.engine.defaultsCure)
	}
}
