package interception_test

import (
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// The times are those of synctest's clock, which jumps.
func TestPauseDoesNotUseUpTheTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, err := storage.Open(filepath.Join(t.TempDir(), "t.db"), storage.Options{})
		must(t, err)
		defer store.Close()
		server, err := ic.NewServer(t.Context(), ic.Config{Store: store})
		must(t, err)
		defer server.Close(t.Context())
		began := time.Now()
		session, err := server.Open(t.Context(), ic.Options{Timeout: 3 * time.Second})
		must(t, err)
		time.AfterFunc(time.Second, func() { server.UpdateModel(ic.ModelUpdate{Paused: new(true)}) })
		time.AfterFunc(11*time.Second, func() { server.UpdateModel(ic.ModelUpdate{Paused: new(false)}) })
		<-session.Done()
		equal(t, "time to the ending", time.Since(began), 13*time.Second)
		summary, err := session.Seal(t.Context(), trace.Ending{})
		must(t, err)
		equal(t, "status", summary.Status, trace.Timeout)
	})
}

func TestPartHasALimitOfItsOwnAndTheRolloutGoesOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, err := storage.Open(filepath.Join(t.TempDir(), "t.db"), storage.Options{})
		must(t, err)
		defer store.Close()
		server, err := ic.NewServer(t.Context(), ic.Config{Store: store})
		must(t, err)
		defer server.Close(t.Context())
		session, err := server.Open(t.Context(), ic.Options{})
		must(t, err)
		began := time.Now()
		part, done := session.Part(t.Context(), 3*time.Second)
		time.AfterFunc(time.Second, func() { server.UpdateModel(ic.ModelUpdate{Paused: new(true)}) })
		time.AfterFunc(11*time.Second, func() { server.UpdateModel(ic.ModelUpdate{Paused: new(false)}) })
		<-part.Done()
		done()
		equal(t, "time to the end of the part", time.Since(began), 13*time.Second)
		equal(t, "has no ending", session.Ending() == nil, true)
	})
}

func TestLaterPartDoesNotHideAFaultOfTheModel(t *testing.T) {
	a := newWorld(t, with(), fault(400, `{"error": {"message": "no"}}`)).open(ic.Options{})
	_, done := a.Part(t.Context(), 0)
	a.history = []trace.Message{user("Go.")}
	a.send()
	done()
	if end := a.Ending(); end == nil || end.Cause != trace.CauseModel {
		t.Errorf("got %+v", end)
	}
}
