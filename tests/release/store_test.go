package release

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

var record = flag.String("record", "", "write a store and its exports to this new `FOLDER`, for a new format version")

var formats = []string{"trace", "samples"}

// Each folder testdata/format-N holds a store as a release wrote it, and its
// exports. They are never changed.
func TestEveryReleasedStoreOpensWhole(t *testing.T) {
	binary := testbin.Path(t)
	if *record != "" {
		writeStore(t, filepath.Join(*record, "store.db"))
		for _, format := range formats {
			output(t, binary, "export", "--db", filepath.Join(*record, "store.db"), "--format", format, "-o", filepath.Join(*record, format+".jsonl"))
		}
		patch := output(t, binary, "diff", "--db", filepath.Join(*record, "store.db"), "tracked")
		must(t, os.WriteFile(filepath.Join(*record, "tracked.diff"), []byte(patch), 0o666))
	}
	folders, _ := filepath.Glob("testdata/format-*")
	if len(folders) == 0 {
		t.Fatal("there is no released store")
	}
	for _, folder := range folders {
		dir := t.TempDir()
		must(t, os.CopyFS(dir, os.DirFS(folder)))
		db, merged := filepath.Join(dir, "store.db"), filepath.Join(dir, "merged.db")
		released, err := os.ReadFile(db)
		must(t, err)
		migrated := filepath.Join(dir, "migrated.db")
		must(t, os.WriteFile(migrated, released, 0o666))
		output(t, binary, "merge", "--db", migrated, db) // adds nothing, but opens it for writing
		output(t, binary, "merge", "--db", merged, db)
		stores := []string{db, migrated, merged}
		for _, store := range stores {
			for _, command := range []string{"verify", "ls", "show"} {
				output(t, binary, command, "--db", store)
			}
		}
		for _, format := range formats {
			want, err := os.ReadFile(filepath.Join(dir, format+".jsonl"))
			must(t, err)
			for _, store := range stores {
				got := output(t, binary, "export", "--db", store, "--format", format)
				if lost := lacks(parseLines(t, got), parseLines(t, string(want)), ""); lost != "" {
					t.Errorf("%s, %s, as %s: %s", folder, filepath.Base(store), format, lost)
				}
			}
		}
		if want, err := os.ReadFile(filepath.Join(dir, "tracked.diff")); err == nil {
			for _, store := range stores {
				if got := output(t, binary, "diff", "--db", store, "tracked"); got != string(want) {
					t.Errorf("%s, %s: the patch is\n%s", folder, filepath.Base(store), got)
				}
			}
		}
		if now, _ := os.ReadFile(db); !bytes.Equal(now, released) {
			t.Errorf("%s: reading the store changed it", folder)
		}
	}
}

func parseLines(t *testing.T, text string) (values []any) {
	must(t, json.Unmarshal([]byte("["+strings.ReplaceAll(strings.TrimSpace(text), "\n", ",")+"]"), &values))
	if len(values) == 0 {
		t.Fatal("the export is empty")
	}
	return values
}

