package upstream

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// splicer is an engine's way to render a chat request, and to sample from token ids.
type splicer interface {
	// render returns the prompt that the engine makes of out.
	render(ctx context.Context, c *call, out *dialect.Outbound) (*rendered, error)
	// sample answers c.out, which gave r, from these ids in place of r's.
	sample(ctx context.Context, c *call, r *rendered, ids []int32) (*capture, error)
	// finishIfEnded reports whether next.begun is a whole reply after all, and then leaves it as one.
	// next is the call that would go on from it.
	finishIfEnded(ctx context.Context, next *call) (bool, error)
}

type rendered struct {
	ids []int32
	// rest is what else the engine made of the request.
	rest rawjson.Object
}

// sampleSpliced samples from the ids that the engine has already seen and
// sampled, followed by those of the new messages. If it returns neither a
// capture nor an error, the request is to be sent as it is: either for the
// reason given, or because that comes to the same ids.
func (c *call) sampleSpliced(ctx context.Context) (got *capture, reason string, err error) {
	if reason := c.cannotSplice(); reason != "" {
		return nil, reason, nil
	}
	got, reason, err = c.splice(ctx)
	if f := asFault(err); f != nil && !f.passing && !f.ofSample && !f.asksTooMuch() {
		// A spliced prompt keeps old reasoning, so it can overflow where a fresh one fits.
		if f.overflow() != nil {
			return nil, "the spliced prompt does not fit the context", nil //nolint:nilerr // the request goes on, unspliced
		}
		return nil, c.public(f).Message, nil
	}
	return got, reason, err
}

func (c *call) cannotSplice() string {
	switch p := c.prior; {
	case !p.closed:
		return "the turn before has no end token"
	case len(c.out.Messages) < p.messages+2:
		return "no message follows the turn before"
	case contextHash(c.out, p.messages) != p.context:
		return "the tools, the settings or earlier messages changed"
	case c.regrouped(p.messages):
		return "the server wants the turn before in another form"
	}
	return c.cannotSampleFromIDs()
}

func (c *call) cannotSampleFromIDs() string {
	hasParts := func(message string) bool { return strings.Contains(message, `"content":[`) }
	switch {
	case !rawjson.Value(c.out.Settings["stop"]).IsEmpty():
		return "the request has stop strings"
	case slices.ContainsFunc(c.out.Messages, hasParts):
		return "the conversation is not only text"
	}
	return ""
}

func (c *call) splice(ctx context.Context) (got *capture, reason string, err error) {
	whole, err := c.engine.splicer.render(ctx, c, c.out)
	if err != nil {
		return nil, "", err
	}
	seen := c.prior.ids()
	switch equal := commonPrefix(whole.ids, seen); {
	case equal == len(seen):
		return nil, "", nil
	case c.prior.restored && equal < c.prior.opening():
		return nil, "the recorded ids are from another tokenizer or template", nil
	}
	added, err := c.addedIDs(ctx, whole.ids, seen[len(seen)-1])
	if added == nil {
		return nil, "the template does not show where the turn before ends", err
	}
	got, err = c.engine.splicer.sample(ctx, c, whole, append(seen, added...))
	return got, "", err
}

// opening returns how many ids the same tokenizer and template would make again:
// the conversation's first prompt, less what may be its generation prompt.
func (p *Prefix) opening() int {
	for p.parent != nil {
		p = p.parent
	}
	return max(len(p.tokens.Prompt)-16, len(p.tokens.Prompt)/2)
}

