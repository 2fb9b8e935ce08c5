package storage_test

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// varied returns a store of more than two pages of rollouts, and their summaries, oldest first.
func varied(t *testing.T) (*storage.Store, []trace.Summary) {
	store := storetest.Open(t)
	var all []trace.Summary
	for i := range 300 {
		tr := storetest.Small(i * 101)
		check(t, storetest.Put(store, tr))
		all = append(all, must(store.Summary(tr.ID)))
	}
	return store, all
}

func idsWhere(all []trace.Summary, keep func(trace.Summary) bool) (ids []string) {
	for _, s := range all {
		if keep(s) {
			ids = append(ids, s.ID)
		}
	}
	return ids
}

func TestFiltersAndOrder(t *testing.T) {
	store, all := varied(t)
	type summary = trace.Summary
	for _, c := range []struct {
		storage.Filter
		keep func(summary) bool
	}{
		{storage.Filter{}, func(summary) bool { return true }},
		{storage.Filter{IDs: []string{all[9].ID, all[2].ID}}, func(s summary) bool { return s.ID == all[2].ID || s.ID == all[9].ID }},
		{storage.Filter{Run: "run-1", Harness: "codex"}, func(s summary) bool { return s.Run == "run-1" && s.Harness == "codex" }},
		{storage.Filter{Group: "group-12"}, func(s summary) bool { return s.Group == "group-12" }},
		{storage.Filter{TaskID: "task-25"}, func(s summary) bool { return s.TaskID == "task-25" }},
		{storage.Filter{ModelVersion: "3"}, func(s summary) bool { return s.ModelVersion == "3" }},
		{storage.Filter{Interceptor: "no_network"}, func(s summary) bool { return s.Interventions["no_network"] > 0 }},
		{storage.Filter{Statuses: []trace.Status{trace.Failed, trace.Truncated}}, func(s summary) bool { return s.Status == trace.Failed || s.Status == trace.Truncated }},
		{storage.Filter{MinReward: new(0.0), MaxReward: new(0.0)}, func(s summary) bool { return s.Reward != nil && *s.Reward == 0 }},
	} {
		if got, want := list(t, store, c.Filter), idsWhere(all, c.keep); len(want) == 0 || !slices.Equal(got, want) {
			t.Errorf("%+v: got %d rollouts, want %d", c.Filter, len(got), len(want))
		}
	}

	reward := func(s summary) float64 { return *cmp.Or(s.Reward, new(math.Inf(1))) }
	slices.SortStableFunc(all, func(a, b summary) int { return cmp.Compare(reward(a), reward(b)) })
	want := idsWhere(all, func(summary) bool { return true })
	if got := list(t, store, storage.Filter{Sort: "reward", Offset: 5, Limit: 290}); !slices.Equal(got, want[5:295]) {
		t.Error("sorting by reward does not put the least first and those without one last")
	}
	if got := list(t, store, storage.Filter{Sort: "reward", Descending: true}); reward(must(store.Summary(got[0]))) != 1 || must(store.Summary(got[299])).Reward != nil {
		t.Error("sorting by reward, descending, does not put the greatest first and those without one last")
	}
	for _, key := range []string{"turns", "tokens", "duration", "interventions", "status", "task", "harness"} {
		if len(list(t, store, storage.Filter{Sort: key})) != len(all) {
			t.Errorf("sorting by %s loses rollouts", key)
		}
	}
	for _, err := range store.List(storage.Filter{Sort: "n; DROP TABLE runs"}) {
		wantError(t, err, "cannot sort by")
	}
}

