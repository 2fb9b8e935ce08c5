package control

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

func startWithRuns(t *testing.T, adjust ...func(*Config, *interception.Config)) *fixture {
	t.Helper()
	f := start(t, adjust...)
	bash, err := harnesses.New(t.Context(), "bash", harnesses.Options{})
	must(t, err)
	runner, err := rollout.NewRunner(t.Context(), rollout.Config{
		Server: f.cfg.Server, Store: f.cfg.Store, Harness: bash, Binary: testbin.Path(t), Sandbox: rollout.Sandbox{Kind: "none"}, Concurrency: 2,
	})
	must(t, err)
	f.cfg.Runs = &run.Host{
		Store: f.cfg.Store, Runner: runner, MaxRollouts: MaxRunSize, Record: run.Record{Command: "serve"}, CheckModels: f.cfg.Server.Validate,
		Harness: func(name string) (harnesses.Harness, error) {
			if name == "" {
				return bash, nil
			}
			return harnesses.New(t.Context(), name, harnesses.Options{})
		},
	}
	return f
}

func (f *fixture) results(path string) (results []object) {
	f.Helper()
	_, reply := f.send(adminKey, "GET "+path, "")
	for line := range bytes.Lines(reply) {
		var result object
		must(f.T, json.Unmarshal(line, &result))
		results = append(results, result)
	}
	return results
}

func TestRunStreamsScoredResults(t *testing.T) {
	f := startWithRuns(t)
	body := `{"tasks":[{"prompt":"a","check":"false"},{"prompt":"b","check":"true"}],"n":2,"harness":"bash","name":"step-1"}`
	run := "/api/runs/" + f.call("POST /api/runs", body)["id"].(string)
	results := f.results(run + "/results")
	groups := map[any]float64{}
	for _, r := range results {
		if r["reward"] != r["index"] || r["run"] != "step-1" {
			t.Errorf("got %v", r)
		}
		groups[r["group"]] += r["index"].(float64)
	}
	if len(results) != 4 || len(groups) != 2 || groups[results[0]["group"]] != 2*results[0]["index"].(float64) {
		t.Fatalf("got %d results in the groups %v", len(results), groups)
	}
	if rest := f.results(run + "/results?from=3"); len(rest) != 1 || rest[0]["id"] != results[3]["id"] {
		t.Errorf("from=3 gave %v", rest)
	}
	f.expect(200, `"total":4,"finished":4,"done":true}`, "GET "+run, "")

	f.cfg.IdleTimeout = time.Millisecond
	f.work.Go(f.expire)
	await(func() bool {
		status, _ := f.send(adminKey, "GET "+run, "")
		return status == 404
	})
}

func TestResultsArriveBeforeTheEndAndCancelStopsTheRest(t *testing.T) {
	f := startWithRuns(t)
	const stuck = `{"prompt":"never starts","setup":"sleep 600"}`
	run := "/api/runs/" + f.call("POST /api/runs", `{"tasks":[{"prompt":"quick"},`+stuck+`]}`)["id"].(string)
	req, _ := http.NewRequest("GET", f.url+run+"/results", nil)
	req.Header.Set("Authorization", "Bearer "+adminKey)
	resp, err := http.DefaultClient.Do(req)
	must(t, err)
	first, err := bufio.NewReader(resp.Body).ReadString('\n')
	resp.Body.Close()
	if err != nil || f.call("GET "+run, "")["done"] != false {
		t.Fatalf("the first result is %q, %v, or the run ended with its follower", first, err)
	}
	f.call("POST "+run+"/cancel", "")
	for _, r := range f.results(run + "/results?from=1") {
		if r["status"] != "interrupted" || r["reward"] != nil {
			t.Errorf("a cancelled rollout is %v", r)
		}
	}
	if state := f.call("GET "+run, ""); state["done"] != true || state["error"] != nil {
		t.Errorf("a cancelled run is %v", state)
	}
}

