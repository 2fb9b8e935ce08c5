package storage_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/mattn/go-sqlite3"

	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/storage"
)

func files(t *testing.T, dir string) (names []string) {
	for _, entry := range must(os.ReadDir(dir)) {
		names = append(names, entry.Name())
	}
	return names
}

func TestAFileThatIsNotOursIsRefusedAndLeftAlone(t *testing.T) {
	write := func(text string) func(string) {
		return func(path string) { check(t, os.WriteFile(path, []byte(text), 0o666)) }
	}
	database := func(statements string) func(string) {
		return func(path string) {
			db := plainClient(t, path)
			must(db.Exec(statements))
			db.Close()
		}
	}
	for name, c := range map[string]struct {
		make func(path string)
		want string
	}{
		"text":         {write(`{"prompt": "a task file, given as the store by mistake"}`), "not an interpose trace store"},
		"one byte":     {write("\n"), "not an interpose trace store"},
		"database":     {database(`CREATE TABLE rollouts (x)`), "not an interpose trace store"},
		"WAL database": {database(`PRAGMA journal_mode = WAL; CREATE TABLE t (x)`), "not an interpose trace store"},
		"another's ID": {database(`PRAGMA application_id = 7; PRAGMA user_version = 1`), "not an interpose trace store"},
		"newer version": {func(path string) {
			open(t, path, storage.Options{}).Close()
			database(`PRAGMA user_version = 99`)(path)
		}, "upgrade interpose"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			path := filepath.Join(dir, "file")
			c.make(path)
			before := must(os.ReadFile(path))
			for _, readOnly := range []bool{false, true} {
				_, err := storage.Open(path, storage.Options{ReadOnly: readOnly})
				wantError(t, err, c.want)
				wantError(t, err, path)
			}
			if !bytes.Equal(before, must(os.ReadFile(path))) || len(files(t, dir)) != 1 {
				t.Errorf("the file was changed, or has company: %v", files(t, dir))
			}
		})
	}
}

func TestReadingCreatesAndChangesNothing(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "store")
	if _, err := storage.Open(path, storage.Options{ReadOnly: true}); !errors.Is(err, fs.ErrNotExist) || len(files(t, dir)) > 0 {
		t.Fatalf("a missing store gave %v, and left %v", err, files(t, dir))
	}
	_, err := storage.Open(dir, storage.Options{})
	wantError(t, err, "not a regular file")

	check(t, storetest.Fill(path, 3))
	before := must(os.ReadFile(path))
	store := open(t, path, storage.Options{ReadOnly: true})
	must(store.Trace(list(t, store, storage.Filter{})[2]))
	_, err = store.Begin(storetest.Small(9).Header)
	wantError(t, err, "reading only")
	check(t, store.Close())
	if !bytes.Equal(before, must(os.ReadFile(path))) || len(files(t, dir)) != 1 {
		t.Errorf("the file was changed, or has company: %v", files(t, dir))
	}
}

func TestAReaderWithoutLocksNoticesAWriter(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "store")
	check(t, storetest.Fill(path, 2))
	storage.ForbidWriting(t)
	reader := open(t, path, storage.Options{ReadOnly: true})
	check(t, reader.Index(t.Context()))
	if got := list(t, reader, storage.Filter{Search: "needle1"}); len(got) != 1 || len(files(t, dir)) != 1 {
		t.Fatalf("found %v, and left %v", got, files(t, dir))
	}

	writer := open(t, path, storage.Options{})
	begin(t, writer, "new")
	_, err := reader.Revision()
	wantError(t, err, "written since it was opened")
	check(t, writer.Close())
	_, err = reader.Trace(storetest.Small(0).ID)
	wantError(t, err, "written since it was opened")
}

// Before 3.51.3, a checkpoint beside another connection's commit could damage a file in WAL mode.
func TestSQLiteIsRecentEnoughForManyWriters(t *testing.T) {
	if version, number, _ := sqlite3.Version(); number < 3_051_003 {
		t.Errorf("this is SQLite %s", version)
	}
}

func TestOddFileNames(t *testing.T) {
	for _, name := range []string{"a b.db", "a?mode=memory", "a#b", "100%25", "file:x", ":memory:", "größe 検証", "a&b=c;d'\"", "-x", "\xff\n"} {
		dir := t.TempDir()
		t.Chdir(dir)
		if os.WriteFile(name, nil, 0o666) != nil {
			continue // some file systems take only UTF-8
		}
		check(t, os.Remove(name))
		check(t, storetest.Fill(name, 1))
		if got := files(t, dir); !slices.Equal(got, []string{name}) {
			t.Errorf("the store %q left %q", name, got)
		}
		if got := list(t, open(t, name, storage.Options{ReadOnly: true}), storage.Filter{}); len(got) != 1 {
			t.Errorf("the store %q holds %v", name, got)
		}
	}
}

func TestManyCreateOneStoreAtOnce(t *testing.T) {
	for range 5 {
		path := filepath.Join(t.TempDir(), "new folder", "store")
		var wg sync.WaitGroup
		for i := range 6 {
			wg.Go(func() {
				store, err := storage.Open(path, storage.Options{})
				if err == nil {
					err = errors.Join(storetest.Put(store, storetest.Small(i)), store.Close())
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		if got := list(t, open(t, path, storage.Options{ReadOnly: true}), storage.Filter{}); len(got) != 6 {
			t.Errorf("the store holds %v", got)
		}
	}
}

func TestSyncMakesEveryCommitWaitForTheDisk(t *testing.T) {
	for sync, want := range map[bool]string{false: "wal 1", true: "wal 2"} {
		store := open(t, filepath.Join(t.TempDir(), "store"), storage.Options{Sync: sync})
		if got := fmt.Sprint(must(store.Setting("journal_mode")), " ", must(store.Setting("synchronous"))); got != want {
			t.Errorf("Sync %t: journal mode and synchronous are %s, want %s", sync, got, want)
		}
	}
}
