package control

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/export"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/storage"
)

// growing is an engine whose prompt has a token for each message, so that the turns of one conversation can share a row.
func growing(w http.ResponseWriter, r *http.Request) {
	var req struct{ Messages []any }
	json.NewDecoder(r.Body).Decode(&req)
	ids := "1" + strings.Repeat(",1", max(0, len(req.Messages)-1))
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"prompt_token_ids":[%s],"usage":{"prompt_tokens":%d,"completion_tokens":1},"choices":[{"finish_reason":"stop",
		"message":{"role":"assistant","content":"hello"},"token_ids":[1],"logprobs":{"content":[{"logprob":-0.5}]}}]}`, ids, len(req.Messages))
}

// startWithModels has all its models on one server under one name, which is the hardest case to keep apart.
func startWithModels(t *testing.T) *fixture {
	engine := httptest.NewServer(http.HandlerFunc(growing))
	t.Cleanup(engine.Close)
	return start(t, func(_ *Config, proxy *interception.Config) {
		proxy.Model.URLs = []string{engine.URL}
		frozen, native := proxy.Model, interception.Model{URLs: proxy.Model.URLs, Native: true}
		frozen.Frozen = true
		proxy.Models = map[string]interception.Model{"b": proxy.Model, "frozen": frozen, "native": native}
	})
}

// converse has these agents take turns in one conversation.
func (f *fixture) converse(r opened, agents ...string) {
	f.Helper()
	messages := `{"role":"user","content":"hi"}`
	for _, agent := range agents {
		req, _ := http.NewRequest("POST", f.url+"/r/"+r.id+chatPath, strings.NewReader(`{"messages":[`+messages+`]}`))
		req.Header = http.Header{"Authorization": {"Bearer " + r.key}, "X-Interpose-Agent": {agent}}
		resp, err := http.DefaultClient.Do(req)
		must(f.T, err)
		io.Copy(io.Discard, resp.Body)
		resp.Body.Close()
		messages += `,{"role":"assistant","content":"hello"},{"role":"user","content":"more"}`
	}
}

func (f *fixture) expectRows(r opened, want string) {
	f.Helper()
	var got []string
	for _, row := range f.results(r.api + "/samples") {
		got = append(got, fmt.Sprintln(row["agent"], row["model"], row["model_versions"], row["reward"], row["loss_mask"]))
	}
	if strings.Join(got, "") != want {
		f.Errorf("the rows are\n%s", strings.Join(got, ""))
	}
}

func TestEachAgentHasItsModelRowsAndReward(t *testing.T) {
	f := startWithModels(t)
	f.call("PUT /api/model", `{"version":1}`)
	f.call("PUT /api/models/b", `{"version":2}`)
	r := f.open(`{"agent_models":{"critic":"b","user":"frozen"}}`)
	f.converse(r, "solver", "solver", "critic", "user", "twin", "solver")
	f.call("POST "+r.api+"/scores", `{"name":"reward","value":5,"agent":"critic"}`)
	f.call("POST "+r.api+"/scores", `{"name":"reward","value":7,"agent":"twin"}`)
	f.expect(200, `"reward":1,"agent_rewards":{"critic":5,"twin":7}`, "POST "+r.api+"/seal", `{"reward":1}`)
	f.expectRows(r, "solver m [1 1] 1 [0 1 0 1]\ncritic b [2] 5 [0 0 0 0 0 1]\n"+
		"twin m [1] 7 [0 0 0 0 0 0 0 0 0 1]\nsolver m [1] 1 [0 0 0 0 0 0 0 0 0 0 0 1]\n")

	fork := f.open(forkOf(r, 2, ""))
	f.converse(fork, "solver", "solver", "critic")
	f.expectRows(fork, "critic b [2] <nil> [0 0 0 0 0 1]\n")

	frozen := f.open(`{"model":"frozen"}`)
	f.converse(frozen, "solver")
	f.expectRows(frozen, "")
	f.expect(200, `"model":"frozen"`, "POST "+frozen.api+"/seal", "")

	f.expect(400, "the named models are b, frozen, native", "POST /api/rollouts", `{"model":"c"}`)
	f.expect(400, "the same API", "POST /api/rollouts", `{"agent_models":{"critic":"native"}}`)
	f.expect(404, "no model", "GET /api/models/c", "")
}

func TestAPauseHoldsOnlyItsOwnModel(t *testing.T) {
	f := startWithModels(t)
	f.call("PUT /api/models/b", `{"paused":true}`)
	r, status := f.open(`{"model":"b"}`), make(chan int)
	go func() { status <- f.ask(r) }()
	await(func() bool { return f.call("GET /api/models/b", "")["waiting"] == 1.0 })
	if f.ask(f.open("")) != 200 || f.call("GET /api/model", "")["paused"] != false {
		t.Error("the default model was paused too")
	}
	f.call("PUT /api/models/b", `{"paused":false,"version":"new"}`)
	<-status
	f.expect(200, `"model_version":"new"`, "GET "+r.api, "")
}

func TestAnAgentIsComparedWithItselfInItsGroupAlsoAfterAPrune(t *testing.T) {
	f := startWithModels(t)
	var ids []string
	for _, rewards := range [][2]int{{0, 30}, {1, 10}, {2, 20}} {
		r := f.open(`{"group":"g"}`)
		f.converse(r, "solver", "critic")
		f.call("POST "+r.api+"/scores", fmt.Sprintf(`{"name":"x","value":%d,"agent":"critic"}`, rewards[1]))
		f.call("POST "+r.api+"/scores", `{"name":"x","value":1,"agent":"critc"}`)
		f.call("POST "+r.api+"/seal", fmt.Sprintf(`{"reward":%d}`, rewards[0]))
		ids = append(ids, r.id)
	}
	_, err := f.cfg.Store.Prune(t.Context(), storage.Filter{IDs: ids[1:]}, storage.PruneOptions{})
	must(t, err)
	var out bytes.Buffer
	report, err := export.Write(t.Context(), &out, f.cfg.Store, export.Options{Format: export.Samples, Advantages: true})
	must(t, err)
	got := ""
	for line := range bytes.Lines(out.Bytes()) {
		var row object
		must(t, json.Unmarshal(line, &row))
		got += fmt.Sprintf("%s %.2f, ", row["agent"], row["advantage"])
	}
	if got != "solver -1.00, critic 1.00, " || !strings.Contains(fmt.Sprint(report.Notes), "took no turn: critc") {
		t.Errorf("got %s%v", got, report.Notes)
	}
}

func TestAStragglerIsEndedAndScoredWhileTheRestGoOn(t *testing.T) {
	dir := t.TempDir()
	url, stop, err := (&scripted.Model{Next: func(r scripted.Request) scripted.Step {
		name := r.Messages[len(r.Messages)-1].Text()
		if name != "slow" && name != "other" {
			return scripted.Step{Say: "Done."}
		}
		return scripted.Step{Shell: []string{fmt.Sprintf("touch half %[1]s/%[2]s; while test -e %[1]s/%[2]s; do sleep 0.05; done", dir, name)}}
	}}).Listen("127.0.0.1:0")
	must(t, err)
	defer stop()
	f := startWithRuns(t, func(_ *Config, proxy *interception.Config) {
		proxy.Models = map[string]interception.Model{"shell": {URLs: []string{url}}}
	})
	f.expect(400, "no model", "POST /api/runs", `{"model":"shel","tasks":[{"prompt":"a"}]}`)
	body := `{"model":"shell","check":"test -e half","tasks":[{"id":"slow","prompt":"slow"},{"id":"other","prompt":"other"}]}`
	run := "/api/runs/" + f.call("POST /api/runs", body)["id"].(string)
	await(func() bool {
		begun, _ := os.ReadDir(dir)
		return len(begun) == 2
	})

	slow := "/api/rollouts/" + f.results("/api/rollouts?status=open&task=slow")[0]["id"].(string)
	f.expect(200, `"status":"truncated"`, "POST "+slow+"/end", "")
	await(func() bool { return f.call("GET "+run, "")["finished"] == 1.0 })
	must(t, os.Remove(filepath.Join(dir, "other")))
	got := ""
	for _, r := range f.results(run + "/results") {
		got += fmt.Sprintln(r["task_id"], r["status"], r["reward"])
	}
	if got != "slow truncated 1\nother completed 1\n" {
		t.Errorf("got\n%s", got)
	}
	f.expect(200, `"reward":1`, "POST "+slow+"/end", "")
	f.expect(404, "", "POST /api/rollouts/none/end", "")

	unanswered := f.open("")
	f.call("POST "+unanswered.api+"/end", "")
	if sealed := f.call("POST "+unanswered.api+"/seal", `{"reward":0}`); sealed["status"] != "interrupted" || sealed["reward"] != nil {
		t.Errorf("one that the model never answered is %v", sealed)
	}
}
