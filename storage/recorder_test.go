package storage_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// fullHeader returns a trace that sets every field of its header.
func fullHeader() *trace.Trace {
	tr := storetest.Eventful("r")
	tr.ResumedFrom, tr.Metrics["resumed_turns"] = "interrupted", 1
	return tr
}

func TestATraceComesBackAsWritten(t *testing.T) {
	build := func() *trace.Trace {
		tr := fullHeader()
		large := strings.Repeat("0123456789 ", 5000)
		tr.Task = json.RawMessage(`{ "prompt": "` + large + `" }`)
		tr.ModelCalls[1].Tools = json.RawMessage(`["` + large + `"]`)
		tr.Nodes[0].Message.Content = trace.Text(large)
		tr.Nodes[3].Message.Content = trace.Content{{Text: "\x00\xff not UTF-8"}, {}, {Text: large}, {Opaque: json.RawMessage(`{"type":"file"}`)}}
		tr.Nodes[5].Tokens.Prompt = make([]int32, 50_000)
		tr.Nodes[8].Message.Content = nil
		return tr
	}
	store, given, want := storetest.Open(t), build(), build()
	check(t, storetest.Put(store, given))
	if !reflect.DeepEqual(given, want) {
		t.Error("writing changed the caller's values")
	}

	got := must(store.Trace("r"))
	want.Label()
	want.Format, want.Sealed, want.Ended, want.Reward = trace.Format, true, got.Ended, new(1.0)
	want.Turns, want.ModelVersion = 4, "v3"
	want.Usage = trace.Usage{PromptTokens: 250, CompletionTokens: 8, CachedTokens: 16, ReasoningTokens: 4}
	want.Interventions = map[string]int{"no_network": 1, "redact": 2, "persist": 1, "tally": 1}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %.9000s\nwant %.9000s", strings.ReplaceAll(string(must(json.Marshal(got))), "0123456789 ", ""),
			strings.ReplaceAll(string(must(json.Marshal(want))), "0123456789 ", ""))
	}
}

// The header has a column for each field, so a new field needs a new column.
func TestTheSampleTraceSetsEveryFieldOfTheHeader(t *testing.T) {
	for field, value := range reflect.ValueOf(fullHeader().Header).Fields() {
		if value.IsZero() {
			t.Errorf("nothing shows that Header.%s is stored", field.Name)
		}
	}
}

func TestLargeValuesAreStoredOnce(t *testing.T) {
	store := storetest.Open(t)
	for i := range 5 {
		rec := begin(t, store, fmt.Sprint(i))
		for _, c := range storetest.Workload(uint64(i), 3, false) {
			rec.Write(c)
			check(t, rec.Flush())
		}
	}
	var blobs, largest int
	check(t, plainClient(t, store.Path()).QueryRow(`SELECT (SELECT count(*) FROM blobs), max(length(data)) FROM records`).Scan(&blobs, &largest))
	if blobs != 2 || largest > 4000 {
		t.Errorf("%d blobs, want the system prompt and the tools; the largest record has %d bytes", blobs, largest)
	}
}

// waiting is a turn with three calls, of which the third and then the first have results.
func waiting() []storage.Change {
	turn := exchange("go", "")
	entry := func(id string, outcome trace.Outcome) trace.LedgerEntry {
		e := trace.LedgerEntry{ID: id, Name: "bash", Node: new(1), Outcome: outcome}
		if outcome != trace.Pending {
			e.Result = &trace.Result{Origin: trace.FromHarness, Message: trace.Message{Role: trace.Tool, ToolCallID: id, Content: trace.Text("result " + id)}}
		}
		return e
	}
	turn.ToolCalls = []trace.LedgerEntry{entry("z", trace.Pending), entry("y", trace.Pending), entry("x", trace.Pending)}
	return []storage.Change{turn, {ToolCalls: []trace.LedgerEntry{entry("x", trace.Executed)}}, {ToolCalls: []trace.LedgerEntry{entry("z", trace.Answered)}}}
}

