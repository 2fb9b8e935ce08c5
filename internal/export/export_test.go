package export_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"
	"github.com/santhosh-tekuri/jsonschema/v6"

	"github.com/interpose/interpose/internal/export"
	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func storeOf(t *testing.T, traces ...*trace.Trace) *storage.Store {
	store := storetest.Open(t)
	for _, tr := range traces {
		must(0, storetest.Put(store, tr))
	}
	return store
}

// lines exports, and returns each line and the report's notes.
func lines[T any](t *testing.T, store *storage.Store, opts export.Options) (records []T, notes string) {
	t.Helper()
	var out bytes.Buffer
	report := must(export.Write(t.Context(), &out, store, opts))
	for line := range bytes.Lines(out.Bytes()) {
		var record T
		must(0, json.Unmarshal(line, &record))
		records = append(records, record)
	}
	if report.Records != len(records) {
		t.Errorf("%d lines, reported as %d", len(records), report.Records)
	}
	return records, fmt.Sprint(report.Notes)
}

func want(t *testing.T, got any, want string) {
	t.Helper()
	if text := fmt.Sprint(got); text != want {
		t.Errorf("got  %s\nwant %s", text, want)
	}
}

const schemaFile = "../../docs/trace.schema.json"

func TestTracesFitTheSchema(t *testing.T) {
	schema := must(jsonschema.NewCompiler().Compile(schemaFile))
	empty := &trace.Trace{Summary: trace.Summary{Header: trace.Header{ID: "empty"}, Ending: trace.Ending{Status: trace.Open}}}
	traces := []*trace.Trace{storetest.Eventful("eventful"), empty}
	for i := range 40 {
		traces = append(traces, storetest.Small(i))
	}
	records, _ := lines[map[string]any](t, storeOf(t, traces...), export.Options{Format: export.Trace})
	want(t, len(records), "42")
	for _, record := range records {
		if err := schema.Validate(record); err != nil {
			t.Error(err)
		}
	}
	if records[0]["status"] = "finished"; schema.Validate(records[0]) == nil {
		t.Error("the schema allows any status")
	}
}

// The schema allows unknown members, so validation would not notice a new field.
func TestTheSchemaNamesEveryField(t *testing.T) {
	type object struct{ Properties map[string]json.RawMessage }
	var schema struct {
		object
		Defs map[string]object `json:"$defs"`
	}
	must(0, json.Unmarshal(must(os.ReadFile(schemaFile)), &schema))
	for v, def := range map[reflect.Type]object{
		reflect.TypeFor[trace.Trace]():       schema.object,
		reflect.TypeFor[trace.Node]():        schema.Defs["node"],
		reflect.TypeFor[trace.Tokens]():      schema.Defs["tokens"],
		reflect.TypeFor[trace.Usage]():       schema.Defs["usage"],
		reflect.TypeFor[trace.LedgerEntry](): schema.Defs["ledger_entry"],
		reflect.TypeFor[trace.ModelCall]():   schema.Defs["model_call"],
		reflect.TypeFor[trace.Receipt]():     schema.Defs["receipt"],
	} {
		for _, field := range reflect.VisibleFields(v) {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if name != "" && name != "-" && def.Properties[name] == nil {
				t.Errorf("%s lacks %s.%s", schemaFile, v, field.Name)
			}
		}
	}
}

func TestSamplesAccountForEveryTurn(t *testing.T) {
	lossy, open := storetest.Eventful("lossy"), storetest.Eventful("open")
	lossy.Nodes[8].Tokens, lossy.ModelCalls[2].Untrainable, lossy.Scores = nil, "100% of the logprobs are missing", nil
	open.Status = trace.Open
	plain := storetest.Small(0)
	plain.ID = "plain"
	store := storeOf(t, storetest.Eventful("whole"), lossy, open, plain)

	rows, notes := lines[trace.Row](t, store, export.Options{Format: export.Samples})
	if whole := must(store.Trace("whole")).Rows(trace.RowOptions{}); !reflect.DeepEqual(rows[:len(whole)], whole) || len(rows) != 5 {
		t.Errorf("got %+v", rows)
	}
	want(t, notes, "[left out 2 turns: no token ids were captured; record with --engine (first: plain)"+
		" left out 2 turns: on the side branch; --all-branches keeps it (first: whole)"+
		" left out 1 turn: 100% of the logprobs are missing (first: lossy)"+
		" kept 1 rollout with a null reward; --min-reward=-inf leaves such out (first: lossy)"+
		" left out 1 rollout: still open (first: open)]")

	rows, notes = lines[trace.Row](t, store, export.Options{Format: export.Samples, AllBranches: true, Filter: storage.Filter{IDs: []string{"open"}}})
	if len(rows) != 4 || strings.Contains(notes, "left out") {
		t.Errorf("an open rollout that was asked for by name gave %d rows and %s", len(rows), notes)
	}
}

