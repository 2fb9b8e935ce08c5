// Package export writes stored rollouts in the formats that trainers and
// scorers read. It holds one rollout in memory at a time.
package export

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// Format names a form of export.
type Format string

// The formats. All but Parquet and Tables are JSON Lines.
const (
	Trace     Format = "trace"
	Samples   Format = "samples"
	Parquet   Format = "parquet" // the rows of Samples
	Messages  Format = "messages"
	ATIF      Format = "atif"
	Verifiers Format = "verifiers"
	Tables    Format = "tables" // see [WriteTables]
)

// Formats lists every Format.
var Formats = []Format{Trace, Samples, Parquet, Messages, ATIF, Verifiers, Tables}

// Options says what to export, and how.
type Options struct {
	Format Format
	Filter storage.Filter
	// AllBranches includes the branches that the format leaves out by default.
	AllBranches bool
	// Advantages adds each rollout's advantage within its group to its rows.
	Advantages bool
	// TurnAdvantages adds the change in value across each turn, as the rollout's forks measure it.
	TurnAdvantages bool
}

// Report says what an export holds, and what it does not.
type Report struct {
	// Records counts the lines or rows written, and Rollouts those that gave any.
	Records, Rollouts int
	// Unreadable counts the rollouts that are missing because they are damaged.
	Unreadable int
	Notes      []Note
}

// Note counts the things that were left out, or need care, for one reason.
type Note struct {
	count            int
	unit, lead, rest string
	example          string // the first rollout concerned
}

// maxNotes bounds the report: some reasons come from the trace, and have numbers in them.
const maxNotes = 30

type exporter struct {
	Options
	store  *storage.Store
	report Report
	groups map[string]groupRewards
	trace  *trace.Trace // the one in hand
}

// Write exports the rollouts that opts.Filter selects. A rollout that is still
// open appears only as a Trace, unless the filter asks for it by ID or status.
func Write(ctx context.Context, w io.Writer, store *storage.Store, opts Options) (Report, error) {
	buffered := bufio.NewWriterSize(w, 64<<10)
	put := func(record any) error { return writeLine(buffered, record) }
	finish := func() error { return nil }
	if opts.Format == Parquet {
		table := newSampleTable(buffered)
		put, finish = table.put, table.Close
	}
	report, err := exportAll(ctx, store, opts, put)
	if err != nil {
		return report, err
	}
	if err := finish(); err != nil {
		return report, err
	}
	return report, buffered.Flush()
}

// exportAll gives put each record.
func exportAll(ctx context.Context, store *storage.Store, opts Options, put func(any) error) (Report, error) {
	e := &exporter{Options: opts, store: store, groups: map[string]groupRewards{}}
	// Rates that are taken from tables change with each prune, so the report counts what is gone.
	opts.Filter.WithPruned = opts.Format == Tables
	for summary, err := range store.List(opts.Filter) {
		if err == nil {
			err = ctx.Err()
		}
		if err == nil {
			err = e.export(summary, put)
		}
		if err != nil {
			return e.report, err
		}
	}
	return e.report, nil
}

func (e *exporter) export(summary trace.Summary, put func(any) error) error {
	e.trace = &trace.Trace{Summary: summary}
	if summary.Tombstone != nil {
		e.leaveOut("rollout", "pruned")
		return nil
	}
	if !summary.Sealed && e.Format != Trace && len(e.Filter.IDs) == 0 && !slices.Contains(e.Filter.Statuses, trace.Open) {
		e.leaveOut("rollout", "still open")
		return nil
	}
	t, err := e.store.Trace(summary.ID)
	if errors.Is(err, storage.ErrNotFound) {
		e.leaveOut("rollout", "pruned during the export")
		return nil
	}
	if err != nil {
		e.report.Unreadable++
		e.leaveOut("rollout", "unreadable; interpose verify says why")
		return nil //nolint:nilerr // the report has it, and the rest is worth having
	}
	e.trace = t
	if t.Superseded && e.Format != Trace {
		e.leaveOut("rollout", "cut short, and its turns are in the one that continues it")
		return nil
	}
	records, err := e.records()
	if err != nil {
		return err
	}
	before := e.report.Records
	for record := range records {
		if err := put(record); err != nil {
			return err
		}
		e.report.Records++
	}
	if e.report.Records > before {
		e.report.Rollouts++
	}
	return nil
}

