package interception_test

import (
	"context"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/storage"
)

// The times are those of synctest's clock, which jumps. No model is called.
func TestAPauseStopsTheClocksOfThoseWhoMayWaitForIt(t *testing.T) {
	for name, c := range map[string]struct {
		opts        ic.Options
		intercepted time.Duration
		want        time.Duration
	}{
		"another model":  {want: 3 * time.Second},
		"its own":        {opts: ic.Options{NamedModel: "b"}, want: 13 * time.Second},
		"an agent's":     {opts: ic.Options{AgentModels: map[string]string{"critic": "b"}}, want: 13 * time.Second},
		"a judge's, say": {intercepted: 5 * time.Second, want: 7 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			store, err := storage.Open(filepath.Join(t.TempDir(), "t.db"), storage.Options{})
			must(t, err)
			defer store.Close()
			slow := ic.Interceptor{Name: "slow", OnStart: func(context.Context, *ic.Rollout) error {
				time.Sleep(c.intercepted)
				return nil
			}}
			models := map[string]ic.Model{"b": {URLs: []string{"http://127.0.0.1:1"}}}
			server, err := ic.NewServer(t.Context(), ic.Config{Store: store, Models: models, Interceptors: []ic.Interceptor{slow}})
			must(t, err)
			defer server.Close(t.Context())

			began := time.Now()
			time.AfterFunc(time.Second, func() { server.UpdateNamedModel("b", ic.ModelUpdate{Paused: new(true)}) })
			time.AfterFunc(11*time.Second, func() { server.UpdateNamedModel("b", ic.ModelUpdate{Paused: new(false)}) })
			c.opts.Timeout = 3 * time.Second
			session, err := server.Open(t.Context(), c.opts)
			must(t, err)
			<-session.Done()
			equal(t, name, time.Since(began), c.want)
		})
	}
}
