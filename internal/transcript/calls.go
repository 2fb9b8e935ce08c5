package transcript

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

var outcomes = map[trace.Outcome]string{
	trace.Pending: "pending", trace.Answered: "answered, not run", trace.NotRun: "not run", trace.Unknown: "no result came",
}

// call prints a call that node holds, or a nested one if node is -1.
func (p *printer) call(call trace.ToolCall, node int) {
	entry := p.calls[call.ID]
	if entry.Node != nil && *entry.Node != node {
		entry = trace.LedgerEntry{} // a copy: the story is told where the call was made
	}
	title := []string{p.say(cyan, "  → %s", p.clip(call.Name)), p.say(dim, "  %s", p.clip(call.ID))}
	if outcome := outcomes[entry.Outcome]; outcome != "" {
		title = append(title, p.say(yellow, "  %s", outcome))
	}
	p.line(title...)
	p.text("    ", plain, arguments(call.Name, call.Arguments))
	if entry.ExecutedArguments != "" {
		p.line(p.say(yellow, "    ◆ changed by an interceptor to"))
		p.text("      ", plain, arguments(call.Name, entry.ExecutedArguments))
	}
	p.interventions("    ", place{-1, call.ID, false})
	var effects []string
	for _, path := range entry.Touched {
		effects = append(effects, fmt.Sprintf("touched %q", path))
	}
	for _, change := range entry.Changes {
		effects = append(effects, fmt.Sprintf("%s %q", change.Kind, change.Path))
	}
	if count := p.together[call.ID]; count > 0 && effects != nil {
		effects = slices.Insert(effects, 0, fmt.Sprintf("by %d calls together:", count))
	}
	p.text("    ", dim, strings.Join(effects, "\n"))
	if result := entry.Result; result != nil {
		p.line(p.say(cyan, "    result"))
		p.content("      ", plain, result.Message.Content)
		p.original("    ", result.Original)
		p.interventions("    ", place{-1, call.ID, true})
	}
}

func (p *printer) interventions(indent string, at place) {
	for _, r := range p.receipts[at] {
		s, text := yellow, fmt.Sprintf("◆ %s: %s (%s)", r.Interceptor, r.Decision, r.Event)
		if r.Decision == "terminate" || r.Decision == "error" {
			s = red
		}
		p.line(indent, p.say(s, "%s", text))
		if a := r.Approval; a != nil {
			p.text(indent+"  ", plain, a.Question+" (answer: "+a.Answer+")")
		}
		p.text(indent+"  ", plain, pairs(r.Rewards))
		if r.Mask != "" {
			p.text(indent+"  ", plain, "masked: "+r.Mask)
		}
		p.text(indent+"  ", plain, r.Reason)
		p.text(indent+"  ", plain, r.Error)
		for _, m := range r.Dropped {
			p.line(indent, p.say(yellow, "◆ dropped this %s message", m.Role))
			p.content(indent+"  ", dim, m.Content)
		}
	}
	delete(p.receipts, at)
}

// leftovers prints what has no node to stand beside.
func (p *printer) leftovers() {
	nested := slices.DeleteFunc(slices.Clone(p.trace.ToolCalls), func(c trace.LedgerEntry) bool { return c.Node != nil })
	if len(nested) > 0 {
		p.heading("calls that only the harness reported")
	}
	for _, call := range nested {
		p.call(trace.ToolCall{ID: call.ID, Name: call.Name, Arguments: call.Arguments}, -1)
	}
	if len(p.receipts) > 0 {
		p.heading("other interventions")
	}
	for _, r := range p.trace.Receipts {
		p.interventions("  ", placeOf(r))
	}
	for _, call := range p.trace.ModelCalls {
		if call.Error != "" {
			p.line()
			p.line(p.say(red, "model call failed"), p.say(dim, "  %s", call.Started.Local().Format(time.TimeOnly)))
			p.text("  ", plain, call.Error)
		}
	}
}

// arguments lays a call's arguments out for reading, and leaves none of them out.
func arguments(tool, raw string) string {
	args := dialect.Arguments(raw)
	if len(args) == 0 || repeatsName(raw) {
		return raw
	}
	if command := agent.Command(tool, raw); command != "" && len(args) == 1 {
		return "$ " + command
	}
	var lines []string
	for _, name := range slices.Sorted(maps.Keys(args)) {
		text, ok := args[name].(string)
		if !ok {
			encoded, _ := json.Marshal(args[name]) // it was JSON a moment ago
			text = string(encoded)
		}
		if strings.Contains(text, "\n") {
			text = strings.ReplaceAll("\n"+strings.TrimSuffix(text, "\n"), "\n", "\n  ")
		}
		lines = append(lines, name+": "+text)
	}
	return strings.Join(lines, "\n")
}

// repeatsName reports whether an object in raw has a name twice, of which
// parsing would keep only one. raw must be JSON.
func repeatsName(raw string) bool {
	parsed, _ := json.Marshal(dialect.Arguments(raw)) // it was JSON a moment ago
	return countTokens(raw) != countTokens(string(parsed))
}