func TestStatsAndRuns(t *testing.T) {
	store := storetest.Open(t)
	check(t, store.PutRun(storage.Run{ID: "empty", Settings: json.RawMessage(`{"n":2}`)}))
	for i, reward := range []float64{1, 1, 0.25, 9, 9} {
		tr := storetest.Eventful(fmt.Sprint(i))
		tr.Scores["check"], tr.Started = reward, tr.Started.AddDate(0, 0, i)
		tr.ModelCalls[3].ModelVersion = []string{"9", "10", "10", "10", ""}[i]
		tr.Status = []trace.Status{trace.Completed, trace.Completed, trace.Timeout, trace.Failed, trace.Open}[i]
		tr.Receipts = tr.Receipts[:1+i]
		check(t, storetest.Put(store, tr))
	}
	const want = `{"rollouts":5,"mean_reward":0.75,"statuses":{"completed":2,"failed":1,"open":1,"timeout":1},"harnesses":{"bash":5},` +
		`"rewards":[{"reward":0.25,"count":1},{"reward":1,"count":2}],` +
		`"versions":[{"version":"9","rollouts":1,"rewarded":1,"mean_reward":1},{"version":"10","rollouts":3,"rewarded":2,"mean_reward":0.625}],` +
		`"interventions":[{"interceptor":"no_network","count":5,"rollouts":5},{"interceptor":"redact","count":4,"rollouts":3},{"interceptor":"persist","count":2,"rollouts":2}]}`
	if got := string(must(json.Marshal(must(store.Stats(storage.Filter{ForkedFrom: "elder", Limit: 1}))))); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if r := must(store.Run("run-1")); r.Rollouts != 5 || r.Open != 1 || r.Failed != 1 || *r.MeanReward != 0.75 || r.Started.Day() != 1 {
		t.Errorf("got %+v", r)
	}
	if r := must(store.Run("empty")); string(r.Settings) != `{"n":2}` || r.MeanReward != nil || len(must(store.Runs())) != 2 {
		t.Errorf("got %+v", r)
	}
	if _, err := store.Run("none"); !errors.Is(err, storage.ErrNotFound) {
		t.Errorf("got %v", err)
	}
}

func TestResolve(t *testing.T) {
	store := storetest.Open(t)
	for _, id := range []string{"ab", "abc", "abd", "x%y"} {
		begin(t, store, id)
	}
	for prefix, want := range map[string]string{"ab": "ab", "abd": "abd", "x": "x%y"} {
		if got := must(store.Resolve(prefix)); got != want {
			t.Errorf("%q gives %q", prefix, got)
		}
	}
	for prefix, want := range map[string]string{"a": "more than one", "%": "not found", "": "not found", "abcd": "not found"} {
		_, err := store.Resolve(prefix)
		wantError(t, err, want)
	}
}

func TestTheRevisionChangesWithEachCommit(t *testing.T) {
	store := storetest.Open(t)
	reader := open(t, store.Path(), storage.Options{ReadOnly: true})
	before := must(reader.Revision())
	if must(reader.Revision()) != before {
		t.Error("it changed by itself")
	}
	if begin(t, store, "r"); must(reader.Revision()) == before {
		t.Error("it did not change")
	}
}

func TestSearch(t *testing.T) {
	path := filepath.Join(t.TempDir(), "store")
	store := open(t, path, storage.Options{})
	check(t, storetest.Put(store, storetest.Eventful("eventful")))
	rec := begin(t, store, "growing")
	rec.Write(exchange("Look AROUND the café, 修改配置文件然后", `the "answers" are not json`))
	check(t, rec.Flush())
	reader := open(t, path, storage.Options{ReadOnly: true})
	want := func(search, ids string) {
		t.Helper()
		if got := fmt.Sprint(list(t, reader, storage.Filter{Search: search})); got != "["+ids+"]" {
			t.Errorf("%s finds %s, want %s", search, got, ids)
		}
	}
	want("around", "")
	check(t, reader.Index(t.Context()))
	for search, ids := range map[string]string{
		"look around": "eventful growing", `"the café"`: "growing", `"the around"`: "", "cafe": "growing", "unreach*": "eventful",
		"answers.json": "eventful", "hunter2": "eventful", "online": "eventful", "example.test": "eventful", "head": "eventful",
		"配置文件": "growing", "文配": "", `"然后 the"`: "",
		"careful": "", "grow": "", "growing": "growing", "7": "eventful",
		"around OR nothing": "", "NOT json": "growing", `"unclosed (text: -^* '; --`: "", "***": "",
	} {
		want(search, ids)
	}

	rec.Write(result(2, "later"))
	check(t, rec.Flush())
	if left := must(reader.Unindexed()); left != 1 {
		t.Errorf("%d commits to index", left)
	}
	check(t, reader.Index(t.Context()))
	want("later café", "growing")

	// The index of a store that was deleted must not be taken for the next one's.
	check(t, errors.Join(reader.Close(), store.Close(), os.Remove(path), storetest.Fill(path, 5)))
	reader = open(t, path, storage.Options{ReadOnly: true})
	want("around", "")
	check(t, reader.Index(t.Context()))
	want("around", "")
	want("needle3", storetest.Small(3).ID)
}