func TestBadRunStartsNothing(t *testing.T) {
	f := startWithRuns(t)
	for body, want := range map[string]string{
		`{}`:                                            `"field":"tasks"`,
		`{"tasks":{"prompt":"a"}}`:                      "tasks: want a list",
		`{"tasks":[{"prompt":"a"},{"id":1}]}`:           `"field":"tasks[1]"`,
		`{"sampling":{"model":"other"}}`:                `"field":"sampling"`,
		`{"task_file":"missing.jsonl"}`:                 `"field":"task_file"`,
		`{"tasks":[{"prompt":"a"}],"prompt_field":"q"}`: `"field":"prompt_field"`,
		`{"stop_after":-1}`:                             `"field":"stop_after"`,
		`{"timeout":"soon"}`:                            "timeout: want a number of seconds",
		`{"replay":"a","fork":{}}`:                      "not both",
		`{"resume":"a","name":"b"}`:                     `"field":"name"`,
		`{"tasks":[{"prompt":"a"}],"n":0}`:              `"field":"n"`,
		`{"tasks":[{"prompt":"a"}],"n":1000000000}`:     "at most 100000",
		`{"tasks":[{"prompt":"a"}],"harness":"other"}`:  `"field":"harness"`,
	} {
		f.expect(400, want, "POST /api/runs", body)
	}
	f.expect(404, "no run", "POST /api/runs/none/cancel", "")
	for s := range f.cfg.Store.List(storage.Filter{}) {
		t.Errorf("rollout %s was started", s.ID)
	}
}

func TestRunSaysWhyRolloutsAreMissing(t *testing.T) {
	f := startWithRuns(t)
	must(t, f.cfg.Server.Close(t.Context()))
	run := "/api/runs/" + f.call("POST /api/runs", `{"tasks":[{"prompt":"a"}]}`)["id"].(string)
	if results := f.results(run + "/results"); len(results) > 0 {
		t.Errorf("got %v", results)
	}
	f.expect(200, "the server is closed", "GET "+run, "")
}

func TestForkNeedsASealedRolloutAndOneOfItsTurns(t *testing.T) {
	f := startWithRuns(t)
	parent := f.open(`{"task":{"id":"t","prompt":"hi"}}`)
	f.ask(parent)
	fork := func(rest string) string { return `{"fork":{"id":"` + parent.id + `"` + rest + `}` }
	f.expect(409, "still open", "POST /api/rollouts", fork(`,"turn":1}`))
	f.call("POST "+parent.api+"/seal", "")
	for _, route := range []string{"POST /api/rollouts", "POST /api/runs"} {
		f.expect(400, "from 0 to 1", route, fork(`,"turn":2}`))
		f.expect(400, `"field":"fork.turn"`, route, fork(`}`))
		f.expect(400, `"field":"fork.turns"`, route, fork(`,"turns":1}`))
		f.expect(400, `"field":"fork.id"`, route, `{"fork":{"turn":0}}`)
		f.expect(404, "nobody", route, `{"fork":{"id":"nobody","turn":0}}`)
	}
	f.expect(400, `"field":"harness"`, "POST /api/runs", fork(`,"turn":1}`))
	f.expect(400, `"field":"tasks"`, "POST /api/runs", fork(`,"turn":1},"tasks":[]`))

	child := f.open(fork(`,"turn":1}`))
	f.call("PUT /api/model", `{"paused":true}`) // a replayed turn needs no model
	if status := f.ask(child); status != 200 {
		t.Errorf("the replayed turn got %d", status)
	}
	f.expect(200, `"forked_from":{"id":"`+parent.id+`","turn":1}`, "GET "+child.api, "")
}

// finish starts a run, and returns its results and its last state.
func (f *fixture) finish(body string) ([]object, object) {
	f.Helper()
	path := "/api/runs/" + f.call("POST /api/runs", body)["id"].(string)
	results := f.results(path + "/results")
	return results, f.call("GET "+path, "")
}

func TestRunStopsAfterAStreakAndIsResumed(t *testing.T) {
	f, dir := startWithRuns(t), t.TempDir()
	file, mended := filepath.Join(dir, "tasks.json"), filepath.Join(dir, "mended")
	broken := fmt.Sprintf(`,{"q":"b","setup":"test -e %s"}`, mended)
	must(t, os.WriteFile(file, []byte(`[{"q":"a"}`+strings.Repeat(broken, 5)+`]`), 0o600))
	first, state := f.finish(fmt.Sprintf(`{"task_file":%q,"prompt_field":"q","n":2,"name":"eval","stop_after":2,"sampling":{"top_p":0.5}}`, file))
	if why, _ := state["error"].(string); len(first) == 12 || !strings.Contains(why, "in a row failed in the same way: sandbox: setup") {
		t.Fatalf("%d results, and the run is %v", len(first), state)
	}

	must(t, os.WriteFile(mended, nil, 0o600))
	kept, _ := f.finish(`{"resume":"eval","dry_run":true}`)
	all, state := f.finish(`{"resume":"eval"}`)
	groups := map[string]int{}
	for i, r := range all {
		groups[fmt.Sprint(r["index"], r["task_id"], r["group"], r["status"], r["run"])]++
		if i < len(kept) && r["id"] != kept[i]["id"] {
			t.Errorf("result %d is not the rollout that had finished", i)
		}
		f.expect(200, `"top_p":0.5`, "GET /api/rollouts/"+r["id"].(string), "")
	}
	if len(all) != 12 || len(groups) != 6 || state["error"] != nil {
		t.Errorf("the resumed run is %v, with the groups %v", state, groups)
	}
	if again, _ := f.finish(`{"resume":"eval"}`); len(again) != 12 || f.stored(storage.Filter{Statuses: []trace.Status{trace.Completed}}) != 12 {
		t.Error("a finished run ran something again")
	}

	_, err := f.cfg.Store.Prune(t.Context(), storage.Filter{Run: "eval"}, storage.PruneOptions{})
	must(t, err)
	if pruned, _ := f.finish(`{"resume":"eval"}`); len(pruned) != 12 || pruned[11]["tombstone"] == nil || f.stored(storage.Filter{}) != 0 {
		t.Errorf("a run that was pruned gives %v", pruned)
	}
}

