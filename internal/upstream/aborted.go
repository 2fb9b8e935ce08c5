package upstream

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strconv"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// Engines abort the replies in flight when they take new weights, and a long reply is the more
// likely to be hit. To draw it again would favour short replies, so it goes on from its tokens.
// Each further stretch is sampled like a turn that adds no prompt, and then joined to the rest.

// begun is what has been sampled of a reply so far.
type begun struct {
	Result
	prompt *block
	// mayBeWhole is true if the engine did not say that it aborted the reply.
	mayBeWhole bool
	// reasons is true if the reply began with reasoning.
	reasons bool
}

// keepBeginning reports whether the tokens that came with f are kept for the next try.
func (c *call) keepBeginning(ctx context.Context, f *fault) bool {
	got := f.beginning
	if got == nil || len(got.listed) == 0 {
		return false
	}
	if reason := c.cannotGoOn(); reason != "" {
		c.warnOfRedraw(reason)
		return false
	}
	stretch := &begun{Result: Result{Version: c.ticket.version}, mayBeWhole: f.mayBeWhole}
	if c.begun == nil {
		c.record(ctx, got, &stretch.Result)
	} else {
		c.goingOn().record(ctx, got, &stretch.Result)
	}
	if stretch.Tokens == nil {
		c.warnOfRedraw(stretch.Untrainable)
		return false
	}
	if c.begun == nil {
		stretch.prompt, stretch.reasons = got.prompt.last, got.reply.Message.Reasoning != ""
		c.begun = stretch
		return true
	}
	return c.begun.join(&stretch.Result)
}

func (c *call) cannotGoOn() string {
	set := func(name string) bool { return !rawjson.Value(c.out.Settings[name]).IsEmpty() }
	choice, format := rawjson.Value(c.out.Settings["tool_choice"]), rawjson.Value(c.out.Settings["response_format"])
	forced := choice.IsObject() || choice.Text() == "required" || format.IsObject() && format.Get("type").Text() != "text"
	switch {
	case c.engine.splicer == nil:
		return "the engine does not sample from token ids"
	case forced || slices.ContainsFunc([]string{"structured_outputs", "regex", "ebnf"}, set):
		return "a grammar cannot be taken up in the middle"
	}
	return c.cannotSampleFromIDs()
}

func (c *call) warnOfRedraw(reason string) {
	c.firstWarning("redraw").Msg("an aborted reply is drawn again from its start, which favours short replies: " + c.clean(reason))
}

// goingOn returns the call for the next stretch of c.begun.
func (c *call) goingOn() *call {
	next, out := *c, *c.out
	next.prior, next.out = c.begun.Prefix, &out
	out.Settings = maps.Clone(out.Settings)
	shift := func(name string, by int) {
		if was, err := strconv.Atoi(string(out.Settings[name])); err == nil {
			out.Settings[name] = json.RawMessage(strconv.Itoa(max(0, was+by)))
		}
	}
	sampled := len(c.begun.Tokens.Completion)
	for _, name := range append([]string{"min_tokens"}, maxTokensNames...) {
		shift(name, -sampled)
	}
	shift("seed", sampled) // the same seed would repeat the first stretch's draws
	return &next
}

var errOtherPrompt = errors.New("the engine did not go on from the same ids")

// goOn samples the rest of c.begun, and fills the result. If that cannot be done, it
// returns false and no error, and the reply is to be drawn again.
func (c *call) goOn(ctx context.Context) (done bool, err error) {
	err = c.finishBegun(ctx)
	f := asFault(err)
	switch {
	case err == nil:
		b, res := c.begun, c.result
		res.Reply, res.Version, res.Tokens = b.Reply, b.Version, b.Tokens
		res.Prefix = c.prefixOf(b.prompt, b.Tokens, b.Reply.FinishReason)
		return true, nil
	case f != nil && f.ofSample:
	case f != nil && f.passing:
		return false, err
	case f != nil && f.status == http.StatusNotFound:
		c.warnOfRedraw(c.engine.idsCure)
		err = nil
	default:
		c.warnOfRedraw(err.Error())
		err = nil
	}
	c.begun = nil
	return false, err
}

