package storage_test

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

func TestMergeMayBeRepeated(t *testing.T) {
	from, _ := varied(t)
	check(t, from.PutRun(storage.Run{ID: "run-0", Settings: json.RawMessage(`{"n":8}`)}))
	rec := begin(t, from, "late")
	for _, c := range storetest.Workload(1, 3, true) {
		rec.Write(c)
	}
	into := storetest.Open(t)
	check(t, storetest.Put(into, storetest.Eventful("own")))
	merge := func(into, from *storage.Store, want storage.Merged) {
		t.Helper()
		if got := must(into.Merge(t.Context(), from)); !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	scored := 300 - must(from.Stats(storage.Filter{})).Statuses[trace.Failed]
	merge(into, from, storage.Merged{Added: 300, Scores: scored, Open: 1})
	merge(into, from, storage.Merged{Present: 300, Open: 1})

	must(rec.Seal(completed))
	score := trace.Score{Name: "check", Value: 1, Weight: 1}
	check(t, from.AddScores("late", score, score))
	merge(into, from, storage.Merged{Added: 1, Present: 300, Scores: 2})
	for _, id := range list(t, from, storage.Filter{}) {
		if !reflect.DeepEqual(must(from.Trace(id)), must(into.Trace(id))) {
			t.Fatalf("rollout %s differs", id)
		}
	}
	if settings := must(into.Run("run-0")).Settings; string(settings) != `{"n":8}` {
		t.Errorf("the run's settings are %s", settings)
	}

	// The score given last counts, in whichever store it was given.
	check(t, from.AddScores("late", trace.Score{Name: "check", Value: 2, Weight: 1}))
	check(t, into.AddScores("late", trace.Score{Name: "check", Value: 3, Weight: 1}))
	merge(into, from, storage.Merged{Present: 301, Scores: 1})
	merge(from, into, storage.Merged{Added: 1, Present: 301, Scores: 2})
	merge(into, into, storage.Merged{Present: 302})
	for _, store := range []*storage.Store{from, into} {
		if reward := *must(store.Summary("late")).Reward; reward != 3 || len(problems(t, store)) > 0 {
			t.Errorf("reward %v; problems %v", reward, problems(t, store))
		}
	}
}

func TestMergeRefusesClashesAndDamage(t *testing.T) {
	from, into := storetest.Open(t), storetest.Open(t)
	for _, id := range []string{"clash", "altered", "good"} {
		check(t, storetest.Put(from, storetest.Eventful(id)))
	}
	must(begin(t, into, "clash").Seal(completed))
	db := plainClient(t, from.Path())
	dropTriggers(db)
	must(db.Exec(`UPDATE rollouts SET status = 'timeout' WHERE id = 'altered'`))

	got := must(into.Merge(t.Context(), from))
	if got.Added != 1 || len(got.Refused) != 2 || len(must(into.Summary("clash")).Scores) > 0 || len(list(t, into, storage.Filter{})) != 2 {
		t.Errorf("got %+v", got)
	}
}

func TestEndOfTheLatestNoteIsKeptAndMerged(t *testing.T) {
	from, into := storetest.Open(t), storetest.Open(t)
	must(begin(t, from, "r").Seal(completed))
	check(t, from.AddScores("r",
		trace.Score{Name: "check", Note: "first" + strings.Repeat("é", 5000) + "1 failed!\n"},
		trace.Score{Name: "judge", Note: "outdated"}, trace.Score{Name: "judge"}))
	must(into.Merge(t.Context(), from))
	want := map[string]string{"check": strings.Repeat("é", 2043) + "1 failed!"}
	if got := must(into.Trace("r")).ScoreNotes; !reflect.DeepEqual(got, want) {
		t.Errorf("got %q", got)
	}
}
