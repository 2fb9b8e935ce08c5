// Package upstream calls the model. It spreads rollouts over the model's
// servers, retries passing faults, holds calls while weights are updated, and
// captures the token ids and logprobs of each reply.
//
// sample.go holds one call from top to bottom.
package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/forms"
	"github.com/interpose/interpose/internal/rawjson"
)

// The values that a zero field of [Config] stands for.
const (
	DefaultRetries    = 5
	DefaultRetryDelay = 200 * time.Millisecond
	DefaultTimeout    = 30 * time.Minute
)

// Config is interception.Model, which documents the fields.
type Config struct {
	URLs       []string
	Key        string
	Name       string
	Native     bool
	Stream     bool
	Engine     string
	Splice     bool
	Retries    int
	RetryDelay time.Duration
	Timeout    time.Duration

	FinishReasons map[string]string
	OverflowTexts []string

	Frozen bool
}

// Validate reports what is wrong with c, without calling a server.
func (c Config) Validate() error {
	for _, url := range c.URLs {
		if _, err := newServer(url); err != nil {
			return err
		}
	}
	for _, b := range []byte(c.Key) {
		if b < ' ' || b > '~' {
			return errors.New("the model key holds a line break or another character that a header cannot: check INTERPOSE_MODEL_KEY")
		}
	}
	for reason, meaning := range c.FinishReasons {
		if !slices.Contains(meanings, meaning) {
			return fmt.Errorf("--finish-reason %s=%s: the meaning must be one of %s", reason, meaning, strings.Join(meanings, ", "))
		}
	}
	if slices.ContainsFunc(c.OverflowTexts, func(text string) bool { return strings.TrimSpace(text) == "" }) {
		return errors.New("--overflow-text is empty, and would match every error")
	}
	engine := engineNamed(c.Engine)
	switch {
	case engine == nil && c.Engine != "" && c.Engine != "none" && c.Engine != "auto":
		return fmt.Errorf("unknown engine %q: use none, auto, vllm, sglang or llamacpp", c.Engine)
	case c.RetryDelay < 0 || c.Timeout < 0:
		return errors.New("the model's timeout and retry delay cannot be negative")
	case c.Frozen:
	case !c.captures() && c.Splice:
		return errors.New("--splice needs token capture: add --engine auto")
	case c.captures() && c.Native:
		return errors.New("engines return token ids on Chat Completions only: use --model-api chat with --engine")
	case c.captures() && len(c.URLs) == 0:
		return errors.New("--engine needs a model: add --model-url")
	case c.Splice && engine != nil && engine.splicer == nil:
		return engine.cannotSplice()
	}
	return nil
}

func (c Config) captures() bool { return c.Engine != "" && c.Engine != "none" && !c.Frozen }

// Client calls one model on one or more servers. It is safe for concurrent use.
type Client struct {
	cfg       Config
	alias     string // that of a named model
	log       zerolog.Logger
	transport *http.Transport
	engine    *engine // nil without token capture
	maxReply  int64
	gate      *gate

	// Under token capture, these three are learnt at the start.
	window    int            // the length of the context, or 0
	tellsEnds bool           // endsTurn works
	defaults  engineDefaults // what readDefaults found
	endTokens sync.Map       // token id -> what endsTurn found

	mu      sync.Mutex // guards the servers' counts and health, and forms
	servers []*server
	// forms holds, by the model's name, those that its server has been found to want.
	forms map[string]forms.Set

	// onlyName is set once the server has refused [dialect.AnyModel].
	onlyName     atomic.Pointer[string]
	listedName   atomic.Pointer[string]
	outputLimits sync.Map // model name -> the most tokens it will write
	warned       sync.Map // the topics of firstWarning
	toolWarnings atomic.Int32

	// life ends at Close, and with it the watchers of servers that are down.
	life     context.Context
	end      context.CancelFunc
	watchers sync.WaitGroup
}

// Connect returns a client for cfg. If cfg asks for token capture, it samples
// one token from each server first, and fails unless that can be trained on.
func Connect(ctx context.Context, cfg Config, log zerolog.Logger) (*Client, error) {
	return ConnectNamed(ctx, "", cfg, log)
}

