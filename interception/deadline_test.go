package interception_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/upstream"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// slowModel gives each call the next of its behaviours, and then the last for ever.
type slowModel struct{ calls []slowCall }

// slowCall answers after a time: with an error if it has a status. If it has an event,
// it streams that instead, again and again at such intervals.
type slowCall struct {
	after  time.Duration
	status int
	event  string
}

func (m *slowModel) RoundTrip(r *http.Request) (*http.Response, error) {
	call := m.calls[0]
	if len(m.calls) > 1 {
		m.calls = m.calls[1:]
	}
	body, w := io.Pipe()
	resp := &http.Response{StatusCode: max(call.status, http.StatusOK), Header: http.Header{}, Body: body}
	if call.event != "" {
		resp.Header.Set("Content-Type", "text/event-stream")
	}
	go func() {
		defer w.Close()
		for {
			select {
			case <-r.Context().Done():
				return
			case <-time.After(call.after):
			}
			if call.event == "" {
				io.WriteString(w, `{"choices":[{"message":{"content":"ok"}}]}`)
				return
			}
			io.WriteString(w, call.event+"\n\n")
		}
	}()
	return resp, nil
}

// Each rollout has 30 minutes on synctest's clock, and an agent that never stops asking.
func TestWhoseDeadlineItIs(t *testing.T) {
	usual, never := slowCall{after: 7 * time.Second}, slowCall{after: 24 * time.Hour}
	for name, c := range map[string]struct {
		calls []slowCall
		// works is how long the agent takes after the first reply.
		works  time.Duration
		status trace.Status
	}{
		"it passes in a command":         {[]slowCall{usual}, time.Hour, trace.Timeout},
		"in a reply of the usual length": {[]slowCall{{after: 7 * time.Minute}}, 0, trace.Timeout},
		"in one that is a little longer": {[]slowCall{usual, never}, 29*time.Minute + 20*time.Second, trace.Timeout},
		"in one that streams on and on":  {[]slowCall{{after: time.Second, event: `data: {"choices":[{"delta":{"content":"la"}}]}`}}, 0, trace.Timeout},

		"the model gives nothing":     {[]slowCall{never}, 0, trace.Failed},
		"nothing but keep-alives":     {[]slowCall{{after: time.Second, event: `data: {"choices":[{"delta":{}}]}`}}, 0, trace.Failed},
		"it stalls late":              {[]slowCall{usual, never}, 27 * time.Minute, trace.Failed},
		"it was slow, and stalls":     {[]slowCall{{after: 10 * time.Minute}, never}, 0, trace.Failed},
		"it has just begun to fail":   {[]slowCall{usual, {status: 503}}, 29*time.Minute + 50*time.Second, trace.Failed},
		"it failed for long, earlier": {[]slowCall{{after: 20 * time.Minute, status: 500}, usual}, time.Hour, trace.Failed},
	} {
		for _, byTrainer := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				store, err := storage.Open(filepath.Join(t.TempDir(), "t.db"), storage.Options{})
				must(t, err)
				defer store.Close()
				model := ic.Model{URLs: []string{"http://model.invalid"}, Timeout: 2 * time.Hour}
				server, err := ic.NewServer(upstream.WithStandIn(t.Context(), &slowModel{c.calls}), ic.Config{Store: store, Model: model})
				must(t, err)
				defer server.Close(t.Context())
				session, err := server.Open(t.Context(), ic.Options{Timeout: map[bool]time.Duration{false: 30 * time.Minute}[byTrainer]})
				must(t, err)
				go func() {
					for wait := c.works; ; wait = 0 {
						req := httptest.NewRequest(http.MethodPost, session.Path()+chat, strings.NewReader(`{"messages":[{"role":"user","content":"go"}]}`))
						req.Header.Set("X-Api-Key", session.Key())
						server.ServeHTTP(httptest.NewRecorder(), req)
						select {
						case <-session.Done():
							return
						case <-time.After(wait + time.Millisecond):
						}
					}
				}()
				time.Sleep(30*time.Minute + time.Millisecond)
				summary, err := session.Seal(t.Context(), trace.Ending{Status: trace.Timeout})
				must(t, err)
				if summary.Status != c.status || (summary.Cause == trace.CauseModel) != (c.status == trace.Failed) {
					t.Errorf("%s (the trainer's own: %t): got %+v", name, byTrainer, summary.Ending)
				}
			})
		}
	}
}