// lacks says where got differs from want. A later release may add fields to an object.
func lacks(got, want any, path string) (lost string) {
	switch want := want.(type) {
	case map[string]any:
		object, _ := got.(map[string]any)
		for key := range want {
			if _, ok := object[key]; !ok {
				return path + "." + key + " is gone"
			}
			lost += lacks(object[key], want[key], path+"."+key)
		}
	case []any:
		list, _ := got.([]any)
		if len(list) != len(want) {
			return fmt.Sprintf("%s has %d elements, not %d\n", path, len(list), len(want))
		}
		for i := range want {
			lost += lacks(list[i], want[i], fmt.Sprintf("%s[%d]", path, i))
		}
	default:
		if got != want {
			return fmt.Sprintf("%s is %v, not %v\n", path, got, want)
		}
	}
	return lost
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// engine stands in for vLLM, with two tokens to a message. It calls bash twice, and then stops.
func engine(w http.ResponseWriter, r *http.Request) {
	var req struct{ Messages []trace.Message }
	json.NewDecoder(r.Body).Decode(&req)
	ids := make([]int, 2*len(req.Messages)+2)
	for i := range ids {
		ids[i] = 1000 + i
	}
	message := `"content":"rude"`
	if len(req.Messages) < 4 {
		const call = `{"id":"call_0","type":"function","function":{"name":"bash","arguments":"{\"command\":\"%s\"}"}}`
		message = `"reasoning_content":"Look first.","signature":"opaque","tool_calls":[` + fmt.Sprintf(call+","+call, "rm key", "curl") + "]"
	}
	prompt, _ := json.Marshal(ids[:len(ids)-2])
	completion, _ := json.Marshal(ids[len(ids)-2:])
	fmt.Fprintf(w, `{"prompt_token_ids":%s,"usage":{"prompt_tokens":%d,"completion_tokens":2},"choices":[{"message":{%s},"finish_reason":"stop",`+
		`"token_ids":%s,"logprobs":{"content":[{"logprob":-0.5},{"logprob":-1.25}]}}]}`, prompt, len(ids)-2, message, completion)
}

type actions = []interception.Action

var guard = interception.Interceptor{
	Name: "guard",
	OnRequest: func(_ context.Context, r *interception.Request) (all actions, _ error) {
		for i, m := range r.New {
			if m.Text() == "forbidden" {
				all = append(all, interception.Drop{Index: i, Reason: "not allowed"})
			}
		}
		return all, nil
	},
	OnResponse: func(_ context.Context, r *interception.Response) (actions, error) {
		r.Rollout.Metric("reply_length", float64(len(r.Text)))
		switch {
		case r.Rollout.TaskID == "terminated":
			return actions{interception.Terminate{Reason: "cheated", Reward: -1}}, nil
		case r.Rollout.TaskID == "failed":
			return nil, fmt.Errorf("out of order")
		case r.Stopping:
			return actions{interception.AssistantMessage{Text: "polite"}}, nil
		}
		return actions{interception.ToolMessage{ID: r.ToolCalls[1].ID, Content: trace.Text("no network"), IsError: true}}, nil
	},
	OnToolCall: func(context.Context, *interception.Call) (actions, error) {
		return actions{interception.Arguments{JSON: `{"command":"cat key"}`}}, nil
	},
	OnToolResult: func(context.Context, *interception.Result) (actions, error) {
		return actions{interception.Replace{Content: trace.Text("***")}, interception.Note{Text: "Careful."}}, nil
	},
}

// writeStore records rollouts that between them use each part of the format.
func writeStore(t *testing.T, path string) {
	must(t, os.Mkdir(filepath.Dir(path), 0o755))
	store, err := storage.Open(path, storage.Options{})
	must(t, err)
	defer store.Close()
	model := httptest.NewServer(http.HandlerFunc(engine))
	defer model.Close()
	server, err := interception.NewServer(t.Context(), interception.Config{
		Store: store, Interceptors: []interception.Interceptor{guard},
		Model: interception.Model{URLs: []string{model.URL}, Name: "scripted", Engine: "vllm"},
	})
	must(t, err)
	defer server.Close(t.Context())
	server.UpdateModel(interception.ModelUpdate{Version: new("7")})
	must(t, store.PutRun(storage.Run{ID: "run-1", Started: time.Now(), Settings: []byte(`{"flags":{}}`)}))

	long := strings.Repeat("Be careful. ", 50)
	opening := `{"role":"system","content":"` + long + `"},{"role":"user","content":"forbidden"},` +
		`{"role":"user","content":[{"type":"text","text":"Naïve 検証 <b>"},{"type":"image_url","image_url":{"url":"data:image/png;base64,AAAA"}}]}`
	results := `,{"role":"assistant","tool_calls":[{"id":"call_0","type":"function","function":{"name":"bash","arguments":"{}"}}]},` +
		`{"role":"tool","tool_call_id":"call_0","content":"hunter2"}`
	for _, id := range []string{"completed", "terminated", "failed", "fork"} {
		opts := interception.Options{Sampling: interception.Sampling{"temperature": 0.7}, Header: trace.Header{
			ID: id, Run: "run-1", Group: "g", TaskID: id, Task: []byte(`{"prompt":"` + long + `"}`), Metadata: []byte(`{"step":1}`),
		}}
		if id == "fork" {
			parent, err := store.Trace("completed")
			must(t, err)
			opts.Replay = &interception.Replay{Trace: parent, Turns: 1, Live: true}
		}
		session, err := server.Open(t.Context(), opts)
		must(t, err)
		for _, messages := range []string{opening, opening + results} {
			body := `{"messages":[` + messages + `],"tools":[{"type":"function","function":{"name":"bash","description":"` + long + `"}}]}`
			req := httptest.NewRequest(http.MethodPost, session.Path()+"/v1/chat/completions", strings.NewReader(body))
			req.Header.Set("X-Api-Key", session.Key())
			server.ServeHTTP(httptest.NewRecorder(), req)
		}
		_, err = session.Seal(t.Context(), trace.Ending{Status: trace.Completed})
		must(t, err)
		must(t, store.AddScores(id, trace.Score{Name: "check", Error: "timed out", Weight: 1}, trace.Score{Name: "style", Value: 0.5, Weight: 0.5}))
		must(t, store.AddScores(id, trace.Score{Name: "check", Value: 1, Weight: 1}))
	}
	writeSecondFormat(t, store)
}

// writeSecondFormat adds what format 2 brought: files, more of tokens, credit, agents, notes and a tombstone.
func writeSecondFormat(t *testing.T, store *storage.Store) {
	tracked := storetest.Eventful("tracked")
	tokens := tracked.Nodes[2].Tokens
	tokens.Texts, tokens.KeptSets = []string{" é", "<end>"}, [][]int32{{4, 40}, {5}}
	tokens.VersionSpans = []trace.VersionSpan{{End: 1, Version: "v3"}, {Start: 1, End: 2, Version: "v4"}}
	tokens.Experts = &trace.Experts{Shape: []int{1, 2}, Data: bytes.Repeat([]byte{3, 0, 9, 1}, 4)}
	tracked.Nodes[10].Agent = "titler"
	tracked.ToolCalls[1].Changes, tracked.ToolCalls[1].Touched = []trace.Change{{Path: "a.txt", Kind: "added"}}, []string{".env"}
	tracked.ModelCalls[1].PromptChanges = []trace.PromptChange{{At: 1, Count: 1, Forms: []string{"alternate"}}}
	tracked.Receipts[3].Rewards, tracked.Receipts[3].Mask = map[string]float64{"effort": -0.25}, "gave up"
	tracked.Receipts[3].State = []byte(`{"tries":1}`)
	contents := []byte("a = 1\n")
	hash := fmt.Sprintf("%x", sha256.Sum256(contents))
	edit := trace.FileEdit{Path: "a.txt", After: trace.File{Mode: 0o100644, Size: int64(len(contents)), Hash: hash}}
	steps := []trace.FileStep{{Kind: "setup", Watch: []string{".env"}}, {Kind: "work", Turn: 1, Calls: []string{"call_2"}, Edits: []trace.FileEdit{edit}, Contents: []string{hash}}}

	rec, err := store.Begin(tracked.Header)
	must(t, err)
	rec.Write(storage.Change{
		Nodes: tracked.Nodes, ToolCalls: tracked.ToolCalls, ModelCalls: tracked.ModelCalls, Receipts: tracked.Receipts,
		Files: steps, Contents: [][]byte{contents},
	})
	_, err = rec.Seal(tracked.Ending)
	must(t, err)
	must(t, store.AddScores("tracked", trace.Score{Name: "check", Value: 1, Weight: 1, Note: "All pass."}, trace.Score{Name: "title", Agent: "titler", Value: 0.5, Weight: 1}))

	must(t, storetest.Put(store, storetest.Eventful("pruned")))
	_, err = store.Prune(t.Context(), storage.Filter{IDs: []string{"pruned"}}, storage.PruneOptions{})
	must(t, err)
}
