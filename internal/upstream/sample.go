package upstream

import (
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/forms"
	"github.com/interpose/interpose/trace"
)

// Result is the outcome of a model call.
type Result struct {
	Reply *dialect.Reply
	// Started is when the call was first dispatched.
	Started time.Time
	// Version is the one that was set when the reply's first token was asked for, or
	// the engine's own if none was.
	Version string
	// Under token capture, a reply has either Tokens and Prefix, or the reason
	// why it is Untrainable.
	Tokens      *trace.Tokens
	Prefix      *Prefix
	Untrainable string
	// Discarded holds the samples that the server could not parse, but for one that
	// the call failed with. Retries holds the errors of its other earlier attempts.
	Discarded []Discarded
	Retries   []string
	// Changes says how the last attempt's messages differ from those that were given.
	Changes []trace.PromptChange
}

// Discarded is a sample that the server could not parse.
type Discarded struct {
	Started, Ended time.Time
	Error          string
}

// Sample returns the model's whole reply to out. It waits while the model is
// paused, and retries passing faults. It edits out to what was sent.
// prior is the Prefix of the nearest earlier turn of this conversation that has one.
//
// The error is ctx's or a [*dialect.Error], Overflow, Unparsable or Upstream. The
// result is never nil.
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
	if prior != nil && prior.client != c { // another model took the turn before
		prior = nil
	}
	if out.Settings == nil {
		out.Settings = map[string]json.RawMessage{}
	}
	if name := c.onlyName.Load(); name != nil && out.Model == dialect.AnyModel {
		out.Model = *name
	}
	if limit, ok := c.outputLimits.Load(out.Model); ok {
		lowerMaxTokens(out, limit.(int))
	}
	c.warnOfDroppedTools(out)
	call := &call{Client: c, engine: c.engine, out: out, prior: prior, header: r.headerFor(out), rollout: r.id, watcher: watcher, result: res}
	call.engine.askForTokens(out)
	call.startSearch()

	out.OnPiece = watcher.Heard

	for {
		ticket, err := c.gate.enter(ctx)
		if err != nil {
			return res, err
		}
		call.server, call.ticket = r.pick(call.tries.avoid), ticket
		r.pinRank(call.header)
		call.tries.all++
		call.tries.began, res.Version = time.Now(), ticket.version
		if call.tries.all == 1 {
			res.Started = call.tries.began
		}
		err = call.attempt(ctx)
		c.gate.leave()
		if err == nil {
			break
		}
		if ctx.Err() != nil {
			return res, ctx.Err()
		}
		if err := call.recover(ctx, asFault(err)); err != nil {
			return res, err
		}
	}
	watcher.Heard()
	call.learnForms()
	if res.Untrainable != "" {
		c.log.Warn().Str("rollout", r.id).Str("reason", res.Untrainable).Msg("a turn cannot be trained on")
	}
	return res, nil
}

// warnOfDroppedTools tells the user of each type of tool that the model is not offered, once.
func (c *Client) warnOfDroppedTools(out *dialect.Outbound) {
	for _, kind := range out.DroppedTools {
		if c.toolWarnings.Load() >= maxToolWarnings {
			return
		}
		if event := c.firstWarning("tool " + kind); event != nil {
			c.toolWarnings.Add(1)
			event.Str("tool", kind).Msg("the agent offers a tool that has no form in Chat Completions, so the model does not get it. " +
				"Declare it as a function tool, or relay requests with --model-api native")
		}
	}
}

// firstWarning returns a warning to log, or nil, which logs nothing, if there has been one on this topic.
func (c *Client) firstWarning(topic string) *zerolog.Event {
	if _, told := c.warned.LoadOrStore(topic, true); told {
		return nil
	}
	log := c.log.Sample(nil) // it is said only once, so a burst of other lines must not hide it
	return log.Warn()
}

// maxToolWarnings bounds what a client can have logged and remembered by making types up.
const maxToolWarnings = 64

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

// call is one request for a reply, on its way to one server.
type call struct {
	*Client
	engine *engine
	server *server
	ticket ticket
	header http.Header
	out    *dialect.Outbound
	prior  *Prefix

	rollout string
	watcher Watcher
	result  *Result
	tries   tries
	begun   *begun // nil unless an earlier try was aborted
	// asAsked is the conversation before any change of form, and search finds the form.
	asAsked forms.Request
	search  *forms.Search
}

func (c *call) request(url string, body []string) request {
	return request{url: url, dialect: c.out.Dialect, header: c.header, body: body}
}

// attempt samples once, and fills the result if that succeeds. Any error is a *fault.
func (c *call) attempt(ctx context.Context) error {
	if c.engine == nil {
		reply, err := c.complete(ctx, c.out, nil)
		c.result.Reply = reply
		return err
	}
	if c.begun != nil {
		if done, err := c.goOn(ctx); done || err != nil {
			return err
		}
	}
	got, err := c.sampleTokens(ctx)
	if err != nil {
		return err
	}
	c.record(ctx, got, c.result)
	return nil
}

// complete posts out to its dialect's route. The token fields go to got, unless that is nil.
func (c *call) complete(ctx context.Context, out *dialect.Outbound, got *capture) (reply *dialect.Reply, err error) {
	stream := c.cfg.Stream && (c.engine == nil || c.engine.streams)
	if got != nil {
		out.Take = got.take
	}
	err = c.send(ctx, c.request(c.server.url(out, stream), out.Body(stream)), func(resp *http.Response) (err error) {
		// Servers do not all answer in the form that they were asked for.
		kind := resp.Header.Get("Content-Type")
		if strings.HasPrefix(kind, "text/event-stream") || stream && !strings.HasPrefix(kind, "application/json") {
			if reply, err = out.ReadStream(resp.Body); err == nil {
				drain(resp)
			}
		} else {
			err = got.readBody(resp, func(body []byte) (err error) {
				reply, err = out.ReadReply(body)
				return err
			})
		}
		if err != nil {
			return err
		}
		reply.FinishReason, err = c.meaningOf(reply.FinishReason, len(reply.Message.ToolCalls))
		return err
	})
	if err == nil {
		err = c.checkFinish(ctx, reply, got)
	}
	if err != nil {
		return nil, withBeginning(err, got, reply)
	}
	return reply, nil
}