func wantSettled(t *testing.T, tr *trace.Trace) {
	t.Helper()
	var got []string
	for _, call := range tr.ToolCalls {
		got = append(got, fmt.Sprint(call.ID, " ", call.Outcome, " ", call.Result))
	}
	for _, n := range tr.Path(len(tr.Nodes) - 1)[2:] {
		got = append(got, n.Message.Text())
	}
	if want := "z answered <nil>, y unknown <nil>, x executed <nil>, result z, result x"; strings.Join(got, ", ") != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestTheSealSettlesTheLedger(t *testing.T) {
	store := storetest.Open(t)
	rec := begin(t, store, "r")
	for _, c := range waiting() {
		rec.Write(c)
	}
	must(rec.Seal(completed))
	wantSettled(t, must(store.Trace("r")))
}

func TestAResultThatHasWaitedIsStoredOnce(t *testing.T) {
	store, text := storetest.Open(t), "needle "+noise(5000)
	for id, final := range map[string]string{"same": text, "changed": "rewritten"} {
		rec, changes := begin(t, store, id), waiting()[:2]
		changes[1].ToolCalls[0].Result.Message.Content = trace.Text(text)
		node := result(2, final)
		node.Nodes[0].Message.ToolCallID = "x"
		node.ToolCalls = []trace.LedgerEntry{{ID: "x", Node: new(1), Outcome: trace.Executed}}
		for _, c := range append(changes, node) {
			rec.Write(c)
			check(t, rec.Flush())
		}
		if got := must(store.Trace(id)).Nodes[2].Message.Text(); got != final {
			t.Errorf("%s: the node holds %.20q", id, got)
		}
	}
	var stored int
	check(t, plainClient(t, store.Path()).QueryRow(`SELECT sum(length(data)) FROM records`).Scan(&stored))
	check(t, store.Index(t.Context()))
	if found := list(t, store, storage.Filter{Search: "needle"}); stored > 3*len(text) || len(found) != 2 {
		t.Errorf("%d bytes are stored, and a search finds %v", stored, found)
	}
}

func TestTheFirstEndingWins(t *testing.T) {
	store := storetest.Open(t)
	rec := begin(t, store, "r")
	_, err := rec.Seal(trace.Ending{Status: trace.Open})
	wantError(t, err, "cannot end with status")
	rec.Write(storage.Change{Ending: &trace.Ending{Status: trace.Terminated, Reason: "cheated", FixedReward: new(-1.0)}})
	check(t, rec.Flush())
	rec.Write(storage.Change{Ending: &trace.Ending{Status: trace.Timeout}})
	first := must(rec.Seal(completed))
	if first.Status != trace.Terminated || first.Reason != "cheated" || *first.Reward != -1 || !first.Sealed {
		t.Errorf("got %+v", first)
	}
	if again := must(rec.Seal(trace.Ending{Status: trace.Failed})); !reflect.DeepEqual(first, again) {
		t.Errorf("a second seal gave %+v", again)
	}
	check(t, rec.Flush())
	rec.Write(exchange("late", "late"))
	if err := rec.Flush(); !errors.Is(err, storage.ErrSealed) || len(must(store.Trace("r")).Nodes) > 0 {
		t.Errorf("a write after the seal gave %v", err)
	}
	_, err = store.Begin(trace.Header{ID: "r"})
	wantError(t, err, "exists")
}

func TestAWriteIsCommittedWithoutAFlush(t *testing.T) {
	store := storetest.Open(t)
	for _, id := range []string{"first", "second"} {
		begin(t, store, id).Write(exchange("a", "b"))
		for deadline := time.Now().Add(time.Minute); must(store.Summary(id)).Turns == 0; time.Sleep(10 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatal("it never was")
			}
		}
	}
}

func TestAWriteThatWouldBreakTheTraceIsRefused(t *testing.T) {
	for want, bad := range map[string]storage.Change{
		"node 2 was due": {Nodes: []trace.Node{{ID: 3}}},
		"node 2: names":  {Nodes: []trace.Node{{ID: 2, Parent: new(2)}}},
		"tool call":      {ToolCalls: []trace.LedgerEntry{{ID: "c", Node: new(9)}}},
		"model call":     {ModelCalls: []trace.ModelCall{{Node: new(-1)}}},
		"receipt":        {Receipts: []trace.Receipt{{Node: new(2)}}},
		"metrics":        {Metrics: map[string]float64{"m": math.NaN()}},
		"finite":         {Ending: &trace.Ending{Status: trace.Terminated, FixedReward: new(math.Inf(1))}},
	} {
		store := storetest.Open(t)
		rec := begin(t, store, "r")
		rec.Write(exchange("a", "b"))
		check(t, rec.Flush())
		rec.Write(bad)
		wantError(t, rec.Flush(), want)
		wantLost(t, store, rec, want)
	}
}