func (e *exporter) records() (iter.Seq[any], error) {
	switch e.Format {
	case Trace, Tables:
		return slices.Values([]any{e.trace}), nil
	case Samples, Parquet:
		return e.samples()
	case Messages:
		return e.chats, nil
	case ATIF:
		return e.atif, nil
	case Verifiers:
		return e.episode, nil
	}
	return nil, fmt.Errorf("unknown format %q", e.Format)
}

func (e *exporter) leaveOut(unit, why string) { e.note(unit, "left out %s: ", why) }

// note counts one unit. Only lead is a format: the rest may come from the trace.
func (e *exporter) note(unit, lead, rest string) {
	notes := &e.report.Notes
	find := func() int {
		return slices.IndexFunc(*notes, func(n Note) bool { return n.unit == unit && n.lead == lead && n.rest == rest })
	}
	if find() < 0 && len(*notes) >= maxNotes {
		rest = "for other reasons"
	}
	if find() < 0 {
		*notes = append(*notes, Note{unit: unit, lead: lead, rest: rest, example: e.trace.ID})
	}
	(*notes)[find()].count++
}

// String returns a sentence such as "left out 3 rollouts: still open (first: ID)".
func (n Note) String() string {
	return fmt.Sprintf(n.lead, transcript.Count(n.count, n.unit)) + n.rest + " (first: " + n.example + ")"
}

// Reason returns a phrase such as "3 turns: no token ids were captured".
func (n Note) Reason() string { return transcript.Count(n.count, n.unit) + ": " + n.rest }

// conversation is the path from a root to the last node of a branch.
type conversation []trace.Node

func (c conversation) last() trace.Node { return c[len(c)-1] }

// conversations returns those of the trace in hand, in the order in which they
// ended. Unless AllBranches is set, it leaves out those on the branches named.
func (e *exporter) conversations(without ...trace.Branch) (all []conversation) {
	t := e.trace
	goesOn := make([]bool, len(t.Nodes))
	for _, n := range t.Nodes {
		if n.Parent != nil && t.Nodes[*n.Parent].Branch == n.Branch {
			goesOn[*n.Parent] = true
		}
	}
	for _, n := range t.Nodes {
		switch {
		case !e.AllBranches && slices.Contains(without, n.Branch):
			if n.Sampled {
				e.leaveOutBranch(n.Branch)
			}
		case !goesOn[n.ID]:
			all = append(all, t.Path(n.ID))
		}
	}
	return all
}

func (e *exporter) leaveOutBranch(b trace.Branch) {
	e.leaveOut("turn", fmt.Sprintf("on the %s branch; --all-branches keeps it", b))
}

// modelCalls returns the trace's model calls by the node that they sampled.
func modelCalls(t *trace.Trace) map[int]trace.ModelCall {
	calls := make(map[int]trace.ModelCall, len(t.ModelCalls))
	for _, call := range t.ModelCalls {
		if call.Node != nil {
			calls[*call.Node] = call
		}
	}
	return calls
}

// tools returns what the model was offered at the conversation's last turn.
func (c conversation) tools(calls map[int]trace.ModelCall) []json.RawMessage {
	tools := []json.RawMessage{}
	for _, n := range slices.Backward(c) {
		if call, ok := calls[n.ID]; ok {
			if json.Unmarshal(call.Tools, &tools) != nil || tools == nil {
				return []json.RawMessage{}
			}
			break
		}
	}
	return tools
}

// argumentsObject returns a call's arguments if they are a JSON object. Empty
// arguments mean an empty one.
func argumentsObject(call trace.ToolCall) (json.RawMessage, bool) {
	text := strings.TrimSpace(call.Arguments)
	if strings.HasPrefix(text, "{") && json.Valid([]byte(text)) {
		return json.RawMessage(text), true
	}
	return json.RawMessage("{}"), text == ""
}

// decimal is a number whose JSON always has a point. A loader that guesses
// types from the first lines would take rewards of 0 and 1 for integers, and
// then refuse 0.5.
type decimal float64

func (d decimal) MarshalJSON() ([]byte, error) {
	text, err := json.Marshal(float64(d))
	if !bytes.ContainsAny(text, ".e") {
		text = append(text, ".0"...)
	}
	return text, err
}

func decimals(values []float64) []decimal {
	all := make([]decimal, len(values))
	for i, value := range values {
		all[i] = decimal(value)
	}
	return all
}

func decimalsByName(values map[string]float64) map[string]decimal {
	all := make(map[string]decimal, len(values))
	for name, value := range values {
		all[name] = decimal(value)
	}
	return all
}
