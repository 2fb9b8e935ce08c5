// Package transcript prints a trace for a person at a terminal.
//
// Nothing in a trace is trusted. All of it is escaped, and every line of a
// message stands behind a bar, so that it cannot pass for a line of ours.
package transcript

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// Options says how to print.
type Options struct {
	Color bool
	// Full prints long texts whole.
	Full bool
}

// Unless Options.Full is set, a text is cut to this many lines from each end,
// and each line to this many characters.
const (
	edgeLines = 12
	lineWidth = 500
)

// A style is the parameter of an ANSI colour sequence.
type style string

const (
	plain  style = ""
	bold   style = "1"
	dim    style = "2"
	red    style = "1;31"
	green  style = "1;32"
	yellow style = "1;33"
	blue   style = "1;34"
	cyan   style = "36"
)

var (
	roleStyles   = map[trace.Role]style{trace.System: bold, trace.User: blue, trace.Assistant: green, trace.Tool: cyan}
	statusStyles = map[trace.Status]style{trace.Completed: green, trace.Failed: red, trace.Open: blue}
)

type printer struct {
	Options
	out      *bufio.Writer
	trace    *trace.Trace
	calls    map[string]trace.LedgerEntry
	inText   map[int][]trace.ToolCall
	sampling map[int]trace.ModelCall
	turns    map[int]int
	// receipts holds the interventions that are yet to be printed.
	receipts map[place][]trace.Receipt
	clipped  bool
}

// place is where in the transcript a receipt belongs.
type place struct {
	node   int // or -1
	call   string
	result bool
}

// Write prints a labelled trace: its summary, and then its branches, main first.
func Write(w io.Writer, t *trace.Trace, opts Options) error {
	p := &printer{
		Options: opts, out: bufio.NewWriter(w), trace: t, calls: map[string]trace.LedgerEntry{},
		sampling: map[int]trace.ModelCall{}, turns: map[int]int{}, receipts: map[place][]trace.Receipt{},
		inText: conversation.CallsInText(t),
	}
	for _, call := range t.ToolCalls {
		p.calls[call.ID] = call
	}
	for _, call := range t.ModelCalls {
		if call.Node != nil {
			p.sampling[*call.Node] = call
		}
	}
	// Turns are numbered as "fork --turn" counts them.
	for i, id := range t.Replies() {
		p.turns[id] = i + 1
	}
	for _, r := range t.Receipts {
		if r.Decision != "allow" {
			p.receipts[placeOf(r)] = append(p.receipts[placeOf(r)], r)
		}
	}

	p.summary()
	runs := stretches(t)
	for _, run := range runs {
		if len(runs) > 1 || run[0].Branch != trace.Main {
			p.branchHeading(run[0])
		}
		for _, n := range run {
			p.node(n)
		}
	}
	p.leftovers()
	p.line()
	p.line(p.outcome()...)
	if p.clipped {
		p.line(p.say(dim, "Long texts are shortened; --full prints them whole."))
	}
	return p.out.Flush()
}

func placeOf(r trace.Receipt) place {
	switch {
	case r.ToolCallID != "":
		return place{-1, r.ToolCallID, r.Event == "on_tool_result"}
	case r.Node != nil:
		return place{node: *r.Node}
	}
	return place{node: -1}
}

// stretches cuts the graph into runs of nodes that read as one conversation. A
// replaced reply stands just before the one that took its place.
func stretches(t *trace.Trace) (runs [][]trace.Node) {
	tips := map[int]int{} // the node that ends a run, and that run
	replaced := map[int]bool{}
	for _, n := range t.Nodes {
		if n.Replaces != nil {
			replaced[*n.Replaces] = true
		}
	}
	for _, n := range t.Nodes {
		if replaced[n.ID] {
			continue
		}
		run := len(runs)
		if n.Parent != nil && t.Nodes[*n.Parent].Branch == n.Branch {
			if tip, ok := tips[*n.Parent]; ok {
				run = tip
				delete(tips, *n.Parent)
			}
		}
		if tips[n.ID] = run; run == len(runs) {
			runs = append(runs, nil)
		}
		runs[run] = append(runs[run], n)
	}
	aside := func(run []trace.Node) int {
		return slices.Index([]trace.Branch{trace.Subagent, trace.Side, trace.Abandoned}, run[0].Branch)
	}
	slices.SortStableFunc(runs, func(a, b []trace.Node) int { return aside(a) - aside(b) })
	return runs
}