// wantLost checks the rollout "r", which lost a write after its first exchange.
func wantLost(t *testing.T, store *storage.Store, rec *storage.Recorder, why string) {
	t.Helper()
	wantError(t, rec.Flush(), why)
	rec.Write(storage.Change{Nodes: []trace.Node{{ID: 2}}})
	wantError(t, rec.Flush(), why)
	s := must(rec.Seal(completed))
	check(t, store.AddScores("r", trace.Score{Name: "check", Value: 1, Weight: 1}))
	tr := must(store.Trace("r"))
	if s.Status != trace.Failed || s.Cause != trace.CauseStorage || !strings.Contains(s.Reason, why) || tr.Reward != nil || len(tr.Nodes) != 2 {
		t.Errorf("got %+v with %d nodes", tr.Summary, len(tr.Nodes))
	}
	if found := problems(t, store); len(found) > 0 {
		t.Error(found)
	}
}

func noise(size int) string {
	b := make([]byte, size)
	rand.NewChaCha8([32]byte{}).Read(b)
	return string(b)
}

func result(id int, text string) storage.Change {
	return storage.Change{Nodes: []trace.Node{{ID: id, Message: trace.Message{Role: trace.Tool, Content: trace.Text(text)}}}}
}

func TestAFullDiskFailsOnlyTheWriteThatDoesNotFit(t *testing.T) {
	store := storetest.Open(t)
	rec := begin(t, store, "r")
	rec.Write(exchange("a", "b"))
	check(t, rec.Flush())
	all := []*storage.Recorder{rec}
	for i := range 8 {
		all = append(all, begin(t, store, fmt.Sprint(i)))
	}
	check(t, store.LimitGrowth(100<<10))

	release := store.HoldCommits()
	var wg sync.WaitGroup
	for _, r := range all {
		wg.Go(func() {
			if r == rec {
				r.Write(result(2, noise(1<<20)))
			} else {
				r.Write(exchange("a", "b"))
			}
			if err := r.Flush(); (err != nil) != (r == rec) {
				t.Errorf("the large write: %t; error: %v", r == rec, err)
			}
		})
	}
	release(len(all))
	wg.Wait()
	for i := range 8 {
		if nodes := must(store.Trace(fmt.Sprint(i))).Nodes; len(nodes) != 2 {
			t.Errorf("rollout %d has %d nodes", i, len(nodes))
		}
	}
	wantLost(t, store, rec, "disk is full")
}

func TestALockedStoreFailsTheRollout(t *testing.T) {
	store := open(t, filepath.Join(t.TempDir(), "store"), storage.WithLockWait(20*time.Millisecond))
	rec := begin(t, store, "r")
	rec.Write(exchange("a", "b"))
	check(t, rec.Flush())

	other := plainClient(t, store.Path())
	must(other.Exec(`BEGIN IMMEDIATE`))
	rec.Write(result(2, "lost"))
	wantError(t, rec.Flush(), "another program is holding")
	_, err := rec.Seal(completed)
	wantError(t, err, "locked")
	must(other.Exec(`ROLLBACK`))
	wantLost(t, store, rec, "locked")
}

func TestASealThatMetALockLosesNothing(t *testing.T) {
	store := open(t, filepath.Join(t.TempDir(), "store"), storage.WithLockWait(20*time.Millisecond))
	rec := begin(t, store, "r")
	other := plainClient(t, store.Path())
	must(other.Exec(`BEGIN IMMEDIATE`))
	for _, change := range waiting() {
		rec.Write(change)
	}
	_, err := rec.Seal(completed)
	wantError(t, err, "locked")
	wantError(t, store.Writable(t.Context()), "locked")

	must(other.Exec(`ROLLBACK`))
	check(t, store.Writable(t.Context()))
	must(rec.Seal(completed))
	undisturbed := begin(t, store, "undisturbed")
	for _, change := range waiting() {
		undisturbed.Write(change)
	}
	must(undisturbed.Seal(completed))
	got, want := must(store.Trace("r")), must(store.Trace("undisturbed"))
	if got.Status != trace.Completed || !reflect.DeepEqual(got.Nodes, want.Nodes) {
		t.Errorf("sealed as %s with %d of %d nodes", got.Status, len(got.Nodes), len(want.Nodes))
	}
	for verdict := range store.Verify() {
		if verdict.Problem != "" {
			t.Errorf("%s: %s", verdict.ID, verdict.Problem)
		}
	}
}

