package upstream

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

const (
	maxBackoff = 30 * time.Second
	// A server that asks for a longer wait than this is not waited for.
	maxRetryAfter = 2 * time.Minute
	// maxClamps bounds the requests that are spent on finding how many tokens fit.
	maxClamps = 8
	// maxUpdates bounds the weight updates that one call outlasts without using a retry.
	maxUpdates = 50
)

// Result is the outcome of a model call.
type Result struct {
	Reply *dialect.Reply
	// Started is when the call was first dispatched.
	Started time.Time
	// Version is the one that was set when the last attempt was dispatched, or
	// the engine's own if none was.
	Version string
	// Under token capture, a reply has either Tokens and Prefix, or the reason
	// why it is Untrainable.
	Tokens      *trace.Tokens
	Prefix      *Prefix
	Untrainable string
}

// Sample returns the model's whole reply to out. It waits while the model is
// paused, and retries passing faults. It edits out.Settings to what was sent.
// prior is the Prefix of the nearest earlier turn of this conversation that has one.
//
// The error is ctx's or a [*dialect.Error], Overflow or Upstream. The result is never nil.
func (r *Route) Sample(ctx context.Context, out *dialect.Outbound, prior *Prefix) (*Result, error) {
	return r.SampleWatched(ctx, out, prior, nobody{})
}

// Watcher is told how a call is going.
type Watcher interface {
	// Heard says that the model has written something: a reply, or a piece of a streamed one.
	Heard()
	// Failed says that an attempt has failed for a fault of the server.
	Failed(message string)
}

type nobody struct{}

func (nobody) Heard()        {}
func (nobody) Failed(string) {}

// SampleWatched is Sample with a watcher.
func (r *Route) SampleWatched(ctx context.Context, out *dialect.Outbound, prior *Prefix, watcher Watcher) (*Result, error) {
	c, res := r.client, &Result{Started: time.Now()}
	if len(c.servers) == 0 {
		return res, &dialect.Error{Kind: dialect.Upstream, Status: http.StatusNotImplemented, Message: "there is no model to call: set --model-url"}
	}
	if out.Settings == nil {
		out.Settings = map[string]json.RawMessage{}
	}
	if limit, ok := c.outputLimits.Load(out.Model); ok {
		lowerMaxTokens(out, limit.(int))
	}
	call := &call{Client: c, engine: c.engine, out: out, prior: prior, header: r.headerFor(out)}
	call.engine.askForTokens(out)

	var avoid *server
	var retries, clamps, updates, moves int
	for tries := 1; ; tries++ {
		ticket, err := c.gate.enter(ctx)
		if err != nil {
			return res, err
		}
		if res.Version = ticket.version; tries == 1 {
			res.Started = time.Now()
		}
		call.server, call.ticket = r.pick(avoid), ticket
		err = call.attempt(ctx, res)
		c.gate.leave()
		if err == nil {
			watcher.Heard()
			if res.Untrainable != "" {
				c.log.Warn().Str("rollout", r.id).Str("reason", res.Untrainable).Msg("a turn cannot be trained on")
			}
			return res, nil
		}
		switch f := asFault(err); {
		case ctx.Err() != nil:
			return res, ctx.Err()
		case clamps < maxClamps && c.clamp(out, f):
			clamps++
		case !f.passing:
			return res, c.public(f)
		case c.gate.updatedSince(ticket) && updates < maxUpdates && f.status != http.StatusGatewayTimeout:
			updates++ // aborting and restarting are how engines take new weights
		case f.down && c.markDown(call.server) && moves < len(c.servers):
			moves++
		case retries == c.cfg.Retries || f.retryAfter > maxRetryAfter:
			if tries > 1 {
				f.text = fmt.Sprintf("after %d tries: %s", tries, f.text)
			}
			return res, c.public(f)
		default:
			watcher.Failed(c.public(f).Message)
			c.log.Warn().Str("rollout", r.id).Err(c.public(f)).Msg("model call will be retried")
			if !sleep(ctx, max(f.retryAfter, c.backoff(retries))) {
				return res, ctx.Err()
			}
			// One fault is not worth the loss of the prefix cache; a second is.
			if retries++; retries > 1 {
				avoid = call.server
			}
		}
	}
}

func (r *Route) headerFor(out *dialect.Outbound) http.Header {
	header := make(http.Header, len(out.Header)+8)
	maps.Copy(header, out.Header)
	// What the routers of vLLM and SGLang keep a conversation on one worker by.
	header.Set("X-Session-Id", r.id)
	header.Set("X-Smg-Routing-Key", r.id)
	if out.Dialect == dialect.Messages && header.Get("Anthropic-Version") == "" {
		header.Set("Anthropic-Version", "2023-06-01")
	}
	return header
}

// backoff doubles with each retry, and is spread so that rollouts which failed
// together do not return together.
func (c *Client) backoff(retries int) time.Duration {
	delay := min(min(c.cfg.RetryDelay, maxBackoff)<<min(retries, 20), maxBackoff)
	return delay - rand.N(delay/4+1)
}

func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

// call is one request for a reply, on its way to one server.
type call struct {
	*Client
	engine *engine
	server *server
	ticket ticket
	header http.Header
	out    *dialect.Outbound
	prior  *Prefix
}

func (c *call) request(url string, body []string) request {
	return request{url: url, dialect: c.out.Dialect, header: c.header, body: body}
}

// attempt samples once, and fills res if that succeeds. Any error is a *fault.
func (c *call) attempt(ctx context.Context, res *Result) error {
	if c.engine == nil {
		reply, err := c.complete(ctx, c.out, nil)
		res.Reply = reply
		return err
	}
	got, err := c.sampleTokens(ctx)
	if err != nil {
		return err
	}
	c.record(got, res)
	return nil
}

// complete posts out to its dialect's route. The token fields go to got, unless that is nil.
func (c *call) complete(ctx context.Context, out *dialect.Outbound, got *capture) (reply *dialect.Reply, err error) {
	stream := c.cfg.Stream && (c.engine == nil || c.engine.streams)
	if got != nil {
		out.Take = got.take
	}
	err = c.send(ctx, c.request(c.server.api+out.Path, out.Body(stream)), func(resp *http.Response) (err error) {
		// Servers do not all answer in the form that they were asked for.
		kind := resp.Header.Get("Content-Type")
		if strings.HasPrefix(kind, "text/event-stream") || stream && !strings.HasPrefix(kind, "application/json") {
			if reply, err = out.ReadStream(resp.Body); err == nil {
				drain(resp)
			}
		} else {
			err = readWhole(resp, func(body []byte) (err error) {
				reply, err = out.ReadReply(body)
				return err
			})
		}
		if err != nil {
			return err
		}
		return unfinished(reply.FinishReason)
	})
	if err == nil {
		err = c.checkFinish(ctx, reply, got)
	}
	if err != nil {
		return nil, err
	}
	return reply, nil
}
