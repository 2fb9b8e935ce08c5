package upstream

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rs/zerolog"

	"github.com/interpose/interpose/trace"
)

var bashTool = []Object{{"type": "function", "function": Object{"name": "bash"}}}

// inFront serves engine behind see, which gets each request first and reports whether it answered.
func inFront(t *testing.T, engine *StandIn, see func(w http.ResponseWriter, r *http.Request, body Object) bool) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		text, _ := io.ReadAll(r.Body)
		var body Object
		json.Unmarshal(text, &body)
		if r.Body = io.NopCloser(bytes.NewReader(text)); !see(w, r, body) {
			engine.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func logged(c *Client) *bytes.Buffer {
	var log bytes.Buffer
	c.log = zerolog.New(&log)
	return &log
}

func TestAnAbortedReplyGoesOnUnderTheNewWeights(t *testing.T) {
	for _, cfg := range []Config{
		{Engine: "vllm"}, {Engine: "vllm", Stream: true}, {Engine: "vllm", Splice: true}, {Engine: "sglang"}, {Engine: "sglang", Splice: true},
	} {
		var c *Client
		long := Turn{Think: "hm", Say: "ab", Commands: []string{"ls -l"}, Aborts: []int{9, 0, 20}}
		engine := &StandIn{Kind: cfg.Engine, Routes: !cfg.Stream, Next: inOrder(Turn{Say: "ab"}, long, Turn{Say: "done"})}
		var limits []any
		version := 0
		url := inFront(t, engine, func(_ http.ResponseWriter, r *http.Request, body Object) bool {
			if c != nil && (strings.HasSuffix(r.URL.Path, "/chat/completions") || strings.HasSuffix(r.URL.Path, "/generate")) {
				version++
				c.Update(new(fmt.Sprint(version)), nil)
			}
			if c != nil && body["max_tokens"] != nil && !slices.Contains(limits, body["max_tokens"]) {
				limits = append(limits, body["max_tokens"])
			}
			return false
		})
		cfg.URLs, cfg.Retries = []string{url}, -1 // aborts use up no retries
		client := connect(t, cfg)
		c = client
		v := converse(t, c)
		v.settings["tools"], v.settings["max_tokens"] = bashTool, 100
		v.say("go")
		res := v.say("go on")
		v.say("notes")

		m, tokens := res.Reply.Message, res.Tokens
		if m.Reasoning != "hm" || m.Text() != "ab" || len(m.ToolCalls) != 1 || m.ToolCalls[0].Arguments != `{"command":"ls -l"}` || res.Reply.FinishReason != "tool_calls" {
			t.Errorf("%+v: reply = %+v", cfg, res.Reply)
		}
		n, start := len(tokens.Completion), tokens.Shared+len(tokens.Prompt)
		want := []trace.VersionSpan{{Start: 0, End: 9, Version: "1"}, {Start: 9, End: 29, Version: "3"}, {Start: 29, End: n, Version: "4"}}
		if res.Version != "1" || !slices.Equal(tokens.VersionSpans, want) || res.Reply.Usage != (trace.Usage{PromptTokens: start, CompletionTokens: n}) {
			t.Errorf("%+v: version %q, spans %v, usage %+v", cfg, res.Version, tokens.VersionSpans, res.Reply.Usage)
		}
		if !cfg.Stream && strings.Join(tokens.Texts, "") != Decode(tokens.Completion) {
			t.Errorf("%+v: texts = %q", cfg, tokens.Texts)
		}
		if !slices.Contains(limits, any(91.0)) || !slices.Contains(limits, any(71.0)) {
			t.Errorf("%+v: max_tokens were %v", cfg, limits)
		}
		rows := v.rows()
		if trained := CheckRows(t, engine, rows); trained != 3 {
			t.Errorf("%+v: %d turns train", cfg, trained)
		}
		inRow := func(row trace.Row) bool {
			return slices.Contains(row.VersionSpans, trace.VersionSpan{Start: start + 9, End: start + 29, Version: "3"})
		}
		if !slices.ContainsFunc(rows, inRow) {
			t.Errorf("%+v: no row has the second stretch", cfg)
		}
	}
}

func TestAReplyThatCannotGoOnIsDrawnAgainWithAWarning(t *testing.T) {
	for want, settings := range map[string]Object{
		"--enable-scale-out": {},
		"a grammar":          {"tool_choice": "required", "tools": bashTool},
		"stop strings":       {"stop": "x"},
	} {
		aborted, whole := Turn{Say: "first", Aborts: []int{2}}, Turn{Say: "second"}
		engine := &StandIn{Kind: "vllm", Next: inOrder(aborted, whole, aborted, whole)}
		url := inFront(t, engine, func(w http.ResponseWriter, r *http.Request, _ Object) bool {
			lacks := want == "--enable-scale-out" && strings.HasSuffix(r.URL.Path, "/render")
			if lacks {
				http.NotFound(w, r)
			}
			return lacks
		})
		c := connect(t, Config{URLs: []string{url}, Engine: "vllm"})
		log, v := logged(c), converse(t, c)
		v.settings = settings
		for range 2 {
			if res := v.say("go"); res.Reply.Message.Text() != "second" {
				t.Errorf("%s: the reply is %q", want, res.Reply.Message.Text())
			}
		}
		if strings.Count(log.String(), "favours short replies") != 1 || !strings.Contains(log.String(), want) {
			t.Errorf("%s: the log has %s", want, log)
		}
	}
}

func TestRowsCarryKeptSetsOrAWarningIsGiven(t *testing.T) {
	for _, cfg := range []Config{{Engine: "vllm"}, {Engine: "vllm", Splice: true}, {Engine: "sglang"}, {Engine: "sglang", Splice: true}, {Engine: "llamacpp"}} {
		for _, gives := range []bool{cfg.Engine != "llamacpp", false} {
			engine := (&StandIn{Kind: cfg.Engine, KeptSets: gives, Routes: cfg.Engine != "llamacpp", Next: always(Turn{Say: "ab"})}).Start(t)
			cfg.URLs = []string{engine.URL}
			c := connect(t, cfg)
			log, v := logged(c), converse(t, c)
			v.settings["top_k"] = 5
			v.say("go")
			v.say("go on")
			CheckRows(t, engine, v.rows())
			if warnings := strings.Count(log.String(), "which tokens were kept"); (warnings == 0) != gives || warnings > 1 {
				t.Errorf("%+v: the log has %s", cfg, log)
			}
			for _, row := range v.rows() {
				if (len(row.KeptSets) == len(row.TokenIDs)) != gives {
					t.Fatalf("%+v: %d kept sets for %d ids", cfg, len(row.KeptSets), len(row.TokenIDs))
				}
				for i, set := range row.KeptSets {
					if want := []int32{row.TokenIDs[i] + 1, row.TokenIDs[i]}[:2*row.LossMask[i]]; !slices.Equal(set, want) {
						t.Fatalf("%+v: set %d is %v, want %v", cfg, i, set, want)
					}
				}
			}
		}
	}
}

func TestABegunReplyOutlastsEmptyAborts(t *testing.T) {
	engine := (&StandIn{Kind: "vllm", Next: always(Turn{Say: "a long reply", Aborts: []int{2, 0, 0, 0}})}).Start(t)
	v := converse(t, connect(t, Config{URLs: []string{engine.URL}, Engine: "vllm", Retries: -1}))
	if got := v.say("go").Reply.Message.Text(); got != "a long reply" {
		t.Errorf("the reply is %q", got)
	}
}

func TestAnEnginesOwnTopKIsWarnedOf(t *testing.T) {
	for kind, defaults := range map[string][2]string{
		"llamacpp": {"/props", `{"default_generation_settings": {"params": {"top_k": 40}}}`},
		"vllm":     {"/v1/chat/completions/render", `{"token_ids": [1], "sampling_params": {"top_k": 20}}`},
	} {
		started := false
		url := inFront(t, &StandIn{Kind: kind, Next: always(Turn{Say: "ab"})}, func(w http.ResponseWriter, r *http.Request, _ Object) bool {
			asks := !started && r.URL.Path == defaults[0]
			if asks {
				io.WriteString(w, defaults[1])
			}
			return asks
		})
		c := connect(t, Config{URLs: []string{url}, Engine: kind})
		started = true
		log, v := logged(c), converse(t, c)
		v.settings["top_k"] = 0
		if v.say("go"); log.Len() > 0 {
			t.Errorf("%s: with top_k turned off, the log has %s", kind, log)
		}
		delete(v.settings, "top_k")
		if v.say("go on"); !strings.Contains(log.String(), "which tokens were kept") {
			t.Errorf("%s: the log has %s", kind, log)
		}
	}
}

func TestDefaultsThatAnEngineDoesNotTellAreWarnedOf(t *testing.T) {
	for _, engine := range []struct{ kind, path, says, cure string }{
		{"sglang", "/server_info", `{"sampling_defaults": "model"}`, "--sampling-defaults openai"},
		{"sglang", "/server_info", `{"sampling_defaults": "openai"}`, ""},
		{"vllm", "/v1/models", `{"data": [{"id": "m", "root": "Qwen/Qwen3-8B"}]}`, "--enable-scale-out"},
		{"vllm", "/v1/models", `{"data": [{"id": "m"}]}`, ""},
	} {
		url := inFront(t, &StandIn{Kind: engine.kind, Next: always(Turn{Say: "ab"})}, func(w http.ResponseWriter, r *http.Request, _ Object) bool {
			switch r.URL.Path {
			case engine.path:
				io.WriteString(w, engine.says)
			case "/v1/chat/completions/render":
				http.NotFound(w, r)
			default:
				return false
			}
			return true
		})
		c := connect(t, Config{URLs: []string{url}, Engine: engine.kind})
		log, v := logged(c), converse(t, c)
		v.settings["top_k"], v.settings["top_p"], v.settings["min_p"] = -1, 1, 0
		if v.say("go"); log.Len() > 0 {
			t.Errorf("%s: with all three turned off, the log has %s", engine.says, log)
		}
		delete(v.settings, "top_k")
		v.say("go on")
		if warned := log.Len() > 0; warned != (engine.cure != "") || !strings.Contains(log.String(), engine.cure) {
			t.Errorf("%s: the log has %q", engine.says, log)
		}

		c = connect(t, Config{URLs: []string{url}, Engine: engine.kind})
		log, v = logged(c), converse(t, c)
		v.settings["top_k"], v.settings["top_p"], v.settings["min_p"] = nil, 1, 0
		if v.say("go"); (log.Len() > 0) != (engine.cure != "") {
			t.Errorf("%s: with a top_k of null, the log has %q", engine.says, log)
		}
	}
}

func TestOneRefusalOfKeptSetsConcernsOneTurn(t *testing.T) {
	for _, refusal := range []string{"return_sampling_mask requires top_k=1", "Sampling support exceeds --sampling-mask-max-tokens=8"} {
		url := inFront(t, &StandIn{Kind: "sglang", KeptSets: true, Next: always(Turn{Say: "ab"})}, func(w http.ResponseWriter, _ *http.Request, body Object) bool {
			refuses := body["top_k"] == 5000.0 && body["return_sampling_mask"] == true
			if refuses {
				http.Error(w, refusal, http.StatusBadRequest)
			}
			return refuses
		})
		v := converse(t, connect(t, Config{URLs: []string{url}, Engine: "sglang"}))
		for _, topK := range []int{5000, 5} {
			v.settings["top_k"] = topK
			if got := v.say("go").Tokens.KeptSets; (got != nil) != (topK == 5) {
				t.Errorf("%s: with top_k %d the kept sets are %v", refusal, topK, got)
			}
		}
	}
}

func TestAServerThatStartsLateHasItsRanks(t *testing.T) {
	var isUp atomic.Bool
	var rank atomic.Value
	late := inFront(t, &StandIn{Kind: "vllm", Ranks: 2}, func(w http.ResponseWriter, r *http.Request, _ Object) bool {
		if !isUp.Load() {
			http.Error(w, "loading", http.StatusServiceUnavailable)
			return true
		}
		if r.Header.Get("X-Session-Id") != "" {
			rank.Store(r.Header.Get("X-Data-Parallel-Rank"))
		}
		return false
	})
	c := connect(t, Config{URLs: []string{late, (&StandIn{Kind: "vllm"}).Start(t).URL}, Engine: "vllm"})
	isUp.Store(true)
	c.watchers.Wait()
	if mustSample(t, c.Route("a")); rank.Load() != "0" {
		t.Errorf("the rank is %q", rank.Load())
	}
}

func TestARolloutKeepsToOneDataParallelRank(t *testing.T) {
	for _, kind := range []string{"vllm", "sglang"} {
		var ranks []string
		url := inFront(t, &StandIn{Kind: kind, Ranks: 2}, func(_ http.ResponseWriter, r *http.Request, _ Object) bool {
			if id := r.Header.Get("X-Session-Id"); id != "" {
				ranks = append(ranks, id+r.Header.Get("X-Data-Parallel-Rank"))
			}
			return false
		})
		c := connect(t, Config{URLs: []string{url}, Engine: kind})
		a, b := c.Route("a"), c.Route("b")
		for _, route := range []*Route{a, b, b, a} {
			mustSample(t, route)
		}
		b.Close()
		mustSample(t, c.Route("c"))
		if got := strings.Join(ranks, " "); got != "a0 b1 b1 a0 c1" {
			t.Errorf("%s: ranks = %s", kind, got)
		}
	}
}
