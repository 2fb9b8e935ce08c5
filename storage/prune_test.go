package storage_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

func prune(t *testing.T, store *storage.Store, f storage.Filter) storage.Pruned {
	t.Helper()
	done, err := store.Prune(t.Context(), f, storage.PruneOptions{})
	check(t, err)
	if found := problems(t, store); len(found) > 0 {
		t.Errorf("after the prune, verify finds %v", found)
	}
	return done
}

func byID(ids ...string) storage.Filter { return storage.Filter{IDs: ids} }

func TestPruneLeavesTheRestAsItWasAndTombstonesWithRewards(t *testing.T) {
	store, all := varied(t)
	low := storage.Filter{Scores: []string{"check<1"}}
	going := list(t, store, low)
	before := map[string]*trace.Trace{}
	for _, s := range all {
		before[s.ID] = must(store.Trace(s.ID))
	}
	dry := must(store.Prune(t.Context(), low, storage.PruneOptions{DryRun: true}))
	if done := prune(t, store, low); done.Removed != len(going) || dry.Removed != len(going) || len(going) < 50 {
		t.Fatalf("removed %d, and %d in the dry run, of %d", done.Removed, dry.Removed, len(going))
	}
	seen := 0
	for s, err := range store.List(storage.Filter{WithPruned: true}) {
		check(t, err)
		seen++
		was := before[s.ID]
		now, err := store.Trace(s.ID)
		switch gone := slices.Contains(going, s.ID); {
		case gone != (s.Tombstone != nil), gone != errors.Is(err, storage.ErrNotFound):
			t.Errorf("rollout %s: tombstone %v, error %v", s.ID, s.Tombstone, err)
		case gone && !reflect.DeepEqual([]any{s.Reward, s.Group, s.TaskID, s.Status}, []any{was.Reward, was.Group, was.TaskID, was.Status}):
			t.Errorf("the tombstone %+v is not that of %+v", s, was.Summary)
		case !gone && !reflect.DeepEqual(now, was):
			t.Errorf("rollout %s has changed", s.ID)
		}
	}
	if seen != len(all) || len(list(t, store, storage.Filter{})) != len(all)-len(going) {
		t.Errorf("%d of %d are listed with the pruned", seen, len(all))
	}
	_, err := store.Resolve(going[0][:13])
	wantError(t, err, "it was pruned")
	_, err = store.Begin(trace.Header{ID: going[0]})
	wantError(t, err, "pruned")
}

func TestPruneGivesBackWhatOnlyItsRolloutsUse(t *testing.T) {
	store, shared := storetest.Open(t), noise(1<<20)
	for _, id := range []string{"a", "b"} {
		rec := begin(t, store, id)
		rec.Write(exchange(shared, id+noise(1<<20)))
		must(rec.Seal(completed))
	}
	first := prune(t, store, byID("a")).Freed
	if got := must(store.Trace("b")).Nodes[0].Message.Text(); got != shared {
		t.Error("the prompt that both had is gone")
	}
	second := prune(t, store, byID("b")).Freed
	if size := must(os.Stat(store.Path())).Size(); first < 400<<10 || second < first*3/2 || size > 400<<10 {
		t.Errorf("freed %d and %d bytes, and the file has %d", first, second, size)
	}
}

func TestPruneKeepsWhatIsOpenSparedOrForkedFrom(t *testing.T) {
	store := storetest.Open(t)
	for id, parent := range map[string]string{"root": "", "child": "root", "grandchild": "child", "alone": "", "spared": ""} {
		header := trace.Header{ID: id, Group: "g"}
		if parent != "" {
			header.ForkedFrom = &trace.ForkPoint{ID: parent}
		}
		if rec := must(store.Begin(header)); id != "grandchild" {
			must(rec.Seal(completed))
		} else {
			defer func() {
				must(rec.Seal(completed))
				if done := prune(t, store, storage.Filter{Group: "g"}); done.Removed != 4 {
					t.Errorf("once all are sealed: %+v", done)
				}
			}()
		}
	}
	spare := func(s trace.Summary) bool { return s.ID == "spared" }
	done := must(store.Prune(t.Context(), storage.Filter{Group: "g"}, storage.PruneOptions{Spare: spare}))
	if done.Freed = 0; done != (storage.Pruned{Removed: 1, Open: 1, Forked: 2, Spared: 1}) {
		t.Errorf("got %+v", done)
	}
}

