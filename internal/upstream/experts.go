package upstream

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// An engine reports the expert routing of the whole sequence with each reply, unless it is
// given an offset. A turn needs only the positions from where its prompt leaves the turn
// before. Without splicing, that is known only from the reply, so the offset is a guess.
// It errs on the early side, since an offset past the prompt crashes vLLM up to 0.28.

// routed is what a [Prefix] knows of its routing.
type routed struct {
	// shape is that of one position. It is nil if the sequence has no routing.
	shape []int
	// The next prompt will start with the first stable ids if only tool results are
	// added. A user message may make a template drop the reasoning since the last
	// one, and then it will still start with the first settled ids.
	stable, settled int
}

// generationPrompt is more ids than a template puts after the last message.
const generationPrompt = 16

// routedOf describes the routing of the turn that was just sampled from this prompt.
func (c *call) routedOf(e *trace.Experts, prompt *block) routed {
	stable := prompt
	for stable != nil && stable.count() > prompt.count()-generationPrompt {
		stable = stable.prev
	}
	r := routed{shape: e.Shape, stable: stable.count(), settled: stable.count()}
	if c.extendsPrior() && c.addsOnlyResults() {
		r.settled = min(r.settled, c.prior.settled)
	}
	return r
}

// extendsPrior reports whether the request only adds messages to that of a turn with routing.
func (c *call) extendsPrior() bool {
	p := c.prior
	return p != nil && p.shape != nil && len(c.out.Messages) > p.messages && contextHash(c.out, p.messages) == p.context
}

func (c *call) addsOnlyResults() bool {
	isOther := func(message string) bool {
		return !strings.HasPrefix(message, `{"role":"tool"`) && !strings.HasPrefix(message, `{"role":"assistant"`)
	}
	return !slices.ContainsFunc(c.out.Messages[c.prior.messages:], isOther)
}

// likelyShared returns how many ids of the turn before the request's prompt can be expected to start with.
func (c *call) likelyShared() int {
	switch {
	case !c.extendsPrior():
		return 0
	case c.addsOnlyResults():
		return c.prior.stable
	}
	return c.prior.settled
}

// wantRoutingAfter prepares got for a reply whose first shared ids have their routing
// stored. If got.offset is not 0 afterwards, the engine is to be given that.
func (c *call) wantRoutingAfter(shared int, got *capture) {
	if c.prior == nil || c.prior.shape == nil {
		return
	}
	from := max(0, shared-1) // the turn before never read its last token
	if c.server.ignoresOffset.Load() {
		got.skip = from * product(c.prior.shape)
	} else {
		got.offset = from
	}
}

func product(shape []int) int {
	n := 1
	for _, size := range shape {
		n *= size
	}
	return n
}

// completeAfter is complete for a prompt that is thought to start with shared ids of the turn before.
func (c *call) completeAfter(ctx context.Context, out *dialect.Outbound, shared int, got *capture) (err error) {
	c.wantRoutingAfter(shared, got)
	if got.offset == 0 {
		got.reply, err = c.complete(ctx, out, got)
		return err
	}
	got.reply, err = c.complete(ctx, withSetting(out, c.engine.routingOffset, strconv.Itoa(got.offset)), got)
	if f := asFault(err); f == nil || !strings.Contains(f.text, c.engine.routingOffset) {
		return err
	}
	// Either the prompt is shorter than the offset, or the server refuses any.
	refused := got.offset
	got.offset = 0
	got.reply, err = c.complete(ctx, out, got)
	if err == nil && got.reply.Usage.PromptTokens > refused {
		c.server.ignoresOffset.Store(true)
	}
	return err
}

// withSetting returns a copy of out that has this setting too.
func withSetting(out *dialect.Outbound, name, value string) *dialect.Outbound {
	changed := *out
	changed.Settings = maps.Clone(out.Settings)
	changed.Settings[name] = json.RawMessage(value)
	return &changed
}

// siftFrom is the length of a reply from which its routing is taken out as it arrives. That
// is done at any length once a reply is known to have some, since it saves parsing it as JSON.
const siftFrom = 4 << 20

