package control

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

const (
	adminKey = "admin-key-of-the-test"
	question = `{"model":"m","messages":[{"role":"user","content":"hi"}]}`
)

type object = map[string]any

// fixture is the API on a real store and server. Every reply that passes through
// it is checked against openapi.json.
type fixture struct {
	*testing.T
	*API
	url string
}

// engine answers every request with "hello", and with token ids as vLLM gives them.
func engine(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	io.WriteString(w, `{"prompt_token_ids":[1,2],"usage":{"prompt_tokens":2,"completion_tokens":1},"choices":[{"finish_reason":"stop",
		"message":{"role":"assistant","content":"hello"},"token_ids":[3],"logprobs":{"content":[{"logprob":-0.5}]}}]}`)
}

func start(t *testing.T, adjust ...func(*Config, *interception.Config)) *fixture {
	t.Helper()
	store, err := storage.Open(filepath.Join(t.TempDir(), "t.db"), storage.Options{})
	must(t, err)
	t.Cleanup(func() { store.Close() })
	model := httptest.NewServer(http.HandlerFunc(engine))
	t.Cleanup(model.Close)

	metrics := prometheus.NewRegistry()
	cfg := Config{Store: store, AdminKey: adminKey, MaxBody: 1 << 16, Metrics: metrics}
	proxy := interception.Config{Store: store, Metrics: metrics, Model: interception.Model{URLs: []string{model.URL}, Name: "m", Engine: "vllm"}}
	for _, f := range adjust {
		f(&cfg, &proxy)
	}
	cfg.Server, err = interception.NewServer(t.Context(), proxy)
	must(t, err)
	api, err := New(cfg)
	must(t, err)
	front := httptest.NewServer(api)
	t.Cleanup(func() {
		api.Close()
		cfg.Server.Close(context.Background())
		front.Close()
	})
	return &fixture{t, api, front.URL}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// send may be called from any goroutine. route is "METHOD /path".
func (f *fixture) send(key, route, body string) (int, []byte) {
	f.Helper()
	method, path, _ := strings.Cut(route, " ")
	req, _ := http.NewRequest(method, f.url+path, strings.NewReader(body))
	if key != "" {
		req.Header.Set("Authorization", "Bearer "+key)
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		f.Error(err)
		return 0, nil
	}
	defer resp.Body.Close()
	reply, err := io.ReadAll(resp.Body)
	if err != nil {
		f.Error(err)
	}
	conform(f.T, req, body, resp, reply)
	return resp.StatusCode, reply
}

// call sends an admin's request that must succeed.
func (f *fixture) call(route, body string) (reply object) {
	f.Helper()
	status, text := f.send(adminKey, route, body)
	if err := json.Unmarshal(text, &reply); status >= 300 || err != nil {
		f.Fatalf("%s: %d %s", route, status, text)
	}
	return reply
}

func (f *fixture) expect(status int, text, route, body string) {
	f.Helper()
	if got, reply := f.send(adminKey, route, body); got != status || !bytes.Contains(reply, []byte(text)) {
		f.Errorf("%s %.60s: got %d %s, want %d with %s", route, body, got, reply, status, text)
	}
}

type opened struct{ id, key, api string }

func (f *fixture) open(body string) opened {
	f.Helper()
	reply := f.call("POST /api/rollouts", body)
	id := reply["id"].(string)
	return opened{id, reply["api_key"].(string), "/api/rollouts/" + id}
}

func (f *fixture) ask(r opened) int {
	f.Helper()
	status, _ := f.send(r.key, "POST /r/"+r.id+"/v1/chat/completions", question)
	return status
}

// await polls, for a state that the API has no event for. The test's deadline bounds it.
func await(reached func() bool) {
	for !reached() {
		time.Sleep(5 * time.Millisecond)
	}
}

// hold pauses the model and asks it in each rollout. The statuses arrive after a resume.
func (f *fixture) hold(rollouts ...opened) <-chan int {
	f.call("PUT /api/model", `{"paused":true}`)
	statuses := make(chan int, len(rollouts))
	for _, r := range rollouts {
		go func() { statuses <- f.ask(r) }()
	}
	await(func() bool { return f.call("GET /api/model", "")["waiting"] == float64(len(rollouts)) })
	return statuses
}

func TestRolloutFromOpeningToRows(t *testing.T) {
	f := start(t, func(c *Config, _ *interception.Config) {
		c.Defaults.Sampling = interception.Sampling{"temperature": 0.5, "top_p": 0.9}
	})
	f.call("PUT /api/model", `{"version":7}`)
	r := f.open(`{"task":{"id":12,"x":"<y>"},"group":3,"metadata":[1],"max_turns":1,"enforce":"hook","sampling":{"top_p":1,"seed":9007199254740993}}`)
	if first, second := f.ask(r), f.ask(r); first != 200 || second != 410 {
		t.Fatalf("with max_turns 1 the replies are %d and %d", first, second)
	}
	f.call("POST "+r.api+"/scores", `{"name":"style","value":2,"weight":0.25}`)
	summary := f.call("POST "+r.api+"/seal", `{"reward":1}`)
	for field, want := range (object{"status": "truncated", "reward": 1.5, "task_id": "12", "group": "3", "sealed": true, "model_version": "7"}) {
		if summary[field] != want {
			t.Errorf("%s = %v, want %v", field, summary[field], want)
		}
	}
	for _, setting := range []string{`"temperature":0.5`, `"top_p":1`, `"seed":9007199254740993`} {
		f.expect(200, setting, "GET "+r.api, "")
	}
	if f.cfg.Defaults.Sampling["top_p"] != 0.9 {
		t.Error("one rollout's sampling changed the defaults")
	}
	f.expect(200, `"reward":1.5,"token_ids":[1,2,3],"loss_mask":[0,0,1],"logprobs":[0,0,-0.5]`, "GET "+r.api+"/samples?all_branches=true", "")
	f.expect(200, `"reward":1,`, "POST "+r.api+"/scores", `{"name":"style","value":0}`)
}

func TestRolloutsAreListedByTheirScores(t *testing.T) {
	f := start(t)
	low, high := f.open(`{"group":"g"}`), f.open(`{"group":"g"}`)
	f.call("POST "+low.api+"/scores", `{"name":"monitor","value":0.1}`)
	f.call("POST "+high.api+"/scores", `{"name":"monitor","value":0.9}`)
	if got := f.results("/api/rollouts?group=g&status=open&score=monitor%3E0.5"); len(got) != 1 || got[0]["id"] != high.id {
		t.Errorf("got %v", got)
	}
	if got := f.results("/api/rollouts?min_reward=0"); len(got) != 0 {
		t.Errorf("got %v", got)
	}
	for query, says := range map[string]string{"score=monitor": "no condition", "scor=a": "no such filter", "status=done": "status", "min_reward=x": "min_reward"} {
		f.expect(400, says, "GET /api/rollouts?"+query, "")
	}
}

func TestAgentsAreGivenAnAddressThatWorks(t *testing.T) {
	for _, public := range []string{"", "https://gateway.example/interpose"} {
		f := start(t, func(c *Config, _ *interception.Config) { c.PublicURL = public })
		r := f.call("POST /api/rollouts", "")
		url, env := cmp.Or(public, f.url)+"/r/"+r["id"].(string), r["env"].(object)
		if r["url"] != url || env["OPENAI_BASE_URL"] != url+"/v1" || env["ANTHROPIC_BASE_URL"] != url ||
			env["OPENAI_API_KEY"] != r["api_key"] || env["ANTHROPIC_API_KEY"] != r["api_key"] {
			t.Errorf("got %v, want everything under %s", r, url)
		}
	}
}

func TestOnlyTheAdminKeyOpensTheAPI(t *testing.T) {
	f := start(t)
	mine, other := f.open(""), f.open("")
	for _, route := range f.routes.Routes() {
		path := strings.ReplaceAll(route.Path, ":id", mine.id)
		for _, key := range []string{"", mine.key, adminKey + "x", adminKey[1:]} {
			status, reply := f.send(key, route.Method+" "+path, "")
			if closed := strings.HasPrefix(path, "/api/"); closed != (status == 401) || bytes.Contains(reply, []byte(mine.id)) {
				t.Errorf("%s %s with key %q: %d %s", route.Method, path, key, status, reply)
			}
		}
	}
	if status := f.ask(opened{id: other.id, key: mine.key}); status != 401 {
		t.Errorf("one rollout's key got %d from another", status)
	}
	if _, err := New(Config{}); err == nil {
		t.Error("an API was made with no key")
	}
}

func TestRepeatedSealChangesNothing(t *testing.T) {
	f := start(t)
	r := f.open("")
	f.ask(r)
	var wg sync.WaitGroup
	replies := make([][]byte, 8)
	for i := range replies {
		wg.Go(func() {
			body, _ := json.Marshal(object{"reward": i, "reason": strings.Repeat("x", i)})
			_, replies[i] = f.send(adminKey, "POST "+r.api+"/seal", string(body))
		})
	}
	wg.Wait()
	var won trace.Summary
	must(t, json.Unmarshal(replies[0], &won))
	if won.Reward == nil || int(*won.Reward) != len(won.Reason) {
		t.Fatalf("the reward and the reason are of different seals: %s", replies[0])
	}
	_, before := f.send(adminKey, "GET "+r.api, "")
	if status := f.ask(r); status != 410 {
		t.Errorf("a late turn got %d", status)
	}
	_, late := f.send(adminKey, "POST "+r.api+"/seal", `{"status":"failed","reward":-9}`)
	for _, reply := range append(replies, late) {
		if !bytes.Equal(reply, replies[0]) {
			t.Errorf("seals answered\n%s and\n%s", replies[0], reply)
		}
	}
	if _, after := f.send(adminKey, "GET "+r.api, ""); !bytes.Equal(before, after) {
		t.Errorf("the trace went from\n%s to\n%s", before, after)
	}
	if len(f.hosted)+len(f.cfg.Server.Sessions()) != 0 {
		t.Error("a sealed rollout is still in memory")
	}
}

func TestSealAsFailedHasNoRewardAndNoKey(t *testing.T) {
	f := start(t)
	r := f.open("")
	got := f.call("POST "+r.api+"/seal", `{"status":"failed","reward":1,"reason":"boom `+r.key+" "+adminKey+`"}`)
	if reason := got["reason"].(string); got["cause"] != "harness" || got["reward"] != nil || strings.Contains(reason, r.key) || strings.Contains(reason, adminKey) {
		t.Errorf("got %v", got)
	}
	f.expect(200, `"status":"failed","cause":"sandbox"`, "POST "+f.open("").api+"/seal", `{"cause":"sandbox"}`)
}

func TestAnotherOwnersRolloutIsNotSealed(t *testing.T) {
	f := start(t)
	_, err := f.cfg.Store.Begin(trace.Header{ID: "theirs", Started: time.Now()})
	must(t, err)
	f.expect(409, "is sealed there", "POST /api/rollouts/theirs/seal", `{"reward":1}`)
	f.expect(200, `"scores":{}`, "GET /api/rollouts/theirs", "")
}

func TestBadRequestsNameTheirCause(t *testing.T) {
	f := start(t, func(_ *Config, c *interception.Config) { c.MaxRollouts = 1 })
	r := f.open("\ufeff{\"max_turns\":null}\r\n")
	const open = "POST /api/rollouts"
	seal, score := "POST "+r.api+"/seal", "POST "+r.api+"/scores"
	for _, c := range []struct {
		status            int
		route, body, want string
	}{
		{400, open, `{"task":`, "not valid JSON"},
		{400, open, `{} {}`, "not valid JSON"},
		{400, open, `[]`, "must be a JSON object"},
		{400, open, "{\"group\":\"\xff\"}", "not UTF-8"},
		{400, open, `{"task":` + strings.Repeat("[", 5000) + strings.Repeat("]", 5000) + `}`, "nesting deeper"},
		{400, open, `{"max_turn":3}`, `"field":"max_turn"`},
		{400, open, `{"max_turns":"3"}`, "max_turns: want a whole number"},
		{400, open, `{"max_turns":-1}`, `"field":"max_turns"`},
		{400, open, `{"group":{}}`, "group: want a string or a number"},
		{400, open, `{"enforce":"yes"}`, `"field":"enforce"`},
		{400, open, `{"sampling":[]}`, "sampling: want an object"},
		{400, open, `{"sampling":{"messages":[]}}`, "messages"},
		{413, open, `{"task":"` + strings.Repeat("x", 1<<16) + `"}`, "--max-body"},
		{429, open, ``, "--max-rollouts"},
		{400, seal, `{"status":"open"}`, `"field":"status"`},
		{400, seal, `{"cause":"fate"}`, `"field":"cause"`},
		{400, seal, `{"status":"completed","cause":"model"}`, `"field":"cause"`},
		{400, seal, `{"reward":1e999}`, "reward: want a finite number"},
		{400, score, `{"value":1}`, `"field":"name"`},
		{400, score, `{"name":"a"}`, `"field":"value"`},
		{400, score, `{"name":"a","value":1e300,"weight":1e300}`, `"field":"weight"`},
		{400, "PUT /api/model", `{"paused":"yes"}`, "paused: want true or false"},
		{400, "GET " + r.api + "/samples?all_branches=maybe", ``, `"field":"all_branches"`},
		{404, "GET /api/rollouts/nobody", ``, "nobody"},
		{404, "GET /api/rollouts/nobody/samples", ``, "nobody"},
		{404, "POST /api/rollouts/nobody/seal", ``, "nobody"},
		{404, "POST /api/rollouts/nobody/scores", `{"name":"a","value":1}`, "nobody"},
		{404, "GET /api/nothing", ``, "/openapi.json"},
		{405, "DELETE /api/model", ``, "no route for DELETE"},
		{403, "POST /api/runs", `{"tasks":[{"prompt":"p"}]}`, "--allow-runs"},
	} {
		f.expect(c.status, c.want, c.route, c.body)
	}
	if got := f.call("GET "+r.api, ""); got["status"] != "open" || len(got["scores"].(object)) != 0 || f.ask(r) != 200 {
		t.Errorf("the refused requests changed the rollout: %v", got)
	}
}

func TestPauseHoldsCallsWhileHealthAnswers(t *testing.T) {
	f := start(t)
	rollouts := make([]opened, 128)
	for i := range rollouts {
		rollouts[i] = f.open("")
	}
	statuses := f.hold(rollouts...)
	f.expect(200, `"ok"`, "GET /healthz", "")
	f.expect(200, "interpose_", "GET /metrics", "")
	f.expect(200, `"version":"next","paused":true`, "PUT /api/model", `{"version":"next"}`)
	f.call("PUT /api/model", `{"paused":false}`)
	for range rollouts {
		if status := <-statuses; status != 200 {
			t.Fatalf("a held call got %d", status)
		}
	}
	f.expect(200, `"model_versions":["next"]`, "GET "+rollouts[0].api+"/samples", "")
}

func TestIdleRolloutIsSealedAndAHeldOneIsNot(t *testing.T) {
	f := start(t)
	held, idle := f.open(""), f.open("")
	statuses := f.hold(held)
	f.cfg.IdleTimeout = time.Millisecond
	f.work.Go(f.expire)
	await(func() bool { return f.call("GET "+idle.api, "")["sealed"] == true })
	f.expect(409, "too late", "POST "+idle.api+"/seal", `{"reward":1}`)
	f.expect(200, `"status":"timeout"`, "GET "+idle.api, "")
	f.expect(200, `"reward":null`, "GET "+idle.api, "")
	f.call("PUT /api/model", `{"paused":false}`)
	if status := <-statuses; status != 200 {
		t.Errorf("the held call got %d", status)
	}
}

func TestDrainLetsOpenRolloutsFinish(t *testing.T) {
	f := start(t)
	r := f.open("")
	statuses := f.hold(r)
	drained := make(chan struct{})
	go func() {
		f.Drain(t.Context(), time.Hour)
		close(drained)
	}()
	await(func() bool { return f.accepting() != nil })
	f.expect(503, "stopping", "GET /healthz", "")
	f.expect(503, "stopping", "POST /api/rollouts", "")
	f.call("PUT /api/model", `{"paused":false}`)
	if status := <-statuses; status != 200 {
		t.Errorf("the call in flight got %d", status)
	}
	select {
	case <-drained:
		t.Fatal("the drain ended before the rollout")
	default:
	}
	f.expect(200, `"status":"completed"`, "POST "+r.api+"/seal", "")
	<-drained
}

func TestASealWithoutTheTrainerGivesNoPartialReward(t *testing.T) {
	for name, sealAll := range map[string]func(*fixture){
		"idle":    func(f *fixture) { f.sealSilent(0, ending.Unclaimed.Because("idle")) },
		"drained": func(f *fixture) { f.Drain(f.Context(), 0) },
		"closed":  func(f *fixture) { f.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t)
			r := f.open(`{"max_turns":1}`)
			f.ask(r)
			f.ask(r) // so it has an ending that is scored
			f.call("POST "+r.api+"/scores", `{"name":"length","value":-0.25}`)
			sealAll(f)
			f.expect(409, "too late", "POST "+r.api+"/seal", `{"reward":1}`)
			f.expect(200, `"reward":null`, "GET "+r.api, "")
			f.expect(200, `"reward":0.75`, "POST "+r.api+"/scores", `{"name":"reward","value":1}`)
		})
	}
}

func TestHealthSaysWhenTheStoreCannotBeWritten(t *testing.T) {
	f := start(t)
	f.expect(200, `"ok"`, "GET /healthz", "")
	must(t, f.cfg.Store.Close())
	f.expect(500, "closed", "POST /api/rollouts", "")
	f.expect(503, "the store cannot be written", "GET /healthz", "")
}
