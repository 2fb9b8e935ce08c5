package upstream

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// capture gathers the token fields of one reply, from every place where some
// version of some engine puts them.
type capture struct {
	known *block // the sequence that the prompt may start with
	reply *dialect.Reply

	prompt *sequence
	// The sampled ids may come from three places, and their logprobs from two.
	listed        []int32
	entries, meta sampled

	// routing is nil until some comes. The engine was asked to leave out its first
	// offset positions; or, if it cannot, its first skip numbers are passed over.
	routing      *routing
	offset, skip int
	// offsetIgnored is true if the routing came whole all the same.
	offsetIgnored bool

	// kept has each token's kept set, and keptLogprobs SGLang's logprobs among those.
	kept         [][]int32
	keptLogprobs sampled

	version   string // that of the first token, if there are spans
	spans     []trace.VersionSpan
	metStop   bool    // a stop string or stop token ended the reply
	looksLike *engine // by the fields seen
	unspliced string
	err       error // why the fields cannot be trusted
}

type sampled struct {
	ids      []int32
	logprobs []float64
	texts    []string // of those tokens that came with theirs
}

// take implements [dialect.Outbound.Take]. In a stream it is called for each chunk.
func (c *capture) take(key string, value []byte) bool {
	v := rawjson.Value(value)
	var err error
	switch key {
	case "prompt_token_ids", "input_ids":
		err = c.takePrompt(v)
	case "token_ids", "response_token_ids":
		err = c.takeListed(key, v)
	case "logprobs":
		err = c.takeEntries(v.Get("content"))
	case "output_token_logprobs":
		c.looksLike = sglang
		for _, tuple := range v.Elements() {
			fields := append(tuple.List(), nil, nil, nil)
			err = cmp.Or(err, c.meta.add(fields[1], fields[0], fields[2]))
		}
	case "sampling_mask", "output_token_sampling_mask":
		err = c.takeKept(v)
	case "output_token_sampling_logprobs":
		for _, logprob := range v.Elements() {
			err = cmp.Or(err, c.keptLogprobs.add(nil, logprob, nil))
		}
	case "routed_experts":
		if v.IsString() {
			c.takeRouting(bytes.NewReader(v.AppendText(nil)))
		}
	case "weight_version":
		if c.spans == nil {
			c.version = cmp.Or(versionOf(v), c.version)
		}
	case "weight_versions":
		if spans := v.List(); len(spans) > 0 {
			c.version, c.spans = versionOf(spans[0].Get("version")), nil
			for _, span := range spans {
				c.spans = append(c.spans, trace.VersionSpan{Start: span.Get("start").Int(), End: span.Get("end").Int(), Version: versionOf(span.Get("version"))})
			}
		}
	case "stop_reason":
		c.metStop = c.metStop || !v.IsNull()
		return false
	case "meta_info", "sglext", "metadata":
		for name, member := range v.Members() {
			c.take(string(name), member)
		}
	case "output_ids", "prompt_logprobs", "prompt_text", "hidden_states", "__verbose":
	default:
		return false
	}
	if err != nil && c.err == nil {
		c.err = fmt.Errorf("%s: %w", key, err)
	}
	return true
}

// versionOf returns "" for an engine that was never told a version.
func versionOf(v rawjson.Value) string {
	if v.IsEmpty() || v.Text() == "default" {
		return ""
	}
	return cmp.Or(v.Text(), string(v))
}

func (c *capture) takePrompt(list rawjson.Value) error {
	if list.IsEmpty() {
		return nil
	}
	prompt, err := readIDs(list, c.known)
	if c.prompt != nil && (c.prompt.shared != prompt.shared || !slices.Equal(c.prompt.rest, prompt.rest)) {
		return errors.New("the prompt was given twice, differently")
	}
	c.prompt = &prompt
	return err
}

func (c *capture) takeListed(key string, list rawjson.Value) error {
	if list.IsEmpty() {
		return nil
	}
	if key == "response_token_ids" {
		c.looksLike = sglang
	} else if c.looksLike != sglang {
		c.looksLike = vllm
	}
	ids, err := parseIDs(list)
	c.listed = append(c.listed, ids...)
	return err
}

func (c *capture) takeEntries(list rawjson.Value) error {
	for _, entry := range list.Elements() {
		var id, logprob, text, top rawjson.Value
		fromLlama := false
		for name, v := range entry.Members() {
			switch string(name) {
			case "id":
				id, fromLlama, c.looksLike = v, true, cmp.Or(c.looksLike, llamacpp)
			case "token_id":
				id = v
			case "token":
				text = v
			case "logprob":
				logprob = v
			case "top_logprobs":
				top = v
			}
		}
		// It is asked for one top logprob, and gives none with a 0 that it has not measured.
		if p, _ := strconv.ParseFloat(string(logprob), 64); fromLlama && p == 0 && top.IsArray() && top.IsEmpty() {
			return errors.New("llama.cpp does not measure them under speculative decoding; turn that off")
		}
		if err := c.entries.add(id, logprob, text); err != nil {
			return err
		}
	}
	return nil
}

// add appends a logprob, and its token's id and text if there are any.
func (s *sampled) add(id, logprob, text rawjson.Value) error {
	// Engines write -9999 or the lowest float where they have no value. Rounding
	// can take a certain token a little above 0.
	p, err := strconv.ParseFloat(string(logprob), 64)
	if err != nil || p <= -9999 || p > 1e-3 {
		return fmt.Errorf("%.40q is not a measured logprob", logprob)
	}
	s.logprobs = append(s.logprobs, p)
	if text.IsString() && !bytes.HasPrefix(text, []byte(`"token_id:`)) { // which is vLLM's word for none
		s.texts = append(s.texts, text.Text())
	}
	if id.IsNull() {
		return nil
	}
	n, err := strconv.ParseUint(string(id), 10, 31)
	if err != nil {
		return fmt.Errorf("%.40q is not a token id", id)
	}
	s.ids = append(s.ids, int32(n))
	return nil
}

