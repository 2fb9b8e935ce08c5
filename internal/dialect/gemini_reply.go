package dialect

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/interpose/interpose/internal/sse"
	"github.com/interpose/interpose/trace"
)

// filterReasons are those with which Gemini ends a reply that it will not give.
var filterReasons = []string{
	"SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION",
	"MODEL_ARMOR",
}

// refusalIn returns the error that a reply, or a piece of one, reports.
func refusalIn(v value) error {
	if failure := v.Get("error"); !isBlank(failure) {
		return reported(failure)
	}
	if reason := v.Get("promptFeedback").Get("blockReason").Text(); reason != "" {
		return &Error{Kind: Upstream, Status: http.StatusBadRequest, Message: "the prompt was blocked: " + clip(reason)}
	}
	return nil
}

func (gemini) readReply(_ *Outbound, v value) (*Reply, error) {
	if err := refusalIn(v); err != nil {
		return nil, err
	}
	o := v.Compact().Object()
	candidates := o.Get("candidates").List()
	if len(candidates) != 1 {
		return nil, fmt.Errorf("the reply is malformed: it has %d candidates, and must have one", len(candidates))
	}
	var d decoder
	candidate := d.object(candidates[0], "")
	parts := d.list(candidate.Get("content").Get("parts"), ".parts") // none, if thinking took all the tokens
	usage := o.Get("usageMetadata").Object()
	thoughts := usage.Get("thoughtsTokenCount").Int()
	reply := &Reply{
		Message: readModelParts(&d, parts),
		Usage: trace.Usage{
			PromptTokens:     usage.Get("promptTokenCount").Int(),
			CompletionTokens: usage.Get("candidatesTokenCount").Int() + thoughts,
			CachedTokens:     usage.Get("cachedContentTokenCount").Int(),
			ReasoningTokens:  thoughts,
		},
		envelope: o.Without("candidates", "modelVersion", "responseId", "error"),
		choice:   candidate.Without("content", "index"),
	}
	switch reason := candidate.Get("finishReason").Text(); {
	case reason == "STOP":
	case reason == "MAX_TOKENS":
		reply.FinishReason = "length"
	case slices.Contains(filterReasons, reason):
		reply.FinishReason = "content_filter"
	default:
		reply.FinishReason = reason
	}
	reply.Message.ProviderState = json.RawMessage(build(Gemini.Name(), build("parts", parts)))
	return reply, d.garbled("candidates[0].content")
}

// readStream reads to the end, because no event says that it is the last.
func (g gemini) readStream(o *Outbound, events *sse.Reader) (*Reply, error) {
	var reply, candidate merged
	var parts []value
	finished := false
	for {
		event, err := nextEvent(events)
		if errors.Is(err, errCut) && finished {
			last := candidate.object().With("content", build("parts", joinPieces(parts)))
			return g.readReply(o, reply.object().With("candidates", []value{last.Value()}).Value())
		}
		if err == nil {
			err = refusalIn(event)
		}
		if err != nil {
			return nil, err
		}
		for key, v := range event.Members() {
			reply.set(key, v)
		}
		for _, piece := range event.Get("candidates").Elements() {
			for key, v := range piece.Members() {
				candidate.set(key, v)
			}
			parts = append(parts, piece.Get("content").Get("parts").Compact().List()...)
			finished = finished || !piece.Get("finishReason").IsEmpty()
			o.gotPiece()
		}
	}
}

// joinPieces makes one part of each run of text, and of each run of thoughts. A part
// with a signature has to go back as it came.
func joinPieces(parts []value) []value {
	isPlain := func(part value) bool {
		return part.Get("text").IsString() && len(part.Object().Without("text", "thought")) == 0
	}
	var joined []value
	for len(parts) > 0 {
		first := parts[0]
		var text []byte
		n := 0
		for n < len(parts) && isPlain(parts[n]) && parts[n].Get("thought").IsTrue() == first.Get("thought").IsTrue() {
			text = parts[n].Get("text").AppendText(text)
			n++
		}
		if n == 0 {
			joined = append(joined, first)
		} else if len(text) > 0 {
			joined = append(joined, first.With("text", string(text)))
		}
		parts = parts[max(n, 1):]
	}
	return joined
}

func (gemini) answer(r *Request, d delivery) []byte {
	r.given.note(r.place, d.ToolCalls)
	reason := cmp.Or(map[string]string{"length": "MAX_TOKENS", "content_filter": "SAFETY"}[d.reason], "STOP")
	if own := d.choice.Get("finishReason").Text(); reason == "SAFETY" && own != "" {
		reason = own
	}
	parts := modelParts(d, toHarness)
	thinking := fields(fields(r.settings.Get(generationConfig)).Get("thinkingConfig"))
	if !thinking.Get("includeThoughts").IsTrue() { // a client that has not asked may take them for the answer
		parts = slices.DeleteFunc(parts, func(part value) bool { return part.Get("thought").IsTrue() && !isCallPart(part) })
	}
	if len(parts) == 0 {
		parts = []value{build("text", "")}
	}
	candidate := underlay(object{}.With("content", build("role", "model", "parts", parts), "finishReason", reason, "index", 0), d.choice)
	usage := underlay(d.envelope.Get("usageMetadata").Object(), object{}.With(
		"promptTokenCount", d.usage.PromptTokens, "cachedContentTokenCount", d.usage.CachedTokens,
		"candidatesTokenCount", max(0, d.usage.CompletionTokens-d.usage.ReasoningTokens), "thoughtsTokenCount", d.usage.ReasoningTokens,
		"totalTokenCount", d.usage.PromptTokens+d.usage.CompletionTokens))
	reply := object{}.With("candidates", []value{candidate.Value()}, "usageMetadata", usage, "modelVersion", r.Model, "responseId", r.id)
	body := underlay(reply, d.envelope).Value()
	if !r.Stream {
		return body
	}
	return sse.Append(nil, "", body.Compact())
}

// keepAlive sends blank lines. Google's SDK for Python fails on a comment, and leaves
// a turn out of its history if one of the events was empty.
func (gemini) keepAlive(*Request, bool) []byte { return []byte("\n\n") }

var statusNames = map[int]string{
	http.StatusUnauthorized: "UNAUTHENTICATED", http.StatusForbidden: "PERMISSION_DENIED", http.StatusNotFound: "NOT_FOUND",
	http.StatusGone: "FAILED_PRECONDITION", http.StatusTooManyRequests: "RESOURCE_EXHAUSTED", http.StatusGatewayTimeout: "DEADLINE_EXCEEDED",
}

func (gemini) errorBody(e *Error) value {
	name, message := "INVALID_ARGUMENT", e.Message
	if e.status() >= 500 {
		name = "UNAVAILABLE"
	}
	if e.Kind == Overflow { // in Google's words, which clients look for
		message = "The input token count exceeds the maximum number of tokens allowed: " + e.Message
		if e.Limit > 0 {
			message = fmt.Sprintf("The input token count (%d) exceeds the maximum number of tokens allowed (%d).", max(e.Tokens, e.Limit+1), e.Limit)
		}
	}
	return build("error", build("code", e.status(), "message", message, "status", cmp.Or(statusNames[e.status()], name)))
}

// streamError sends the error outside any event, which is where all of Google's SDKs look for it.
func (g gemini) streamError(_ *Request, e *Error) []byte { return append(g.errorBody(e), '\n') }