func TestMergeBringsNothingBack(t *testing.T) {
	from, into, fresh := storetest.Open(t), storetest.Open(t), storetest.Open(t)
	for _, id := range []string{"a", "b"} {
		check(t, storetest.Put(from, storetest.Eventful(id)))
	}
	must(into.Merge(t.Context(), from))
	prune(t, into, byID("a"))
	if got := must(into.Merge(t.Context(), from)); got.Pruned != 1 || got.Added != 0 {
		t.Errorf("got %+v", got)
	}
	must(from.Merge(t.Context(), into))
	must(fresh.Merge(t.Context(), into))
	must(fresh.Merge(t.Context(), from))
	got := fmt.Sprint(list(t, from, storage.Filter{}), list(t, fresh, storage.Filter{}), len(list(t, fresh, storage.Filter{WithPruned: true})), problems(t, fresh))
	if got != "[a b] [b] 2 map[]" {
		t.Errorf("got %s", got)
	}
}

func TestADeletionWithoutATombstoneIsRefusedOrReported(t *testing.T) {
	store := storetest.Open(t)
	for _, id := range []string{"a", "b", "c"} {
		check(t, storetest.Put(store, storetest.Eventful(id)))
	}
	prune(t, store, byID("a"))
	db := plainClient(t, store.Path())
	for _, statement := range []string{`DELETE FROM rollouts`, `DELETE FROM records`, `DELETE FROM tombstones`, `UPDATE tombstones SET reward = 9`} {
		if _, err := db.Exec(statement); err == nil {
			t.Errorf("%s was allowed", statement)
		}
	}
	dropTriggers(db)
	must(db.Exec(`DELETE FROM tombstones`))
	if len(problems(t, store)) != 1 {
		t.Errorf("verify finds %v", problems(t, store))
	}
}

func TestAStoreOfFormatOneIsPrunedAndShrinks(t *testing.T) {
	store := open(t, formatOne(t), storage.Options{})
	ids := list(t, store, storage.Filter{})
	last := ids[len(ids)-1]
	before, victims := must(store.Trace(last)), ids[:len(ids)-1]
	for i := range 20 { // the fixture's own rollouts do not fill a page
		id := fmt.Sprint("more", i)
		check(t, storetest.Put(store, storetest.Eventful(id)))
		victims = append(victims, id)
	}
	check(t, store.Close()) // a file is not rewritten while a process records in it
	store = open(t, store.Path(), storage.Options{})
	done := prune(t, store, byID(victims...))
	if done.Removed <= 20 || done.Freed == 0 || !reflect.DeepEqual(must(store.Trace(last)), before) {
		t.Errorf("got %+v", done)
	}
}

func TestAPrunedTextIsNotLeftInTheSearchIndex(t *testing.T) {
	store, all := varied(t)
	check(t, store.Index(t.Context()))
	prune(t, store, byID(all[299].ID))
	check(t, storetest.Put(store, storetest.Small(7)))
	check(t, store.Index(t.Context()))
	for word, want := range map[string]int{fmt.Sprint("needle", 299*101): 0, "needle101": 1, "needle7": 1} {
		if got := list(t, store, storage.Filter{Search: word}); len(got) != want {
			t.Errorf("%s finds %v", word, got)
		}
	}
}

func TestFiltersByScoreAndAge(t *testing.T) {
	store := storetest.Open(t)
	for i, scores := range [][]trace.Score{
		{{Name: "monitor", Value: 0.9}},
		{{Name: "monitor", Value: 0.9}, {Name: "monitor", Value: 0.1}},
		{{Name: "monitor", Value: 0.9}, {Name: "monitor", Error: "down"}},
		{{Name: "it's odd", Value: -1}},
	} {
		id := fmt.Sprint(i)
		must(must(store.Begin(trace.Header{ID: id, Started: time.Unix(int64(100+i), 0), Task: json.RawMessage("1")})).Seal(completed))
		check(t, store.AddScores(id, scores...))
	}
	for conditions, want := range map[string]string{
		"monitor>=0.9": "[0]", "monitor < 0.9": "[1]", "monitor!=5": "[0 1]", "monitor>0,monitor<0.5": "[1]", "it's odd=-1e0": "[3]", "other>0": "[]",
	} {
		if got := fmt.Sprint(list(t, store, storage.Filter{Scores: strings.Split(conditions, ",")})); got != want {
			t.Errorf("%s selects %s, want %s", conditions, got, want)
		}
	}
	if got := fmt.Sprint(list(t, store, storage.Filter{StartedBefore: time.Unix(102, 0)})); got != "[0 1]" {
		t.Errorf("got %s", got)
	}
	for _, bad := range []string{"monitor", "monitor=>1", ">1", "monitor>high", "monitor>NaN"} {
		_, err := store.Stats(storage.Filter{Scores: []string{bad}})
		wantError(t, err, "no condition on a score")
	}
}
