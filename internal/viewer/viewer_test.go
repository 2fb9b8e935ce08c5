package viewer

import (
	"encoding/json"
	"io/fs"
	"math"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const token = "0123456789abcdef"

// open returns a viewer of a store that has one open rollout, "r1", and its recorder.
func open(t *testing.T) (*Viewer, *storage.Recorder) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "traces.db")
	var stores [2]*storage.Store
	for i := range stores {
		store, err := storage.Open(path, storage.Options{ReadOnly: i == 1})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { store.Close() })
		stores[i] = store
	}
	recorder, err := stores[0].Begin(trace.Header{ID: "r1", Started: time.Now(), Task: []byte(`{"prompt":"hello","files":{"a":"bulk"}}`)})
	if err != nil {
		t.Fatal(err)
	}
	v := New(Config{Store: stores[1], Token: token})
	t.Cleanup(v.Close)
	return v, recorder
}

func get(v *Viewer, target, bearer string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequest(http.MethodGet, target, nil), httptest.NewRecorder()
	if bearer != "" {
		r.Header.Set("Authorization", "Bearer "+bearer)
	}
	v.ServeHTTP(w, r)
	return w
}

func TestEveryRouteNeedsTheTokenAndALoopbackHost(t *testing.T) {
	v, _ := open(t)
	for _, route := range []string{"/?", "/api/state?", "/api/runs?", "/api/stats?", "/api/rollouts?", "/api/rollout?id=r1&", "/api/tokens?id=r1&", "/api/find?id=r1&", "/api/credit?id=r1&"} {
		for _, c := range []struct {
			host, query, bearer string
			want                int
		}{
			{"127.0.0.1:7420", "token=" + token, "", 200},
			{"localhost:9000", "", token, 200},
			{"[::1]:9000", "", token, 200},
			{"localhost", "", "", 401},
			{"localhost", "token=", "", 401},
			{"localhost", "token=" + token[1:], "", 401},
			{"localhost", "", token + "0", 401},
			{"example.com:7420", "token=" + token, "", 403},
			{"localhost.example.com", "", token, 403},
		} {
			w := get(v, "http://"+c.host+route+c.query, c.bearer)
			if w.Code != c.want || w.Header().Get("Content-Security-Policy") != policy {
				t.Errorf("%s %+v: got %d, %v", route, c, w.Code, w.Header())
			}
		}
	}
}

func TestErrorsNameTheirCause(t *testing.T) {
	v, _ := open(t)
	for _, c := range []struct {
		target string
		status int
		says   string
	}{
		{"/api/rollout?id=<b>", 404, "<b>"},
		{"/api/rollouts?min=high", 400, `min must be a number, and is "high"`},
		{"/api/rollouts?sort=luck", 400, `cannot sort by "luck"`},
		{"/api/stats?q=" + strings.Repeat("a+", 99), 400, "words at most"},
		{"/assets/../viewer.go", 404, ""},
	} {
		w := get(v, "http://localhost"+c.target, token)
		if w.Code != c.status || !strings.Contains(w.Body.String(), c.says) || !strings.HasPrefix(w.Header().Get("Content-Type"), "text/plain") {
			t.Errorf("%s: got %d %q as %s", c.target, w.Code, w.Body, w.Header().Get("Content-Type"))
		}
	}
}

func TestAListLeavesOutTheBulkOfATask(t *testing.T) {
	v, _ := open(t)
	if body := get(v, "http://localhost/api/rollouts", token).Body.String(); !strings.Contains(body, `"prompt":"hello"`) || strings.Contains(body, "bulk") {
		t.Errorf("got %s", body)
	}
}

