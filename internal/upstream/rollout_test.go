package upstream_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/upstream"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

type object = upstream.Object

// agent is a harness reduced to its history, in one dialect.
type agent struct {
	t       *testing.T
	session *interception.Session
	path    string
	history []any
	calls   []string // the IDs that await results
}

var schema = object{"type": "object"}

// turn answers the waiting calls with text, or says it as the user, and takes the reply.
func (a *agent) turn(text string) {
	a.t.Helper()
	var results []object
	for _, id := range a.calls {
		switch a.path {
		case "/v1/messages":
			results = append(results, object{"type": "tool_result", "tool_use_id": id, "content": text})
		case "/v1/responses":
			a.history = append(a.history, object{"type": "function_call_output", "call_id": id, "output": text})
		default:
			a.history = append(a.history, object{"role": "tool", "tool_call_id": id, "content": text})
		}
	}
	if results != nil {
		a.history = append(a.history, object{"role": "user", "content": results})
	} else if a.calls == nil {
		a.history = append(a.history, object{"role": "user", "content": text})
	}

	body := object{"model": "m", "messages": a.history, "tools": []object{{"type": "function", "function": object{"name": "bash", "parameters": schema}}}}
	switch a.path {
	case "/v1/messages":
		body["max_tokens"], body["tools"] = 1000, []object{{"name": "bash", "input_schema": schema}}
	case "/v1/responses":
		body = object{"model": "m", "input": a.history, "tools": []object{{"type": "function", "name": "bash", "parameters": schema}}}
	}
	data, _ := json.Marshal(body)
	r, w := httptest.NewRequest(http.MethodPost, a.session.Path()+a.path, bytes.NewReader(data)), httptest.NewRecorder()
	r.Header.Set("Authorization", "Bearer "+a.session.Key())
	a.session.ServeHTTP(w, r)
	var reply struct {
		Choices         []struct{ Message trace.Message }
		Content, Output []object
	}
	if err := json.Unmarshal(w.Body.Bytes(), &reply); err != nil || w.Code != 200 || strings.Contains(w.Body.String(), "token_ids") {
		a.t.Fatalf("the harness got %d %s", w.Code, w.Body)
	}

	a.calls = nil
	for _, choice := range reply.Choices {
		a.history = append(a.history, choice.Message)
		for _, call := range choice.Message.ToolCalls {
			a.calls = append(a.calls, call.ID)
		}
	}
	if reply.Content != nil {
		a.history = append(a.history, object{"role": "assistant", "content": reply.Content})
	}
	for _, block := range reply.Content {
		if block["type"] == "tool_use" {
			a.calls = append(a.calls, block["id"].(string))
		}
	}
	for _, item := range reply.Output {
		if a.history = append(a.history, item); item["type"] == "function_call" {
			a.calls = append(a.calls, item["call_id"].(string))
		}
	}
}

func (a agent) clone() *agent {
	a.history = slices.Clone(a.history)
	return &a
}