func (f *fixture) stored(filter storage.Filter) int {
	stats, err := f.cfg.Store.Stats(filter)
	must(f.T, err)
	return stats.Rollouts
}

func TestResumeKnowsATaskByItsContent(t *testing.T) {
	f := startWithRuns(t)
	const tasks = `[{"prompt":"é"},{"prompt":"é"},{"id":"c","prompt":"c"}]`
	first, _ := f.finish(`{"name":"r","tasks":` + tasks + `}`)
	f.finish(fmt.Sprintf(`{"name":"r","fork":{"id":%q,"turn":0}}`, first[0]["id"])) // which is no attempt at the task
	f.expect(404, "nobody", "POST /api/runs", `{"resume":"nobody"}`)
	f.expect(400, "give them again", "POST /api/runs", `{"resume":"r"}`)
	f.expect(400, "has changed since it ran", "POST /api/runs", `{"resume":"r","tasks":[{"id":"c","prompt":"other"}]}`)

	all, _ := f.finish(`{"resume":"r","n":2,"tasks":[{"prompt":"c","id":"c"},{"prompt":"\u00e9"},{"prompt":"é"}]}`)
	groups := map[any]int{}
	for _, r := range all {
		groups[r["group"]]++
	}
	for _, r := range first {
		if groups[r["group"]] != 2 {
			t.Errorf("group %v was not filled up: %v", r["group"], groups)
		}
	}
	if stored := f.stored(storage.Filter{}); stored != 7 {
		t.Errorf("the store has %d rollouts", stored)
	}
}

func TestARunIsResumedOnlyOnceItHasStopped(t *testing.T) {
	f := startWithRuns(t)
	const resume = `{"resume":"r","tasks":[{"prompt":"a"}]}`
	id := f.call("POST /api/runs", `{"name":"r","tasks":[{"prompt":"a","setup":"sleep 600"}]}`)["id"].(string)
	f.expect(409, "still going", "POST /api/runs", resume)
	f.finish(`{"name":"r","tasks":[{"prompt":"more work may join it"}]}`)
	f.call("POST /api/runs/"+id+"/cancel", "")
	if results, _ := f.finish(resume); len(results) != 1 {
		t.Errorf("got %v", results)
	}
}

func TestRunShapesAndChoosesItsRows(t *testing.T) {
	f := startWithRuns(t)
	const body = `{"harness":"chat","prompt_template":"Say {q}.","id_field":"key","check":"true","skip":["a"],"limit":1,
		"tasks":[{"key":"a","q":1},{"key":"b","q":2,"tools":["add"]},{"key":"c","q":3}]`
	results, state := f.finish(body + `}`)
	if got := fmt.Sprint(results[0]["index"], results[0]["task_id"], results[0]["reward"]); len(results) != 1 || got != "1b1" {
		t.Errorf("got %v", results)
	}
	if !strings.Contains(fmt.Sprint(state["warnings"]), `tasks[1]: field "tools"`) {
		t.Errorf("the run is %v", state)
	}
	f.expect(201, `"chosen":[1]`, "POST /api/runs", body+`,"dry_run":true}`)
	f.expect(400, `"field":"task_ids"`, "POST /api/runs", body+`,"task_ids":["a"]}`)
	f.expect(400, `"field":"tasks"`, "POST /api/runs", fmt.Sprintf(`{"replay":%q,"check":"false"}`, results[0]["id"]))
}
