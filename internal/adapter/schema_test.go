package adapter

import (
	"bytes"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"

	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/trace"
)

// validator checks JSON against a definition of the schema, in which it first
// closes every object, so that a field which the schema does not describe is found.
func validator(t *testing.T) func(definition string, data []byte) error {
	text, err := os.ReadFile("../../docs/interpose.event.v1.schema.json")
	must(t, err)
	doc, err := jsonschema.UnmarshalJSON(bytes.NewReader(text))
	must(t, err)
	for _, definition := range doc.(map[string]any)["$defs"].(map[string]any) {
		if d := definition.(map[string]any); d["properties"] != nil {
			d["additionalProperties"] = false
		}
	}
	compiler := jsonschema.NewCompiler()
	must(t, compiler.AddResource("schema.json", doc))
	return func(definition string, data []byte) error {
		value, err := jsonschema.UnmarshalJSON(bytes.NewReader(data))
		if err != nil {
			return err
		}
		return compiler.MustCompile("schema.json#/$defs/" + definition).Validate(value)
	}
}

// everything runs a rollout with every event in it.
func everything(w *world) *trace.Trace {
	w.play(slices.Concat(shell("ls", "pwd"), []scripted.Step{{Say: "Hm.", Think: "So."}, {Status: 400, Say: "bad"}})...)
	a := w.open(`{"id": "t"}`)
	a.say(trace.Message{Role: trace.User, Content: trace.Content{{Text: "look"}, {ImageURL: "https://x/y.png"}}})
	a.say(user("again"))
	return a.seal()
}

func TestEventsAtAURLFitTheSchema(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	validate, seen := validator(t), map[string]string{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		body, _ := io.ReadAll(r.Body)
		if err := validate("event", body); err != nil {
			t.Errorf("%s: %v", body, err)
		}
		same(t, r.Header.Get("Authorization"), "Bearer users-own-token")
		var e struct{ Event string }
		json.Unmarshal(body, &e)
		if seen[e.Event] = string(body); e.Event == "on_start" {
			io.WriteString(w, `{"state": {"n": 1}, "metrics": {"started": 1}}`)
		}
	}))
	defer server.Close()
	tr := everything(newWorld(t, mustLoad(t, Host{}, "token_env=GUARD_TOKEN "+server.URL)...))

	same(t, strings.Join(slices.Sorted(maps.Keys(seen)), " "), "on_end on_error on_request on_response on_start on_tool_call on_tool_result")
	holds(t, seen["on_request"], `"new":[{"role":"user","text":"again"}]`, `"messages":[{"role":"user","text":"look","parts":[`, `"tools":[`)
	holds(t, seen["on_tool_call"], `"arguments":{"command":"pwd"}`, `"command":"pwd"`, `"task":{"id":"t"}`)
	holds(t, seen["on_end"], `"state":{"n":1}`, `"status":"failed","cause":"model"`)
	same(t, tr.Metrics["started"], 1)
	if validate("event", []byte(`{"format":"interpose.event.v1","event":"on_tool_call","rollout":{"id":""}}`)) == nil {
		t.Error("the schema takes an on_tool_call without a call")
	}
}

// The worker runs behind tee, which records both directions.
func TestWorkerIsSentOnlyWhatIsNewAndFitsTheSchema(t *testing.T) {
	t.Parallel()
	tap := write(t, "python", "#!/bin/sh\n"+`tee "$0.in" | python3 "$@" | tee "$0.out"`)
	file := write(t, "guard.py", `
from interpose import *
class Held:
    def __del__(self): print("state freed")
@on_start
def start(rollout): rollout.state["held"] = Held()
@on_request
def first(r):
    if r.new and r.new[0].text == "look": r.rollout.state["kept"] = r
    return [m.replace(m.text.upper()) for m in r.new if m.text == "again"]
@on_request
def second(r):
    r.rollout.metric("tools", len(r.tools))
    print("|".join(m.text for m in r.messages))
    return Sampling(seed=1)
@on_response
def response(r): return Continue("more") if r.text == "Hm." else None
@on_tool_call
def call(c): return c.replace(command="id") if c.command == "ls" else ToolMessage(c.id, c.rollout.judge("?"))
@on_tool_result
def result(r): return r.replace("a long result"), Note("noted")
@on_error
def error(e): print("error:", e.cause, e.message)
@on_end
def end(e): print("end:", e.status, "with", len(e.rollout.state["kept"].messages), "at first")
`)
	log, host := newLog()
	host.Judge = judgeModel(t, "verdict")
	loaded, stop, err := Load(t.Context(), []string{"python=" + tap + " " + file}, host)
	must(t, err)
	defer stop()
	w := newWorld(t, loaded...)
	same(t, everything(w).Metrics["tools"], 1)
	for _, line := range []string{`look||a long result|noted||verdict|Hm.|more"`, "|AGAIN", "error: model", "end: completed with 1 at first", "state freed"} {
		log.await(t, line)
	}
	stop()

	validate := validator(t)
	lines := func(suffix string) [][]byte {
		data, err := os.ReadFile(filepath.Clean(tap + suffix))
		must(t, err)
		return slices.Collect(bytes.Lines(data))
	}
	sent, requests := lines(".in")[1:], ""
	for _, line := range sent {
		if validate("notice", line) != nil {
			must(t, validate("event", line))
		}
		if bytes.Contains(line, []byte(`"on_request"`)) || bytes.Contains(line, []byte(`"history"`)) {
			requests += string(line)
		}
	}
	// Each of the two handlers is told of a message when it is new, and never again.
	same(t, strings.Count(requests, "a long result"), 2)
	same(t, strings.Count(requests, `"tools"`), 1)
	// The first handler does not read the history, which is fetched only for the event that it keeps.
	same(t, strings.Count(requests, `"history"`), strings.Count(requests, `"handler":"second"`)+1)
	same(t, bytes.Count(bytes.Join(sent, nil), []byte(`"task"`)), 1)
	said := lines(".out")
	must(t, validate("greeting", said[0]))
	for _, line := range said[1:] {
		if validate("question", line) != nil && validate("report", line) != nil {
			must(t, validate("answer", line))
		}
	}
}
