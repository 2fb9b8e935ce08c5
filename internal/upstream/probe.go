package upstream

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/interpose/interpose/internal/dialect"
)

// probe returns a call to s that asks for one token. e may be nil.
func (c *Client) probe(ctx context.Context, s *server, e *engine) *call {
	out := &dialect.Outbound{
		Dialect: dialect.Chat, Path: "/chat/completions", Model: c.ModelName(ctx),
		Messages: []string{`{"role":"user","content":"Say hello."}`},
		Settings: map[string]json.RawMessage{"max_tokens": json.RawMessage("1"), "temperature": json.RawMessage("0")},
	}
	if c.cfg.captures() { // the same token, in words that a vLLM which gives kept sets accepts
		out.Settings["temperature"], out.Settings["top_k"] = json.RawMessage("1"), json.RawMessage("1")
	}
	e.askForTokens(out)
	return &call{Client: c, engine: e, server: s, out: out}
}

// requireTokens settles which engine the servers are, and checks that each gives
// what training needs. Servers that are down are left out, if one is not.
func (c *Client) requireTokens(ctx context.Context) error {
	engines, errs := make([]*engine, len(c.servers)), make([]error, len(c.servers))
	var probes sync.WaitGroup
	for i, s := range c.servers {
		probes.Go(func() {
			for retries := 0; ; retries++ {
				engines[i], errs[i] = c.checkTokens(ctx, s)
				if errs[i] == nil && c.cfg.Splice {
					errs[i] = c.checkSplice(ctx, s, engines[i])
				}
				if f := asFault(errs[i]); f == nil || !f.passing || retries == c.cfg.Retries || !sleep(ctx, c.backoff(retries)) {
					return
				}
			}
		})
	}
	probes.Wait()

	var found *engine
	var up *server
	for i, s := range c.servers {
		switch f := asFault(errs[i]); {
		case f != nil && f.down && c.markDown(s):
		case errs[i] != nil:
			if f != nil && !f.passing {
				f.cure = cmp.Or(c.workersCure(ctx, s), f.cure)
			}
			return cmp.Or(ctx.Err(), fmt.Errorf("token capture: %s", c.clean(errs[i].Error())))
		case found != nil && engines[i] != found:
			return fmt.Errorf("token capture: the model's servers must be of one kind, and are %s and %s", found.name, engines[i].name)
		default:
			found, up = engines[i], s
		}
	}
	if found == nil {
		return fmt.Errorf("token capture: %s", c.clean(errs[0].Error()))
	}
	c.mu.Lock() // those that are down are being watched already
	c.engine = found
	c.mu.Unlock()
	for i, s := range c.servers {
		if errs[i] == nil {
			c.findRanks(ctx, s)
		}
	}
	// A router may give none of these.
	listed, _ := c.listModels(ctx, up)
	c.window = listed.window
	c.defaults = c.readDefaults(ctx, up, listed)
	c.tellsEnds = found.hidesFinish && c.checkEnds(ctx, up) == nil
	if c.cfg.Stream && !found.streams {
		c.log.Warn().Msgf("--model-stream has no effect: %s returns token ids only without it", found.name)
	}
	return nil
}

// checkTokens returns the engine that s is, if it returns tokens that can be trained on.
func (c *Client) checkTokens(ctx context.Context, s *server) (*engine, error) {
	const cure = "Serve the model with vLLM, SGLang or llama.cpp, behind no router that drops their fields, and use --engine auto; or do without tokens, with --engine none."
	e := c.engine
	if e == nil {
		got, err := c.probe(ctx, s, unknownEngine).sampleTokens(ctx)
		if err != nil {
			return nil, err
		}
		if e = got.looksLike; e == nil {
			return nil, &fault{url: s.api, text: "the reply has no token ids", cure: cure}
		}
	}
	got, err := c.probe(ctx, s, e).sampleTokens(ctx)
	if err != nil {
		return nil, err
	}
	if _, err := got.tokens(); err != nil {
		return nil, &fault{url: s.api, text: fmt.Sprintf("asked as %s, %v", e.name, err), cure: cure}
	}
	return e, nil
}

// checkEnds asks s whether some token ends a turn.
func (c *Client) checkEnds(ctx context.Context, s *server) error {
	c.endTokens.Clear()
	_, err := c.probe(ctx, s, nil).endsTurn(ctx, 0)
	return err
}

// checkSplice has s sample from ids that no template would make.
func (c *Client) checkSplice(ctx context.Context, s *server, e *engine) error {
	if e.splicer == nil {
		return e.cannotSplice()
	}
	probe := c.probe(ctx, s, e)
	var got *capture
	r, err := e.splicer.render(ctx, probe, probe.out)
	if err == nil {
		got, err = e.splicer.sample(ctx, probe, r, slices.Concat(r.ids[:1], r.ids))
	}
	if err == nil {
		_, err = got.tokens()
	}
	if err == nil && got.unspliced != "" {
		err = errors.New(got.unspliced)
	}
	if err == nil {
		return nil
	}
	f := cmp.Or(asFault(err), &fault{url: s.api, text: err.Error()})
	if !f.passing {
		f.cure = e.idsCure
	}
	return f
}