func TestAFullStoreIsNotWritableUntilItHasRoom(t *testing.T) {
	store := storetest.Open(t)
	rec := begin(t, store, "r")
	check(t, store.LimitGrowth(10<<10))
	rec.Write(result(0, noise(1<<20)))
	wantError(t, rec.Flush(), "full")
	wantError(t, store.Writable(t.Context()), "full")
	check(t, store.LimitGrowth(10<<20))
	check(t, store.Writable(t.Context()))
}

func TestScoresSoFarAreNoRewardIfTheTrainerNeverSealed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "store")
	store := open(t, path, storage.Options{})
	begin(t, store, "r").Write(storage.Change{Ending: &trace.Ending{Status: trace.Truncated}})
	check(t, store.AddScores("r", trace.Score{Name: "length", Value: -1, Weight: 1}))
	check(t, store.Close())
	if s := must(open(t, path, storage.Options{}).Summary("r")); !s.Sealed || s.Reward != nil {
		t.Errorf("got %+v", s)
	}
}

func TestTheLogStaysBoundedBesideALongReader(t *testing.T) {
	path := filepath.Join(t.TempDir(), "store")
	check(t, storetest.Fill(path, 300))
	store, reader := open(t, path, storage.Options{}), open(t, path, storage.Options{ReadOnly: true})
	rec, text, id := begin(t, store, "r"), noise(30<<10), 0
	grow := func(bytes int) (walSize int64) {
		for range bytes / len(text) {
			rec.Write(result(id, text))
			id++
			check(t, rec.Flush())
		}
		return must(os.Stat(path + "-wal")).Size()
	}
	// An export whose consumer has stopped reading.
	for range reader.List(storage.Filter{}) {
		if size := grow(storage.WALLimit * 5 / 4); size > storage.WALLimit {
			t.Errorf("the log has %d bytes beside a slow List", size)
		}
		break
	}
	// SQLite cannot reset the log under another program's snapshot. Writing must
	// go on, and the space must come back.
	snapshot := must(plainClient(t, path).Query(`SELECT n FROM rollouts`))
	snapshot.Next()
	grow(storage.WALLimit)
	snapshot.Close()
	if size := grow(1 << 20); size > storage.WALLimit {
		t.Errorf("the log still has %d bytes after the reader has left", size)
	}
}

func TestScores(t *testing.T) {
	store := storetest.Open(t)
	rec := begin(t, store, "r")
	add := func(want string, scores ...trace.Score) {
		t.Helper()
		check(t, store.AddScores("r", scores...))
		s := must(store.Summary("r"))
		if got := string(must(json.Marshal([]any{s.Reward, s.Scores, s.ScoreErrors}))); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
		if listed := list(t, store, storage.Filter{MinReward: new(math.Inf(-1))}); (len(listed) == 1) != (s.Reward != nil) {
			t.Errorf("with reward %v, a filter on rewards gives %v", s.Reward, listed)
		}
	}
	add(`[null,{"a":1},null]`, trace.Score{Name: "a", Value: 1, Weight: 1})
	must(rec.Seal(completed))
	add(`[1,{"a":1},null]`)
	add(`[2,{"a":0,"b":4},null]`, trace.Score{Name: "b", Value: 4, Weight: 0.5}, trace.Score{Name: "a", Weight: 1})
	add(`[null,{"a":0},{"b":"crashed"}]`, trace.Score{Name: "b", Error: "crashed"})
	add(`[3,{"a":0,"b":3},null]`, trace.Score{Name: "b", Value: 3, Weight: 1})

	good := trace.Score{Name: "c", Value: 1, Weight: 1}
	wantError(t, store.AddScores("r", good, trace.Score{Value: 1}), "name")
	wantError(t, store.AddScores("r", good, trace.Score{Name: "d", Value: math.NaN()}), "finite")
	wantError(t, store.AddScores("r", good, trace.Score{Name: "d", Value: 1e308, Weight: 10}), "too large")
	add(`[3,{"a":0,"b":3},null]`)
	if err := store.AddScores("nobody", good); !errors.Is(err, storage.ErrNotFound) {
		t.Errorf("got %v", err)
	}
}