// tokens returns the turn's tokens if everything that the engine said of them agrees.
func (c *capture) tokens() (*trace.Tokens, error) {
	with := c.entries
	if c.meta.logprobs != nil {
		with = c.meta // SGLang's entries can have gaps
	}
	if c.kept != nil && c.keptLogprobs.logprobs != nil {
		with.logprobs = c.keptLogprobs.logprobs
	}
	ids, usage := c.listed, c.reply.Usage
	if ids == nil {
		ids = with.ids
	}
	switch {
	case c.err != nil:
		return nil, c.err
	case len(ids) == 0:
		return nil, errors.New("the reply has no completion token ids")
	case c.prompt == nil:
		return nil, errors.New("the reply has no prompt token ids")
	case len(ids) != usage.CompletionTokens:
		return nil, fmt.Errorf("the reply has %d completion token ids, and its usage counts %d", len(ids), usage.CompletionTokens)
	case c.prompt.last.count() != usage.PromptTokens:
		return nil, fmt.Errorf("the reply has %d prompt token ids, and its usage counts %d", c.prompt.last.count(), usage.PromptTokens)
	case len(with.logprobs) != len(ids):
		return nil, fmt.Errorf("the reply has %d logprobs for %d sampled tokens", len(with.logprobs), len(ids))
	case with.ids != nil && !slices.Equal(with.ids, ids):
		return nil, errors.New("the reply's completion token ids differ from those of its logprobs")
	}
	if err := c.checkKept(ids); err != nil {
		return nil, err
	}
	t := &trace.Tokens{
		Shared: c.prompt.shared, Prompt: c.prompt.rest, Completion: ids, Logprobs: with.logprobs,
		Unspliced: c.unspliced, KeptSets: c.kept,
	}
	if len(with.texts) == len(ids) {
		t.Texts = with.texts
	}
	return t, nil
}

func (c *call) newCapture() *capture {
	if c.prior == nil {
		return &capture{}
	}
	return &capture{known: c.prior.last}
}

// sampleTokens is one attempt under token capture.
func (c *call) sampleTokens(ctx context.Context) (got *capture, err error) {
	var unspliced string
	var shared int
	if c.cfg.Splice && c.prior != nil {
		if got, unspliced, err = c.sampleSpliced(ctx); got != nil || err != nil {
			return got, err
		}
		if unspliced == "" {
			shared = c.prior.last.count()
		}
	} else {
		shared = c.likelyShared()
	}
	if got, err = c.sampleForKeptSets(ctx); err != nil {
		return nil, err
	} else if got != nil {
		got.unspliced = unspliced
		return got, nil
	}
	got = c.newCapture()
	got.unspliced = unspliced
	if err = c.completeWithKeptSets(ctx, c.out, shared, got); err != nil {
		return nil, err
	}
	if c.engine.tokenizeApart {
		err = c.applyTemplate(ctx, got.takePrompt)
		if f := asFault(err); f != nil && !f.passing {
			got.err, err = c.public(f), nil
		}
	}
	return got, err
}

// applyTemplate gives read the ids that llama.cpp makes of the request.
func (c *call) applyTemplate(ctx context.Context, read func(ids rawjson.Value) error) error {
	var body string
	err := c.fetchJSON(ctx, c.request(c.server.root+"/apply-template", c.out.Body(false)), func(v rawjson.Value) error {
		body = string(rawjson.Build("content", v.Get("prompt"), "model", c.out.Model, "add_special", true, "parse_special", true))
		return nil
	})
	if err != nil {
		return err
	}
	return c.fetchJSON(ctx, c.request(c.server.root+"/tokenize", []string{body}), func(v rawjson.Value) error {
		return read(v.Get("tokens"))
	})
}

// record fills res with what got has gathered.
func (c *call) record(ctx context.Context, got *capture, res *Result) {
	stamped := res.Version != ""
	res.Reply, res.Version = got.reply, cmp.Or(res.Version, got.version)
	t, err := got.tokens()
	used, window := got.reply.Usage, c.window
	if c.engine.shifts && window > 0 && used.PromptTokens+used.CompletionTokens > window {
		err = fmt.Errorf("the reply ran past the context of %d tokens, so the engine forgot some; start it without --context-shift", window)
	}
	if err != nil {
		res.Untrainable = c.clean(err.Error())
		return
	}
	if got.routing != nil {
		if t.Experts, err = c.addedExperts(ctx, got, t); err != nil {
			c.log.Warn().Err(err).Msg("the engine's expert routing is left out")
		}
	}
	if !stamped {
		t.VersionSpans = mergeVersions(got.spans)
	}
	if t.KeptSets == nil {
		c.warnOfNoKeptSets()
	}
	c.warnOfOtherMedia()
	res.Tokens, res.Prefix = t, c.prefixOf(got.prompt.last, t, got.reply.FinishReason)
}

// prefixOf returns the Prefix of the turn that this call sampled.
func (c *call) prefixOf(prompt *block, t *trace.Tokens, finishReason string) *Prefix {
	p := c.newPrefix(c.prior, prompt, t, c.out, finishReason)
	if t.Experts != nil {
		p.routed = c.routedOf(t.Experts, prompt)
	}
	return p
}
