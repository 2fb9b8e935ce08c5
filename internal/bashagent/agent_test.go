package bashagent_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/interpose/interpose/internal/bashagent"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/toolhook"
	"github.com/interpose/interpose/trace"
)

const key = "the-rollouts-key"

// play runs the agent in a new folder.
func play(t *testing.T, model, tool http.Handler) error {
	t.Chdir(t.TempDir())
	mux := http.NewServeMux()
	mux.Handle("/tool", tool)
	mux.Handle("/", model)
	server := httptest.NewServer(mux)
	defer server.Close()
	job, _ := json.Marshal(bashagent.Job{
		URL: server.URL, Key: key, Hooks: true, Turns: []trace.Content{trace.Text("go")}, Limits: bashagent.Limits{Timeout: time.Minute, Output: 1 << 20},
	})
	return bashagent.Main(t.Context(), bytes.NewReader(job), io.Discard)
}

func command(text string) string { return fmt.Sprintf(`{"command":%q}`, text) }

func modelOf(steps ...scripted.Step) *scripted.Model {
	return &scripted.Model{Record: true, Next: scripted.New(scripted.Conversation{Steps: steps}).Next}
}

func TestEveryCallIsAskedAboutAndTheAnswerObeyed(t *testing.T) {
	answers := map[string]string{
		"before answered": `{"action":"rewrite","content":" made up. "}`,
		"before changed":  `{"action":"allow","arguments":{"command":"echo changed"}}`,
		"after rewritten": `{"action":"rewrite","content":""}`,
	}
	model := modelOf(scripted.Step{Calls: []scripted.Call{
		{ID: "answered", Name: "bash", Arguments: command("touch marker")},
		{ID: "changed", Name: "bash", Arguments: command("touch marker")},
		{ID: "rewritten", Name: "bash", Arguments: command("echo secret; false")},
		{ID: "invalid", Name: "bash", Arguments: "{"},
	}})
	var mu sync.Mutex
	var asked []string
	err := play(t, model, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		q, _ := toolhook.ParseRequest(body)
		mu.Lock()
		defer mu.Unlock()
		asked = append(asked, fmt.Sprint(q.Phase, " ", q.ToolCallID, " ", q.IsError))
		answer, ok := answers[string(q.Phase)+" "+q.ToolCallID]
		if !ok {
			answer = `{"action":"allow"}`
		}
		io.WriteString(w, answer)
	}))
	if _, missing := os.Stat("marker"); err != nil || missing == nil {
		t.Fatalf("error %v; marker: %v", err, missing)
	}
	want := []string{
		"before answered false", "before changed false", "after changed false",
		"before rewritten false", "after rewritten true", "before invalid false", "after invalid true",
	}
	if !slices.Equal(asked, want) {
		t.Errorf("asked %q", asked)
	}
	results := model.Requests()[1].Messages[3:]
	if results[0].Text() != " made up. " || results[1].Text() != "changed\n" || results[2].Text() != "" {
		t.Errorf("results: %+v", results)
	}
}

func TestNoCallRunsWithoutAnAllow(t *testing.T) {
	for name, tool := range map[string]http.HandlerFunc{
		"terminate": func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, `{"action":"terminate"}`) },
		"empty":     func(http.ResponseWriter, *http.Request) {},
		"error":     http.NotFound,
		"hang-up":   func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
	} {
		t.Run(name, func(t *testing.T) {
			err := play(t, modelOf(scripted.Step{Shell: []string{"touch marker", "touch marker"}}), tool)
			if _, missing := os.Stat("marker"); missing == nil || err == nil || !strings.HasPrefix(err.Error(), "call call_0_0_0:") {
				t.Errorf("error %v; marker: %v", err, missing)
			}
		})
	}
}

func TestRetriesAreMarkedAndStopWhenTold(t *testing.T) {
	marks := make(chan string, 10)
	err := play(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mark := r.Header.Get("X-Stainless-Retry-Count")
		marks <- mark
		switch mark {
		case "0":
			panic(http.ErrAbortHandler)
		case "2":
			w.Header().Set("X-Should-Retry", "false")
		}
		http.Error(w, "busy", http.StatusServiceUnavailable)
	}), http.NotFoundHandler())
	if len(marks) != 3 || <-marks+<-marks+<-marks != "012" || err == nil || !strings.Contains(err.Error(), "busy") {
		t.Errorf("error %v", err)
	}
}