// ConnectNamed is [Connect] for a named model, which shares its pause only with the clients of that name.
func ConnectNamed(ctx context.Context, alias string, cfg Config, log zerolog.Logger) (*Client, error) {
	c, err := newClient(cfg, log)
	if err != nil {
		return nil, err
	}
	if server, ok := ctx.Value(standInKey{}).(http.RoundTripper); ok {
		c.transport.RegisterProtocol("http", server)
	}
	c.alias = alias
	if shared, ok := ctx.Value(namedGateKey(alias)).(*gate); ok {
		c.gate = shared
	} else if alias == "" {
		c.gate = gateFor(ctx, cfg.URLs)
	}
	if cfg.captures() {
		if err := c.requireTokens(ctx); err != nil {
			c.Close()
			return nil, err
		}
	}
	return c, nil
}

func newClient(cfg Config, log zerolog.Logger) (*Client, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	if cfg.Frozen {
		cfg.Engine, cfg.Splice = "", false
	}
	cfg.Retries = max(0, cmp.Or(cfg.Retries, DefaultRetries))
	cfg.RetryDelay = cmp.Or(cfg.RetryDelay, DefaultRetryDelay)
	cfg.Timeout = cmp.Or(cfg.Timeout, DefaultTimeout)
	c := &Client{
		cfg: cfg, gate: new(gate), transport: newTransport(), engine: engineNamed(cfg.Engine), maxReply: maxReply, forms: map[string]forms.Set{},
		// One fault of a server is met by every rollout at once.
		log: log.Sample(&zerolog.BurstSampler{Burst: 10, Period: 10 * time.Second}),
	}
	if cfg.captures() {
		c.maxReply = maxReplyWithTokens
	}
	for _, url := range cfg.URLs {
		s, _ := newServer(url) // validated above
		c.servers = append(c.servers, s)
	}
	c.life, c.end = context.WithCancel(context.Background())
	return c, nil
}

// Close releases the client's connections. Calls in flight end with their contexts.
func (c *Client) Close() {
	c.mu.Lock()
	c.end()
	c.mu.Unlock()
	c.watchers.Wait()
	c.transport.CloseIdleConnections()
}

// ModelName returns the configured name, else the first that a server lists, else "".
func (c *Client) ModelName(ctx context.Context) string {
	if c.cfg.Name != "" {
		return c.cfg.Name
	}
	if name := c.listedName.Load(); name != nil {
		return *name
	}
	for _, s := range c.servers {
		listed, err := c.listModels(ctx, s)
		if f := asFault(err); f != nil && f.passing || ctx.Err() != nil {
			continue
		}
		name := cmp.Or(listed.names...)
		c.listedName.Store(&name)
		return name
	}
	return ""
}

// nameOnlyModel reports whether f refuses a request that names no model, from a server that
// has just one. Such requests name that one from now on.
func (c *call) nameOnlyModel(ctx context.Context, f *fault) bool {
	if f.status != http.StatusNotFound || c.out.Model != dialect.AnyModel || c.cfg.Name != "" {
		return false
	}
	listed, err := c.listModels(ctx, c.server)
	if err != nil || len(listed.names) != 1 || listed.names[0] == dialect.AnyModel {
		return false
	}
	c.onlyName.Store(&listed.names[0])
	c.out.Model = listed.names[0]
	return true
}

// modelList is what a server says of its models.
type modelList struct {
	names  []string
	window int // the longest context window that it gives for any, or 0
	// hasFolder is true if it names where a model came from, as vLLM does. A server
	// that only speaks vLLM's protocol does not, and reads no generation_config.json.
	hasFolder bool
}

func (c *Client) listModels(ctx context.Context, s *server) (listed modelList, err error) {
	err = c.fetchJSON(ctx, request{url: s.api + "/models", timeout: checkTimeout}, func(list rawjson.Value) error {
		for _, model := range list.Get("data").Elements() {
			listed.names = append(listed.names, model.Get("id").Text())
			listed.window = max(listed.window, model.Get("max_model_len").Int(), model.Get("meta").Get("n_ctx").Int())
			listed.hasFolder = listed.hasFolder || model.Get("root").Text() != ""
		}
		return nil
	})
	return listed, err
}