func TestARolloutIsSentAgainOnlyWhenItChanges(t *testing.T) {
	v, recorder := open(t)
	load := func(known string) (p page) {
		if err := json.Unmarshal(get(v, "http://localhost/api/rollout?id=r&known="+known, token).Body.Bytes(), &p); err != nil {
			t.Fatal(err)
		}
		return p
	}
	first := load("")
	if first.Trace == nil || load(first.Revision).Trace != nil {
		t.Fatal("an unchanged rollout must be sent exactly once")
	}
	tools := []byte(`[{"type":"function"}]`)
	recorder.Write(storage.Change{
		Nodes: []trace.Node{{
			Origin: trace.FromModel, Sampled: true, Message: trace.Message{Role: trace.Assistant},
			Tokens: &trace.Tokens{Completion: []int32{1}, Logprobs: []float64{-1}},
		}},
		ModelCalls: []trace.ModelCall{{Tools: tools}, {}, {Node: new(0), Tools: tools}},
	})
	if err := recorder.Flush(); err != nil {
		t.Fatal(err)
	}
	p := load(first.Revision)
	if len(p.Toolsets) != 1 || !reflect.DeepEqual(p.ToolsetOf, []int{0, -1, 0}) || !p.HasTokens || p.Trace.Nodes[0].Tokens != nil {
		t.Errorf("got %+v", p)
	}

	if _, err := recorder.Seal(trace.Ending{Status: trace.Completed}); err != nil {
		t.Fatal(err)
	}
	if p = load(p.Revision); p.Trace == nil || load(p.Revision).Trace != nil {
		t.Fatal("the seal must be sent exactly once")
	}
	writer, err := storage.Open(v.store.Path(), storage.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer writer.Close()
	if err := writer.AddScores("r1", trace.Score{Name: "late"}); err != nil || load(p.Revision).Trace == nil {
		t.Errorf("a score after the seal was not sent: %v", err)
	}
}

func TestASplitIsAtTheFirstIDThatDiffers(t *testing.T) {
	sampled := func(id int, parent *int, tokens trace.Tokens) trace.Node {
		tokens.Logprobs = make([]float64, len(tokens.Completion))
		return trace.Node{ID: id, Parent: parent, Sampled: true, Branch: trace.Main, Tokens: &tokens}
	}
	tr := &trace.Trace{Nodes: []trace.Node{
		sampled(0, nil, trace.Tokens{Prompt: []int32{1, 2}, Completion: []int32{3, 4, 5}}),
		// Shared may understate what the two have in common.
		sampled(1, new(0), trace.Tokens{Shared: 1, Prompt: []int32{2, 3, 9}, Completion: []int32{6}}),
	}}
	got := outline(tr, tr.Rows(trace.RowOptions{}), 2)[1]
	want := rowOutline{1, false, trace.Main, 5, []turnSpan{{1, 4, 5}}, "reply_changed", &split{0, 3, []int32{1, 2, 3}, []int32{4, 5}, []int32{9, 6}}}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v with %+v", got, got.Split)
	}
}

func TestAPartOfACharacterHasTheTextOfItsOwnPlace(t *testing.T) {
	v, recorder := open(t)
	tokens := &trace.Tokens{Prompt: []int32{1}, Completion: []int32{2, 3, 4, 5, 4}, Logprobs: make([]float64, 5), Texts: []string{"a", "", "✅", "", "😅"}}
	recorder.Write(storage.Change{
		Nodes:      []trace.Node{{Origin: trace.FromModel, Sampled: true, Message: trace.Message{Role: trace.Assistant}, Tokens: tokens}},
		ModelCalls: []trace.ModelCall{{Node: new(0)}},
	})
	if err := recorder.Flush(); err != nil {
		t.Fatal(err)
	}
	body := get(v, "http://localhost/api/tokens?id=r1", token).Body.String()
	if !strings.Contains(body, `"texts":{"0":["a","","✅","","😅"]},"vocabulary":{"2":"a"}`) {
		t.Errorf("got %s", body)
	}
}

func TestEachConditionOnAScoreIsRead(t *testing.T) {
	v, _ := open(t)
	if reply := get(v, "http://localhost/api/rollouts?score=a=1&score=nonsense", token); reply.Code != http.StatusBadRequest {
		t.Errorf("got %d %s", reply.Code, reply.Body)
	}
}

func TestHistogram(t *testing.T) {
	for _, c := range []struct {
		rewards []float64
		want    map[int]bin
	}{
		{[]float64{0}, map[int]bin{0: {1, 0, 0}}},
		{[]float64{0.15, 0.19, 1}, map[int]bin{3: {2, 0.15, 0.19}, 19: {1, 1, 1}}},
		{[]float64{-2, -1}, map[int]bin{0: {1, -2, -2}, 10: {1, -1, -1}}},
		{[]float64{-math.MaxFloat64, 0}, map[int]bin{0: {1, -math.MaxFloat64, -math.MaxFloat64}, 19: {1, 0, 0}}},
	} {
		var counts []storage.RewardCount
		for _, reward := range c.rewards {
			counts = append(counts, storage.RewardCount{Reward: reward, Count: 1})
		}
		for i, got := range newHistogram(counts).Bins {
			if got != c.want[i] {
				t.Errorf("%v: bin %d is %v, want %v", c.rewards, i, got, c.want[i])
			}
		}
	}
}

// The policy would stop these in a browser. This finds them without one.
func TestAssetsParseNoMarkupAndNameNoOtherHost(t *testing.T) {
	forbidden := regexp.MustCompile(`innerHTML|outerHTML|insertAdjacentHTML|document\.write|DOMParser|\beval\(|https?://[\w.]+`)
	names, _ := fs.Glob(assets, "assets/*")
	if len(names) == 0 {
		t.Fatal("no assets")
	}
	for _, name := range names {
		text, _ := assets.ReadFile(name)
		for _, found := range forbidden.FindAllString(string(text)+string(indexHTML), -1) {
			if found != "http://www.w3.org" { // SVG's namespace
				t.Errorf("%s has %s", name, found)
			}
		}
	}
}