func TestAdvantagesCountEachRolloutOnce(t *testing.T) {
	var traces []*trace.Trace
	add := func(group string, status trace.Status, reward float64) *trace.Trace {
		tr := storetest.Eventful(fmt.Sprint(group, len(traces)))
		tr.Group, tr.Status, tr.Scores["check"] = group, status, reward
		if len(traces) > 0 { // the first keeps its three rows, and the others get one
			tr.Nodes[5].Tokens, tr.Nodes[8].Tokens = nil, nil
		}
		traces = append(traces, tr)
		return tr
	}
	add("a", trace.Completed, 4)
	add("a", trace.Completed, 0)
	add("a", trace.Timeout, 2)
	add("a", trace.Failed, 9)
	for range 3 {
		add("equal", trace.Completed, 0.1)
	}
	add("", trace.Completed, 1)
	add("running", trace.Completed, 1)
	add("running", trace.Open, 1)
	store := storeOf(t, traces...)

	advantages := func(f storage.Filter) (got []string) {
		rows, _ := lines[map[string]any](t, store, export.Options{Format: export.Samples, Advantages: true, Filter: f})
		for _, row := range rows {
			advantage, ok := row["advantage"]
			if v, isNumber := advantage.(float64); isNumber && v != 0 {
				advantage = math.Round(v*1e4) / 1e4
			}
			if ok {
				got = append(got, fmt.Sprint(row["rollout_id"], ":", advantage))
			}
		}
		return got
	}
	want(t, advantages(storage.Filter{}), "[a0:1 a0:1 a0:1 a1:-1 a2:0 a3:<nil> equal4:0 equal5:0 equal6:0 7:<nil>]")
	want(t, advantages(storage.Filter{MinReward: new(3.0)}), "[a0:1 a0:1 a0:1]")
	must(store.Prune(t.Context(), storage.Filter{IDs: []string{"a0"}}, storage.PruneOptions{}))
	want(t, advantages(storage.Filter{Group: "a"}), "[a1:-1 a2:0 a3:<nil>]")
}

func TestParquetKeepsALongValueOnlyInItsCompressedPage(t *testing.T) {
	rollout := storetest.Small(0)
	rollout.Nodes[2].Message.Content = trace.Text(strings.Repeat("FAIL\n", 1<<18))
	var calls bytes.Buffer
	files := map[string]io.Writer{}
	for _, name := range export.TableNames {
		files[name] = io.Discard
	}
	files["tool_calls"] = &calls
	must(export.WriteTables(t.Context(), files, storeOf(t, rollout), storage.Filter{}))
	if calls.Len() > 1<<16 {
		t.Errorf("one result that compresses well took %d bytes", calls.Len())
	}
}

func TestParquetHasTheColumnsOfSamples(t *testing.T) {
	store := storeOf(t, storetest.Eventful("r"))
	opts := export.Options{Format: export.Samples, AllBranches: true, Advantages: true}
	rows, _ := lines[map[string]any](t, store, opts)
	opts.Format = export.Parquet
	var out bytes.Buffer
	must(export.Write(t.Context(), &out, store, opts))
	file := must(parquet.OpenFile(bytes.NewReader(out.Bytes()), int64(out.Len())))
	want(t, file.NumRows(), fmt.Sprint(len(rows)))
	for name := range rows[3] {
		if !slices.ContainsFunc(file.Schema().Fields(), func(f parquet.Field) bool { return f.Name() == name }) {
			t.Errorf("no column for %s", name)
		}
	}
}