// meddler does one thing or another by the words that it meets. Its own text is in capitals.
var meddler = interception.Interceptor{
	Name: "meddler",
	OnResponse: func(_ context.Context, r *interception.Response) (actions []interception.Action, _ error) {
		switch {
		case strings.Contains(r.Text, "rude"):
			return []interception.Action{interception.AssistantMessage{Text: "REPLACED"}}, nil
		case strings.Contains(r.Text, "lazy") && r.Stopping:
			return []interception.Action{interception.Continue{Text: "CONTINUE"}}, nil
		}
		for _, call := range r.ToolCalls {
			if call.Command() == "curl" {
				actions = append(actions, interception.ToolMessage{ID: call.ID, Content: trace.Text("SYNTHETIC")})
			}
		}
		return actions, nil
	},
	OnToolResult: func(_ context.Context, r *interception.Result) ([]interception.Action, error) {
		switch r.Text() {
		case "secret":
			return []interception.Action{interception.Replace{Content: trace.Text("REDACTED")}}, nil
		case "notable":
			return []interception.Action{interception.Note{Text: "NOTE"}}, nil
		}
		return nil, nil
	},
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func TestEveryRowIsWhatTheEngineSawAndSampled(t *testing.T) {
	store, err := storage.Open(filepath.Join(t.TempDir(), "trace.db"), storage.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	met := map[string]int{}
	seed := uint64(0)
	for _, model := range []interception.Model{
		{Engine: "vllm"}, {Engine: "vllm", Stream: true}, {Engine: "vllm", Splice: true},
		{Engine: "sglang"}, {Engine: "sglang", Splice: true}, {Engine: "llamacpp"},
	} {
		for _, path := range []string{"/v1/chat/completions", "/v1/messages", "/v1/responses"} {
			for _, wild := range []bool{false, false, true, true, true} {
				seed++
				t.Run(fmt.Sprint(seed), func(t *testing.T) { checkRandomRollout(t, store, model, path, wild, seed, met) })
			}
		}
	}
	for _, what := range []string{
		"SYNTHETIC", "REDACTED", "NOTE", "CONTINUE", "REPLACED", "hidden", "untrainable",
		"fork", "new_conversation", "reply_changed", "reply_cut", "replaced", "abandoned",
	} {
		if met[what] == 0 {
			t.Errorf("no rollout had a case of %q", what)
		}
	}
}

// checkRandomRollout plays one rollout. A wild one also forks, and meets faults of the engine.
func checkRandomRollout(t *testing.T, store *storage.Store, model interception.Model, path string, wild bool, seed uint64, met map[string]int) {
	dice, engineDice := rand.New(rand.NewPCG(seed, 1)), rand.New(rand.NewPCG(seed, 2))
	engine := &upstream.StandIn{Kind: model.Engine, StripsReasoning: seed%2 == 0, Routes: model.Engine != "llamacpp" && !model.Stream}
	engine.Next = func(string) upstream.Turn {
		turn := upstream.Turn{Think: pick(engineDice, "", "hm", "<|end|>"), Say: pick(engineDice, "ok", "ab", "lazy", "é")}
		for range engineDice.IntN(3) {
			turn.Commands = append(turn.Commands, pick(engineDice, "ls", "curl"))
		}
		switch fault := engineDice.IntN(12); {
		case !wild, model.Engine == "llamacpp" && fault == 3:
		case fault == 0:
			turn.Finish = "abort"
		case fault == 1:
			turn.Finish, turn.Commands = "length", nil
		case fault == 2:
			turn.Say = "rude"
		case fault == 3:
			turn.Aborts = []int{1 + engineDice.IntN(20), engineDice.IntN(5)}
		}
		return turn
	}
	engine.Alter = func(reply, choice object) {
		if wild && engineDice.IntN(12) == 0 && choice["finish_reason"] != "abort" {
			reply["usage"].(object)["completion_tokens"] = 999
		}
	}
	model.URLs, model.RetryDelay = []string{engine.Start(t).URL}, 1
	server, err := interception.NewServer(t.Context(), interception.Config{Store: store, Model: model, Interceptors: []interception.Interceptor{meddler}})
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close(t.Context())
	session, err := server.Open(t.Context(), interception.Options{})
	if err != nil {
		t.Fatal(err)
	}

	a := &agent{t: t, session: session, path: path}
	earlier := []*agent{a.clone()}
	for range 10 {
		if wild && dice.IntN(4) == 0 {
			a = pick(dice, earlier...).clone() // to resample, edit, or start anew
		}
		earlier = append(earlier, a.clone())
		a.turn(pick(dice, "secret", "notable", strings.Repeat("long ", 60)))
	}
	if _, err := session.Seal(t.Context(), trace.Ending{Status: trace.Completed}); err != nil {
		t.Fatal(err)
	}
	recorded, err := store.Trace(session.ID())
	if err != nil {
		t.Fatal(err)
	}

	rows, sampled, untrainable := recorded.Rows(trace.RowOptions{AllBranches: true}), 0, 0
	for _, g := range engine.Log() {
		if g.Finish != "abort" {
			sampled++
		}
	}
	for _, call := range recorded.ModelCalls {
		if call.Untrainable != "" {
			untrainable++
		}
	}
	if trained := upstream.CheckRows(t, engine, rows); trained+untrainable != sampled || !wild && untrainable > 0 {
		t.Errorf("of %d sampled turns, %d train and %d are reported", sampled, trained, untrainable)
	}
	if model.Splice && !wild && len(rows) != 1 {
		t.Errorf("an unbranched rollout has %d rows; the second says %q", len(rows), rows[1].SplitReason)
	}
	met["untrainable"] += untrainable
	for _, row := range rows {
		met[strings.Split(row.SplitReason, ":")[0]]++
		met[string(row.Branch)]++
		for _, word := range []string{"SYNTHETIC", "REDACTED", "NOTE", "CONTINUE", "REPLACED"} {
			met[word] += strings.Count(upstream.Decode(row.TokenIDs), word)
		}
		// The ids spell the recorded conversation, spliced or not.
		last := recorded.Path(row.Nodes[len(row.Nodes)-1])
		var messages []trace.Message
		for _, n := range last[:len(last)-1] {
			if messages = append(messages, n.Message); n.Hidden {
				met["hidden"]++
			}
		}
		want := upstream.Template(messages, recorded.ModelCalls[0].Tools, true)
		if got := thoughts.ReplaceAllString(upstream.Decode(row.TokenIDs), ""); !strings.HasPrefix(got, want) {
			t.Errorf("row %d reads\n%q, and its path\n%q", row.Row, got, want)
		}
	}
}

var thoughts = regexp.MustCompile(`<think>.*?</think>`)

func TestASplicedForkGoesOnFromTheRecordedIDs(t *testing.T) {
	store, err := storage.Open(filepath.Join(t.TempDir(), "trace.db"), storage.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	engine := &upstream.StandIn{Kind: "vllm", StripsReasoning: true, Next: func(string) upstream.Turn { return upstream.Turn{Think: "hm", Say: "ab"} }}
	model := interception.Model{URLs: []string{engine.Start(t).URL}, Engine: "vllm", Splice: true}
	server, err := interception.NewServer(t.Context(), interception.Config{Store: store, Model: model})
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close(t.Context())

	var replay *interception.Replay
	var want []int32
	for replayed := range 3 { // a rollout, a fork of it, and a fork of that
		session, err := server.Open(t.Context(), interception.Options{Replay: replay})
		if err != nil {
			t.Fatal(err)
		}
		a := &agent{t: t, session: session, path: "/v1/chat/completions"}
		for range 3 {
			a.turn(strings.Repeat("long ", 60))
		}
		if _, err := session.Seal(t.Context(), trace.Ending{}); err != nil {
			t.Fatal(err)
		}
		recorded, err := store.Trace(session.ID())
		if err != nil {
			t.Fatal(err)
		}
		rows := recorded.Rows(trace.RowOptions{})
		if want == nil {
			want = rows[0].TokenIDs
		}
		if len(rows) != 1 || len(rows[0].Nodes) != 3-replayed || !slices.Equal(rows[0].TokenIDs, want) {
			t.Fatalf("after %d replayed turns, the first of %d rows trains %v and reads\n%q, want\n%q",
				replayed, len(rows), rows[0].Nodes, upstream.Decode(rows[0].TokenIDs), upstream.Decode(want))
		}
		replay = &interception.Replay{Trace: recorded, Turns: replayed + 1, Live: true}
	}
}