// readBody is [readWhole] for a reply that may have routing. got may be nil.
func (got *capture) readBody(resp *http.Response, read func(body []byte) error) error {
	if got == nil {
		return readWhole(resp, read)
	}
	long := int64(siftFrom)
	if got.offset+got.skip > 0 {
		long = 0
	}
	return readWholeOr(resp, long, read, func(text io.Reader, rest *bytes.Buffer) error {
		return siftRouting(text, rest, got.takeRouting)
	})
}

// takeRouting keeps the first that has anything: SGLang can give it in two places.
func (got *capture) takeRouting(text io.Reader) {
	if got.routing != nil {
		return
	}
	r := readRouting(text, got.skip)
	if r.err != nil || r.skipped+len(r.data) > 0 {
		got.routing = r
	}
}

// experts returns the routing that came, for a sequence with this many positions. known
// is the shape of the turn before, and routing of that shape is wanted only from the position from.
func (got *capture) experts(positions int, known []int, from int) (*trace.Experts, error) {
	r := got.routing
	if r.err != nil {
		return nil, r.err
	}
	numbers := r.count()
	e := &trace.Experts{Shape: r.shape}
	switch {
	case e.Shape != nil:
	case got.offset+got.skip > 0:
		e.Shape = known
	default:
		e.Shape = []int{numbers / positions}
	}
	entry := product(e.Shape)
	switch {
	case entry > 0 && numbers == positions*entry && r.skipped%entry == 0:
		e.Start, got.offsetIgnored = r.skipped/entry, r.skipped/entry < got.offset
	case entry > 0 && numbers == (positions-got.offset)*entry && r.skipped == 0:
		e.Start = got.offset
	default:
		return nil, fmt.Errorf("its %d numbers do not cover %d positions", numbers, positions)
	}
	unwanted := 0
	if slices.Equal(known, e.Shape) {
		unwanted = max(0, from-e.Start)
	}
	e.Start, e.Data = e.Start+unwanted, r.without(unwanted*entry)
	got.routing = nil
	return e, nil
}

// addedExperts returns the routing of the positions that a turn adds to the one before.
func (c *call) addedExperts(ctx context.Context, got *capture, t *trace.Tokens) (*trace.Experts, error) {
	var known []int
	if c.prior != nil {
		known = c.prior.shape
	}
	e, err := got.experts(t.Shared+len(t.Prompt)+len(t.Completion)-1, known, t.Shared-1)
	if err != nil {
		return nil, err
	}
	if got.offsetIgnored {
		c.server.ignoresOffset.Store(true)
	}
	shared := 0
	if slices.Equal(known, e.Shape) {
		shared = t.Shared
	}
	if e.Start > max(0, shared-1) {
		if e, err = c.withEarlierRouting(ctx, e, got.prompt, shared); err != nil {
			return nil, fmt.Errorf("the prompt changed earlier than was expected, and the engine was asked for the rest: %w", err)
		}
	}
	return e, nil
}

// withEarlierRouting returns e with the routing of the prompt from its shared ids on. The
// engine is sent that prompt again, which it has in its cache, for a reply of one token.
func (c *call) withEarlierRouting(ctx context.Context, e *trace.Experts, prompt *sequence, shared int) (*trace.Experts, error) {
	if c.gate.updatedSince(c.ticket) {
		return nil, errors.New("its weights are being updated")
	}
	out := withSetting(c.out, "max_tokens", "1")
	lowerMaxTokens(out, 1)
	delete(out.Settings, "min_tokens")
	again := c.newCapture()
	if err := c.completeAfter(ctx, out, shared, again); err != nil {
		return nil, c.public(asFault(err))
	}
	positions := prompt.last.count()
	samePrompt := again.prompt != nil && again.prompt.shared == prompt.shared && slices.Equal(again.prompt.rest, prompt.rest)
	if !samePrompt || again.routing == nil || e.Start > positions {
		return nil, errors.New("it gave no routing for that prompt")
	}
	earlier, err := again.experts(positions+again.reply.Usage.CompletionTokens-1, e.Shape, shared-1)
	if err != nil {
		return nil, err
	}
	size := 2 * (e.Start - earlier.Start) * product(e.Shape)
	if !slices.Equal(earlier.Shape, e.Shape) || size < 0 || size > len(earlier.Data) {
		return nil, errors.New("it gave routing of another shape")
	}
	earlier.Data = append(earlier.Data[:size], e.Data...)
	return earlier, nil
}
