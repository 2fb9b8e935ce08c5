package upstream

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/interpose/interpose/internal/dialect"
)

const (
	maxBackoff = 30 * time.Second
	// A server that asks for a longer wait than this is not waited for.
	maxRetryAfter = 2 * time.Minute
	// maxClamps bounds the requests that are spent on finding how many tokens fit.
	maxClamps = 8
	// maxUpdates bounds the weight updates and aborts that one call outlasts without using a retry.
	maxUpdates = 50
	// maxRetriesKept bounds [Result.Retries].
	maxRetriesKept = 20
)

// tries counts what a call has spent on each kind of failure.
type tries struct {
	all, retries, clamps, updates, moves int
	// began is when the latest was dispatched, and previous is the fault of the one before.
	began    time.Time
	previous *fault
	// refused is the fault that started a search for another form.
	refused *fault
	// avoid is a server that the next should not go to.
	avoid *server
}

// recover gets ready for another try after f, or returns the error of the call.
func (c *call) recover(ctx context.Context, f *fault) error {
	t := &c.tries
	repeated := t.previous != nil && t.previous.text == f.text
	t.previous = f
	mayBeAborted := (f.passing || f.ofSample) && f.status != http.StatusGatewayTimeout
	switch {
	case t.clamps < maxClamps && c.clamp(c.out, f):
		t.clamps++
		return nil
	case c.nameOnlyModel(ctx, f):
		return nil
	case t.updates < maxUpdates && c.keepBeginning(ctx, f):
		t.updates++
		f.text += fmt.Sprintf("; the reply goes on from its %d tokens", len(c.sampledBefore()))
		c.watcher.Heard()
		c.noteRetry(f)
		return nil
	case mayBeAborted && c.gate.updatedSince(c.ticket) && t.updates < maxUpdates:
		t.updates++ // aborting and restarting are how engines take new weights
		c.noteRetry(f)
		return nil
	case f.aborted && c.begun != nil && t.updates < maxUpdates:
		t.updates++ // while the weights load, each further stretch may be aborted before its first token
		c.noteRetry(f)
		sleep(ctx, c.backoff(min(t.updates, 3)))
		return ctx.Err()
	}

	// A 500 may be a refusal too, which shows when it comes again.
	lasting := !f.passing || f.ofSample || repeated || c.search.Begun() || t.retries == c.cfg.Retries
	if f.mayRefuseForm() && lasting {
		if !c.search.Begun() {
			t.refused = f
		}
		if c.tryNextForm(f) {
			c.noteRetry(f)
			return nil
		}
		if !f.ofSample {
			f = t.refused // the others are about forms of our own making
		}
	}

	switch {
	case f.ofSample:
		return c.discard(f)
	case !f.passing:
		return c.public(f)
	case f.down && c.markDown(c.server) && t.moves < len(c.servers):
		t.moves++
		c.watcher.Failed(c.noteRetry(f))
		return nil
	case t.retries == c.cfg.Retries || f.retryAfter > maxRetryAfter:
		if t.all > 1 {
			f.text = fmt.Sprintf("after %d tries: %s", t.all, f.text)
		}
		failure := c.public(f)
		c.watcher.Failed(failure.Message)
		return failure
	}
	c.watcher.Failed(c.noteRetry(f))
	c.log.Warn().Str("rollout", c.rollout).Err(c.public(f)).Msg("model call will be retried")
	if !sleep(ctx, max(f.retryAfter, c.backoff(t.retries))) {
		return ctx.Err()
	}
	t.retries++
	if t.retries > 1 { // one fault is not worth the loss of the prefix cache; a second is
		t.avoid = c.server
	}
	return nil
}

// noteRetry records why a try is followed by another, and returns that text.
func (c *call) noteRetry(f *fault) string {
	message := c.public(f).Message
	if len(c.result.Retries) < maxRetriesKept {
		c.result.Retries = append(c.result.Retries, message)
	}
	return message
}

// discard records a sample that the server could not parse. The model is asked again
// at once, as often as after a fault of the server, and then the call fails.
func (c *call) discard(f *fault) error {
	c.watcher.Heard()
	message := c.public(f).Message
	if len(c.result.Discarded) == c.cfg.Retries {
		return &dialect.Error{Kind: dialect.Unparsable, Message: message}
	}
	c.result.Discarded = append(c.result.Discarded, Discarded{c.tries.began, time.Now(), message})
	return nil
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
