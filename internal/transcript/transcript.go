// Package transcript prints a trace for a person at a terminal.
//
// Nothing in a trace is trusted. All of it is escaped, and every line of a
// message stands behind a bar, so that it cannot pass for a line of ours.
package transcript

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/files"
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
	together map[string]int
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
		together: files.Together(t.Files),
		Options:  opts, out: bufio.NewWriter(w), trace: t, calls: map[string]trace.LedgerEntry{},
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

func countTokens(text string) (n int) {
	dec := json.NewDecoder(strings.NewReader(text))
	dec.UseNumber()
	for _, err := dec.Token(); err == nil; _, err = dec.Token() {
		n++
	}
	return n
}