func TestMessages(t *testing.T) {
	type chat struct {
		Branch   string
		Messages []json.RawMessage
		Tools    []any
	}
	garbled := storetest.Eventful("garbled")
	garbled.Nodes[2].Message.ToolCalls[0].Arguments = `{"command":`
	store := storeOf(t, storetest.Eventful("r"), garbled)
	chats, notes := lines[chat](t, store, export.Options{Format: export.Messages})
	if len(chats) != 1 || len(chats[0].Messages) != 8 || len(chats[0].Tools) != 1 || !strings.Contains(notes, "not a JSON object") {
		t.Fatalf("got %s and %s", chats, notes)
	}
	for i, part := range map[int]string{
		2: `"function":{"name":"bash","arguments":{"command":"cat .env"}}}]}`,
		4: `{"role":"tool","content":"TOKEN=***","tool_call_id":"call_1"}`,
		5: `{"role":"assistant","content":"Let me think again.","weight":0}`,
		7: `{"role":"assistant","content":"Done: a < b."}`,
	} {
		if got := string(chats[0].Messages[i]); !strings.HasSuffix(got, part) {
			t.Errorf("message %d is %s", i, got)
		}
	}

	chats, _ = lines[chat](t, store, export.Options{Format: export.Messages, AllBranches: true, Filter: storage.Filter{IDs: []string{"r"}}})
	want(t, []any{chats[0].Branch, chats[1].Branch, chats[2].Branch, bytes.Contains(chats[1].Messages[2], []byte(`"weight":0`))}, "[replaced main side true]")
}

func TestATIFPutsResultsInTheStepOfTheirCall(t *testing.T) {
	type trajectory struct {
		Steps []struct {
			Source      string
			Observation struct {
				Results []struct {
					Call    string `json:"source_call_id"`
					Content string
				}
			}
			Metrics *struct{}
		}
		Others []struct{ Extra struct{ Branch string } } `json:"subagent_trajectories"`
	}
	got, _ := lines[trajectory](t, storeOf(t, storetest.Eventful("r")), export.Options{Format: export.ATIF, AllBranches: true})
	var steps []string
	for _, step := range got[0].Steps {
		steps = append(steps, fmt.Sprint(step.Source, step.Observation.Results, step.Metrics != nil))
	}
	want(t, steps, "[system[] false user[] false agent[{call_1 curl: network is unreachable} {call_2 TOKEN=***}] true agent[] false user[] false agent[] true]")
	want(t, got[0].Others, "[{{replaced}} {{side}}]")
}

func TestEachPathOfAVerifiersTraceIsARow(t *testing.T) {
	type node struct {
		Parent   *int
		Sampled  bool
		TokenIDs []int32 `json:"token_ids"`
		Mask     []bool
		Logprobs []float64
	}
	type episode struct{ Traces []struct{ Nodes []node } }
	plain := storetest.Eventful("without tokens")
	for i := range plain.Nodes {
		plain.Nodes[i].Tokens = nil
	}
	got, _ := lines[episode](t, storeOf(t, storetest.Eventful("r"), plain), export.Options{Format: export.Verifiers})

	nodes, sampled := got[0].Traces[0].Nodes, 0
	var paths []string
	for i, n := range nodes {
		if n.Sampled {
			sampled++
		}
		if n.Parent != nil {
			p := nodes[*n.Parent]
			nodes[i] = node{n.Parent, n.Sampled, slices.Concat(p.TokenIDs, n.TokenIDs), slices.Concat(p.Mask, n.Mask), slices.Concat(p.Logprobs, n.Logprobs)}
		}
		if !slices.ContainsFunc(nodes, func(child node) bool { return child.Parent != nil && *child.Parent == i }) {
			paths = append(paths, strings.NewReplacer("true", "1", "false", "0").Replace(fmt.Sprint(nodes[i].TokenIDs, nodes[i].Mask, nodes[i].Logprobs)))
		}
	}
	want(t, strings.Join(paths, "\n"), `[1 2 3 4 5 6 7] [0 0 0 0 0 0 1] [-2]
[1 2 3 4 5] [0 0 0 1 1] [-0.5 -0.25]
[1 2 3 45 6 8 9 150000] [0 0 0 0 0 0 1 1] [-0.1 0]`)
	want(t, sampled, "3")
	want(t, len(got[1].Traces[0].Nodes), "9")
}

// busyWriter records more rollouts each time the export writes.
type busyWriter struct {
	store        *storage.Store
	added, lines int
}

func (w *busyWriter) Write(p []byte) (int, error) {
	w.added, w.lines = w.added+1, w.lines+bytes.Count(p, []byte("\n"))
	return len(p), storetest.Put(w.store, storetest.Small(1000+w.added))
}

func TestAnExportStreamsWhileTheStoreIsWritten(t *testing.T) {
	w := &busyWriter{store: storetest.Open(t)}
	must(0, storetest.Fill(w.store.Path(), 300))
	reader := must(storage.Open(w.store.Path(), storage.Options{ReadOnly: true}))
	defer reader.Close()
	must(export.Write(t.Context(), w, reader, export.Options{Format: export.Trace}))
	if w.lines != 300 || w.added < 5 {
		t.Errorf("%d lines in %d writes", w.lines, w.added)
	}
}