func (c *call) finishBegun(ctx context.Context) error {
	b := c.begun
	sampled := b.Tokens.Completion
	next := c.goingOn()
	if ended, err := c.engine.splicer.finishIfEnded(ctx, next); ended || err != nil {
		return err
	}
	whole, err := c.engine.splicer.render(ctx, next, next.out)
	if err != nil {
		return err
	}
	known := whole.ids
	if c.cfg.Splice && c.prior != nil {
		known = c.prior.ids()
	}
	ids := slices.Concat(known[:min(len(known), b.Tokens.Shared)], b.Tokens.Prompt, sampled)
	got, err := c.engine.splicer.sample(ctx, next, whole, ids)
	if err != nil {
		return err
	}
	last := Result{Version: c.ticket.version}
	if next.record(ctx, got, &last); last.Tokens == nil {
		return errors.New(last.Untrainable)
	}
	if !b.join(&last) {
		return errOtherPrompt
	}
	return nil
}

// join adds a stretch, unless that was not sampled from exactly the ids so far.
func (b *begun) join(stretch *Result) bool {
	t, next := b.Tokens, stretch.Tokens
	if next.Shared != b.Prefix.last.count() || len(next.Prompt) > 0 {
		return false
	}
	t.VersionSpans = mergeVersions(versionsOf(&b.Result, 0), versionsOf(stretch, len(t.Completion)))
	t.Completion, t.Logprobs = slices.Concat(t.Completion, next.Completion), slices.Concat(t.Logprobs, next.Logprobs)
	t.Texts, t.KeptSets = bothOrNone(t.Texts, next.Texts), bothOrNone(t.KeptSets, next.KeptSets)
	if t.Experts != nil && next.Experts != nil && next.Experts.Start == next.Shared-1 {
		t.Experts.Data = append(t.Experts.Data, next.Experts.Data...)
	} else {
		t.Experts = nil
	}
	stretch.Reply.Recount(trace.Usage{
		PromptTokens: b.Reply.Usage.PromptTokens, CachedTokens: b.Reply.Usage.CachedTokens, CompletionTokens: len(t.Completion),
	})
	b.Reply, b.Prefix = stretch.Reply, stretch.Prefix
	return true
}

func bothOrNone[T any](a, b []T) []T {
	if a == nil || b == nil {
		return nil
	}
	return slices.Concat(a, b)
}

// versionsOf returns the versions of a stretch that starts at this place in the reply.
func versionsOf(stretch *Result, start int) []trace.VersionSpan {
	t := stretch.Tokens
	spans := slices.Clone(t.VersionSpans)
	if spans == nil {
		spans = []trace.VersionSpan{{End: len(t.Completion), Version: stretch.Version}}
	}
	for i := range spans {
		spans[i].Start += start
		spans[i].End += start
	}
	return spans
}

// mergeVersions joins neighbours of one version. It returns nil if only one span is left.
func mergeVersions(lists ...[]trace.VersionSpan) (merged []trace.VersionSpan) {
	for _, span := range slices.Concat(lists...) {
		if n := len(merged); n > 0 && merged[n-1].Version == span.Version {
			merged[n-1].End = span.End
		} else if span.End > span.Start {
			merged = append(merged, span)
		}
	}
	if len(merged) < 2 {
		return nil
	}
	return merged
}

// sampledBefore returns the ids that this stretch of a reply follows, if any.
func (c *call) sampledBefore() []int32 {
	if c.begun == nil {
		return nil
	}
	return c.begun.Tokens.Completion
}

// withBeginning notes on an abort what had been sampled until then.
func withBeginning(err error, got *capture, reply *dialect.Reply) error {
	if f := asFault(err); f != nil && f.aborted && got != nil && reply != nil {
		beginning := *got
		beginning.reply, f.beginning = reply, &beginning
	}
	return err
}
