package agent

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// declarable lists the branches that a request can say it belongs to.
var declarable = []trace.Branch{trace.Main, trace.Subagent, trace.Compaction, trace.Side}

// Label returns what a request says of itself. Our own headers come first, then
// the agent's, then the wording of its prompt.
func (p *Profile) Label(h http.Header, req *dialect.Request) (conversation.Label, *dialect.Error) {
	declared := trace.Branch(h.Get("X-Interpose-Branch"))
	if declared != "" && !slices.Contains(declarable, declared) {
		const header = "x-interpose-branch"
		return conversation.Label{}, &dialect.Error{
			Kind: dialect.Invalid, Param: header, Message: header + ": this header must be main, subagent, compaction or side",
		}
	}
	var own conversation.Label
	if p.label != nil {
		own = p.label(h)
	}
	label := conversation.Label{Declared: cmp.Or(declared, own.Declared)}
	label.Agent = fmt.Sprintf("%.80s", cmp.Or(h.Get("X-Interpose-Agent"), own.Agent))
	if label.Declared == "" && p.asksForSummary(req) {
		label.Declared = trace.Compaction
	}
	return label, nil
}

// asksForSummary looks at the request's last message, and at its system prompt if
// it offers no tools.
func (p *Profile) asksForSummary(req *dialect.Request) bool {
	if req.Tools == nil && req.Items[0].Role == trace.System && p.opensLikeSummaryPrompt(req.Message(0)) {
		return true
	}
	for i, item := range slices.Backward(req.Items) {
		if item.Role != trace.System {
			return item.Role == trace.User && p.opensLikeSummaryPrompt(req.Message(i))
		}
	}
	return false
}

// opensLikeSummaryPrompt looks only at how each part begins, so that a prompt
// which quotes those words is not taken for one.
func (p *Profile) opensLikeSummaryPrompt(m trace.Message) bool {
	for _, part := range m.Content {
		opens := func(opening string) bool { return strings.HasPrefix(strings.TrimSpace(part.Text), opening) }
		if slices.ContainsFunc(knownSummaryPrompts, opens) || slices.ContainsFunc(p.summaryPrompts, opens) {
			return true
		}
	}
	return false
}