// addedIDs returns what follows the last sampled turn in whole, the rendering of
// the whole request, or nil if that cannot be told. end is the token with which
// the model ended that turn.
//
// Counting end tokens would not do: a model or a tool can write one as text,
// and a template may strip that text or not. So the new messages are rendered
// again after a stand-in for the turn, which holds no text of either. That
// rendering starts to agree with whole somewhere after the stand-in's own
// text, and a third one shows where the first new message's text begins. The
// turn's end token is between these two places, or else there is doubt.
func (c *call) addedIDs(ctx context.Context, whole []int32, end int32) ([]int32, error) {
	var turn, first trace.Message
	messages, at := c.out.Messages, c.prior.messages
	if json.Unmarshal([]byte(messages[at]), &turn) != nil || json.Unmarshal([]byte(messages[at+1]), &first) != nil ||
		turn.Role != trace.Assistant || first.Role == trace.Assistant {
		return nil, nil //nolint:nilerr // a reason not to splice, and no fault
	}
	mark := "x" + strings.ToLower(rand.Text()[:12])
	standIn := trace.Message{Role: trace.Assistant, Content: trace.Text(mark), ToolCalls: turn.ToolCalls}
	for i := range standIn.ToolCalls {
		standIn.ToolCalls[i].Arguments = `{"x":"` + mark + `"}`
	}
	short := *c.out
	short.Messages = nil
	if strings.HasPrefix(messages[0], `{"role":"system"`) { // it can switch a template's mode
		short.Messages = messages[:1]
	}
	short.Messages = slices.Concat(short.Messages, []string{`{"role":"user","content":"x"}`, dialect.Wire(&standIn, false)}, messages[at+1:])
	same, err := c.engine.splicer.render(ctx, c, &short)
	if err != nil {
		return nil, err
	}
	first.Content = trace.Text(mark)
	short.Messages[len(short.Messages)-len(messages[at+1:])] = dialect.Wire(&first, false)
	other, err := c.engine.splicer.render(ctx, c, &short)
	if err != nil {
		return nil, err
	}

	ids := same.ids
	from, to := len(ids)-commonSuffix(ids, whole), commonPrefix(ids, other.ids)
	if from >= to || to == len(ids) {
		return nil, nil
	}
	if i := slices.Index(ids[from:to], end); i >= 0 {
		return ids[from+i+1:], nil
	}
	return nil, nil
}

func commonPrefix(a, b []int32) (n int) {
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return n
}

func commonSuffix(a, b []int32) (n int) {
	for n < min(len(a), len(b)) && a[len(a)-1-n] == b[len(b)-1-n] {
		n++
	}
	return n
}

// unseenByTemplates lists the settings that are known to leave the prompt alone.
var unseenByTemplates = append([]string{
	"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "min_tokens",
	"frequency_penalty", "presence_penalty", "repetition_penalty",
	"user", "metadata", "priority", "request_id", "rid", "prompt_cache_key", "return_weight_versions",
}, maxTokensNames...)

// contextHash covers all that decides how the first messages of out are rendered.
func contextHash(out *dialect.Outbound, messages int) xxh3.Uint128 {
	h := xxh3.NewSeed(hashSeed)
	// A hash takes whatever it is given.
	write := func(s string) { _, _ = h.WriteString(s); _, _ = h.WriteString("\x00") }
	write(out.Model)
	if !rawjson.Value(out.Tools).IsEmpty() {
		_, _ = h.Write(out.Tools)
	}
	for _, name := range slices.Sorted(maps.Keys(out.Settings)) {
		if !slices.Contains(unseenByTemplates, name) {
			write(name)
			write(string(out.Settings[name]))
		}
	}
	for _, m := range out.Messages[:messages] {
		write(m)
	}
	return h.Sum128()
}

// renderAt posts out to a route that answers with its prompt's ids in field.
func (c *call) renderAt(ctx context.Context, url string, out *dialect.Outbound, field string) (*rendered, error) {
	r := &rendered{}
	err := c.fetchJSON(ctx, c.request(url, out.Body(false)), func(v rawjson.Value) (err error) {
		reply := v.Object()
		if r.ids, err = parseIDs(reply.Get(field)); err != nil {
			return &fault{text: "the reply has no " + field}
		}
		r.rest = reply.Without(field).Value().Object() // a copy
		return nil
	})
	return r, err
}
