package storage_test

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// formatOne returns a copy of the store that the first release wrote. It has four rollouts.
func formatOne(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "store")
	check(t, os.WriteFile(path, must(os.ReadFile("../tests/release/testdata/format-1/store.db")), 0o666))
	return path
}

func TestAnOlderFormatIsReadWithoutAChange(t *testing.T) {
	for _, folder := range []string{"writable", "read-only"} {
		t.Run(folder, func(t *testing.T) {
			path, into := formatOne(t), storetest.Open(t)
			before := must(os.ReadFile(path))
			if folder == "read-only" {
				storage.ForbidWriting(t)
			}
			store := open(t, path, storage.Options{ReadOnly: true})
			if got := must(into.Merge(t.Context(), store)); got.Added != 4 || len(problems(t, store)) > 0 {
				t.Errorf("merged %+v; problems %v", got, problems(t, store))
			}
			must(store.Stats(storage.Filter{Run: must(store.Runs())[0].ID}))
			check(t, store.Close())
			if !bytes.Equal(before, must(os.ReadFile(path))) || len(files(t, filepath.Dir(path))) != 1 {
				t.Errorf("the file was changed, or has company: %v", files(t, filepath.Dir(path)))
			}
		})
	}
}

func TestTheLogOfAKilledOlderReleaseIsReadAndLeftAlone(t *testing.T) {
	live, path := formatOne(t), filepath.Join(t.TempDir(), "killed")
	must(plainClient(t, live).Exec(`INSERT INTO runs (id, started) VALUES ('only in the log', 0)`))
	for _, suffix := range []string{"", "-wal"} {
		check(t, os.WriteFile(path+suffix, must(os.ReadFile(live+suffix)), 0o666))
	}
	before := must(os.ReadFile(path))
	store := open(t, path, storage.Options{ReadOnly: true})
	must(store.Run("only in the log"))
	check(t, store.Close())
	if !bytes.Equal(before, must(os.ReadFile(path))) {
		t.Error("the file was changed")
	}
}

func TestARolloutKeepsItsFormatAndDigest(t *testing.T) {
	path := formatOne(t)
	reader := open(t, path, storage.Options{ReadOnly: true})
	want := must(reader.Trace("completed"))

	migrated, merged := open(t, path, storage.Options{}), storetest.Open(t)
	must(must(migrated.Begin(trace.Header{ID: "new", Settings: []byte(`{"max_turns":3}`)})).Seal(completed))
	must(merged.Merge(t.Context(), migrated))

	for name, store := range map[string]*storage.Store{"migrated": migrated, "merged": merged, "read since before the migration": reader} {
		if found := problems(t, store); len(found) > 0 || !reflect.DeepEqual(want, must(store.Trace("completed"))) {
			t.Errorf("%s: the trace differs, or has problems: %v", name, found)
		}
		if got := must(store.Summary("new")).Settings; string(got) != `{"max_turns":3}` {
			t.Errorf("%s: the settings are %s", name, got)
		}
		formats := must(store.Ask(`SELECT group_concat(coalesce(format, 1)) FROM rollouts WHERE id IN ('completed', 'new')`))
		if formats != "1,2" {
			t.Errorf("%s: the formats are %s", name, formats)
		}
	}

	db := plainClient(t, merged.Path())
	dropTriggers(db)
	must(db.Exec(`UPDATE rollouts SET format = iif(id = 'new', NULL, 2) WHERE id IN ('completed', 'new')`))
	if found := problems(t, merged); len(found) != 2 {
		t.Errorf("with their formats swapped, verify found %v", found)
	}
}

func TestAReaderSeesWhatALaterFormatAddsAsEmpty(t *testing.T) {
	path := formatOne(t)
	storage.AddMigration(t, `CREATE TABLE remarks (text); ALTER TABLE scores ADD COLUMN remark TEXT NOT NULL DEFAULT 'none'`)
	reader := open(t, path, storage.Options{ReadOnly: true})
	const query = `SELECT (SELECT count(text) FROM remarks) || ' ' || (SELECT max(remark) FROM scores)`
	if got := must(reader.Ask(query)); got != "0 none" {
		t.Errorf("before the migration: %s", got)
	}
	open(t, path, storage.Options{})
	must(plainClient(t, path).Exec(`INSERT INTO remarks VALUES ('a');
		INSERT INTO scores (rollout, name, value, weight, error, added, remark) VALUES (1, '', 0, 0, '', 0, 'some')`))
	if got := must(reader.Ask(query)); got != "1 some" {
		t.Errorf("after it: %s", got)
	}
}

func TestAFailedMigrationChangesNothing(t *testing.T) {
	path := formatOne(t)
	before := must(os.ReadFile(path))
	storage.AddMigration(t, `CREATE TABLE remarks (x); nonsense`)
	_, err := storage.Open(path, storage.Options{})
	wantError(t, err, "migrate to schema version")
	if !bytes.Equal(before, must(os.ReadFile(path))) {
		t.Error("the file was changed")
	}
}
