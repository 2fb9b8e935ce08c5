package control

import (
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"testing"

	"github.com/interpose/interpose/interception"
)

const (
	sessionKey = "session-key-of-the-test"
	chatPath   = "/v1/chat/completions"
)

func withSessions(c *Config, _ *interception.Config) {
	c.Sessions = Sessions{Header: "X-Session-ID", Key: sessionKey, ModelName: "m"}
}

// atRoot posts to a model route at the root, and checks the reply. It may be called from any goroutine.
func (f *fixture) atRoot(status int, text, key, path, body string, values ...string) {
	f.Helper()
	req, _ := http.NewRequest(http.MethodPost, f.url+path, strings.NewReader(body))
	req.Header.Set("Authorization", "Bearer "+key)
	req.Header["X-Session-Id"] = values
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		f.Error(err)
		return
	}
	defer resp.Body.Close()
	reply, _ := io.ReadAll(resp.Body)
	if resp.StatusCode != status || !strings.Contains(string(reply), text) {
		f.Errorf("%s as %.20q: got %d %s, want %d with %s", path, values, resp.StatusCode, reply, status, text)
	}
}

func TestEachSessionValueIsOneRollout(t *testing.T) {
	f := start(t, withSessions)
	values := []string{"a", "task 7/try%2F1?é"}
	var wg sync.WaitGroup
	for i := range 8 {
		wg.Go(func() { f.atRoot(200, "hello", sessionKey, chatPath, question, values[i%2]) })
	}
	wg.Wait()
	for _, value := range values {
		f.atRoot(200, "hello", sessionKey, "/v1/messages", `{"max_tokens":9,"messages":[{"role":"user","content":"a"}]}`, value)
		f.atRoot(200, "hello", sessionKey, "/v1/responses", `{"input":"b"}`, value)
		f.atRoot(200, "hello", "", "/v1beta/models/m:generateContent?key="+sessionKey, `{"contents":[{"parts":[{"text":"c"}]}]}`, value)
	}
	if n := len(f.cfg.Server.Sessions()); n != 2 {
		t.Fatalf("two values opened %d rollouts", n)
	}

	f.expect(200, `"turns":7`, "GET /api/sessions/a", "")
	req, _ := http.NewRequest(http.MethodGet, f.url+"/api/sessions/"+url.PathEscape(values[1]), nil)
	req.Header.Set("Authorization", "Bearer "+adminKey)
	resp, err := http.DefaultClient.Do(req)
	must(t, err)
	defer resp.Body.Close()
	if reply, _ := io.ReadAll(resp.Body); !strings.Contains(string(reply), `{"session":"`+values[1]) {
		t.Errorf("a value that needs escapes gave %s", reply)
	}

	id := f.call("GET /api/sessions/a", "")["id"].(string)
	f.call("POST /api/rollouts/"+id+"/seal", `{"reward":1}`)
	f.atRoot(410, "has been used, by rollout "+id, sessionKey, chatPath, question, "a")
	f.expect(409, "has been used", "POST /api/rollouts", `{"session":"a"}`)
	f.expect(200, `"reward":1`, "GET /api/sessions/a", "")
}

func TestASessionCanBeOpenedAheadWithItsTask(t *testing.T) {
	f := start(t, withSessions)
	r := f.open(`{"session":"s","task":{"id":"t1"},"group":"g"}`)
	f.expect(409, r.id, "POST /api/rollouts", `{"session":"s"}`)
	f.atRoot(200, "hello", sessionKey, chatPath, question, "s")
	if got := f.call("GET /api/sessions/s", ""); got["id"] != r.id || got["task_id"] != "t1" || got["turns"] != 1.0 {
		t.Errorf("got %v", got)
	}
	start(t).expect(400, "--session-header", "POST /api/rollouts", `{"session":"s"}`)
}

func TestRefusedSessionRequestsOpenNothing(t *testing.T) {
	f := start(t, withSessions)
	f.atRoot(400, "X-Session-ID: this header is missing", sessionKey, chatPath, question)
	f.atRoot(400, "X-Session-ID: this header is missing", sessionKey, chatPath, question, "")
	f.atRoot(400, "several values", sessionKey, chatPath, question, "a", "b")
	f.atRoot(400, "256 bytes", sessionKey, chatPath, question, strings.Repeat("a", 257))
	f.atRoot(401, "INTERPOSE_SESSION_KEY", adminKey, chatPath, question, "a")
	f.atRoot(404, "not a route", sessionKey, "/v1/embeddings", question, "a")
	if status, reply := f.send(sessionKey, "GET /v1/models", ""); status != 200 || !strings.Contains(string(reply), `"m"`) {
		t.Errorf("the models are %d %s", status, reply)
	}
	f.expect(404, "no request has had", "GET /api/sessions/a", "")
	if n := len(f.cfg.Server.Sessions()); n != 0 {
		t.Errorf("%d rollouts are open", n)
	}
}

func TestTheSessionKeyOpensNoOtherRoute(t *testing.T) {
	f := start(t, withSessions)
	r := f.open("")
	routes := []string{"POST /r/" + r.id + chatPath}
	for _, route := range f.routes.Routes() {
		if strings.HasPrefix(route.Path, "/api/") {
			routes = append(routes, route.Method+" "+strings.ReplaceAll(route.Path, ":id", r.id))
		}
	}
	for _, route := range routes {
		if status, _ := f.send(sessionKey, route, ""); status != 401 {
			t.Errorf("%s answers %d to the session key", route, status)
		}
	}
	for _, bad := range []Sessions{{Header: "X-S", Key: adminKey}, {Header: "X-S: a", Key: "k"}, {Header: "x-api-key", Key: "k"}} {
		if bad.Check(adminKey) == nil {
			t.Errorf("%+v was accepted", bad)
		}
	}
}