// say is the only way from a trace's text to the output.
func (p *printer) say(s style, format string, args ...any) string {
	text := Escape(fmt.Sprintf(format, args...))
	if !p.Color || s == plain || text == "" {
		return text
	}
	return "\x1b[" + string(s) + "m" + text + "\x1b[0m"
}

func (p *printer) line(parts ...string) {
	// A bufio.Writer keeps its first error for Flush.
	_, _ = p.out.WriteString(strings.Join(parts, "") + "\n")
}

func (p *printer) clip(s string) string {
	if p.Full {
		return s
	}
	short := Clip(s, lineWidth)
	p.clipped = p.clipped || len(short) != len(s)
	return short
}

func (p *printer) text(indent string, s style, text string) {
	if text == "" {
		return
	}
	lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
	hidden := len(lines) - 2*edgeLines
	for i, line := range lines {
		switch {
		case p.Full || hidden < 3 || i < edgeLines || i >= edgeLines+hidden:
			line = strings.ReplaceAll(strings.TrimSuffix(line, "\r"), "\t", "    ")
			p.line(indent, p.say(dim, "│ "), p.say(s, "%s", p.clip(line)))
		case i == edgeLines:
			p.clipped = true
			p.line(indent, p.say(dim, "┆ %d more lines", hidden))
		}
	}
}

func (p *printer) summary() {
	t := p.trace
	field := func(name, value string) {
		if value != "" {
			p.line(p.say(dim, "%-9s", name), p.say(plain, "%s", p.clip(value)))
		}
	}
	p.line(p.say(dim, "rollout  "), p.say(bold, "%s", t.ID))
	p.line(append([]string{p.say(dim, "status   ")}, p.outcome()...)...)
	field("task", t.TaskID)
	field("run", t.Run)
	field("group", t.Group)
	if t.ForkedFrom != nil {
		field("fork of", fmt.Sprintf("%s at turn %d", t.ForkedFrom.ID, t.ForkedFrom.Turn))
	}
	field("harness", t.Harness)
	model := t.Model
	if t.ModelVersion != "" {
		model = strings.TrimSpace(model + " (version " + t.ModelVersion + ")")
	}
	field("model", model)
	when := t.Started.Local().Format(time.DateTime)
	if t.Sealed {
		when += ", took " + Duration(t.Ended.Sub(t.Started))
	}
	field("started", when)
	field("turns", fmt.Sprintf("%d sampled, with %d tokens in and %d out", t.Turns, t.Usage.PromptTokens, t.Usage.CompletionTokens))
	field("scores", pairs(t.Scores))
	field("faults", pairs(t.ScoreErrors))
	field("metrics", pairs(t.Metrics))
	field("acted", pairs(t.Interventions))
	for _, name := range slices.Sorted(maps.Keys(t.ScoreNotes)) {
		field("note of", name)
		p.text("  ", plain, t.ScoreNotes[name])
	}
}

func (p *printer) outcome() []string {
	t := p.trace
	parts := []string{p.say(cmp.Or(statusStyles[t.Status], yellow), "%s", Status(t.Summary))}
	if t.Reward == nil {
		parts = append(parts, p.say(plain, ", no reward"))
	} else {
		parts = append(parts, p.say(plain, ", reward "), p.say(bold, "%g", *t.Reward))
	}
	if t.Reason != "" {
		parts = append(parts, p.say(plain, ": %s", p.clip(t.Reason)))
	}
	return parts
}

// Status returns a rollout's status with the cause of a failure.
func Status(s trace.Summary) string {
	if s.Cause != "" {
		return fmt.Sprintf("%s (%s)", s.Status, s.Cause)
	}
	return string(s.Status)
}

// Duration returns d to a precision that suits its size.
func Duration(d time.Duration) string {
	switch {
	case d >= time.Minute:
		d = d.Round(time.Second)
	case d >= time.Second:
		d = d.Round(time.Second / 10)
	case d >= time.Millisecond:
		d = d.Round(time.Millisecond)
	}
	return d.Round(time.Microsecond).String()
}

func pairs[V any](m map[string]V) string {
	var all []string
	for _, name := range slices.Sorted(maps.Keys(m)) {
		all = append(all, fmt.Sprintf("%s=%v", name, m[name]))
	}
	return strings.Join(all, "  ")
}

func (p *printer) branchHeading(first trace.Node) {
	title := string(first.Branch) + " branch"
	if first.Parent != nil {
		title += fmt.Sprintf(", after #%d", *first.Parent)
	}
	if first.Fork != "" {
		title += " (" + first.Fork + ")"
	}
	p.heading(title)
}

func (p *printer) heading(title string) {
	p.line()
	p.line(p.say(bold, "── %s %s", title, strings.Repeat("─", max(2, 60-len(title)))))
}

func (p *printer) node(n trace.Node) {
	if n.Replaces != nil && *n.Replaces < n.ID {
		p.node(p.trace.Nodes[*n.Replaces])
	}
	m := n.Message
	title := []string{p.say(roleStyles[m.Role], "%s", m.Role), p.say(dim, "  %s", strings.Join(p.details(n), " · "))}
	if mark := mark(n); mark != "" {
		title = append(title, p.say(yellow, "  ◆ %s", mark))
	}
	p.line()
	p.line(title...)
	if m.Reasoning != "" {
		p.line(p.say(dim, "  reasoning"))
		p.text("    ", dim, m.Reasoning)
	}
	p.content("  ", plain, m.Content)
	for _, call := range slices.Concat(m.ToolCalls, p.inText[n.ID]) {
		p.call(call, n.ID)
	}
	p.original("  ", n.Original)
	if m.Role == trace.Tool {
		p.interventions("  ", place{-1, m.ToolCallID, true})
	}
	p.interventions("  ", place{node: n.ID})
}

func (p *printer) details(n trace.Node) []string {
	details := []string{fmt.Sprintf("#%d", n.ID)}
	add := func(applies bool, format string, args ...any) {
		if applies {
			details = append(details, p.clip(fmt.Sprintf(format, args...)))
		}
	}
	call, called := p.sampling[n.ID]
	add(p.turns[n.ID] > 0, "turn %d", p.turns[n.ID])
	add(call.Usage.CompletionTokens > 0, "%d tokens", call.Usage.CompletionTokens)
	add(called, "%s", Duration(call.Ended.Sub(call.Started)))
	add(call.FinishReason == "length", "cut at the token limit")
	add(call.Untrainable != "", "untrainable: %s", call.Untrainable)
	add(n.Hidden && !n.Served, "hidden from the harness")
	add(n.Message.ToolCallID != "", "%s", n.Message.ToolCallID)
	add(n.Message.IsError, "error")
	if n.CopyOf != nil {
		add(true, "copy of #%d", *n.CopyOf)
	} else {
		add(n.Message.Role == trace.Assistant && !n.Sampled && n.Origin != trace.FromInterceptor, "not sampled here")
	}
	return details
}

func mark(n trace.Node) string {
	switch {
	case n.Branch == trace.Replaced:
		return "replaced, never delivered"
	case n.Replaces != nil:
		return fmt.Sprintf("written by an interceptor in place of #%d", *n.Replaces)
	case n.Original != nil:
		return "rewritten by an interceptor"
	case n.Origin == trace.FromInterceptor:
		return "written by an interceptor"
	case n.Origin == trace.FromEnvironment:
		return "from the environment"
	}
	return ""
}

func (p *printer) content(indent string, s style, c trace.Content) {
	for _, part := range c {
		switch {
		case part.IsText():
			p.text(indent, s, part.Text)
		case part.ImageURL != "":
			p.line(indent, p.say(dim, "image %s", Clip(part.ImageURL, 60)))
		default:
			p.line(indent, p.say(dim, "attachment %s", Clip(string(part.Opaque), 60)))
		}
	}
}

func (p *printer) original(indent string, m *trace.Message) {
	if m != nil {
		p.line(indent, p.say(yellow, "◆ the original, which the model did not see"))
		p.content(indent+"  ", dim, m.Content)
	}
}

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

func countTokens(text string) (n int) {
	dec := json.NewDecoder(strings.NewReader(text))
	dec.UseNumber()
	for _, err := dec.Token(); err == nil; _, err = dec.Token() {
		n++
	}
	return n
}
