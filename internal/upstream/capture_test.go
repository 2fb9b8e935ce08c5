package upstream

import (
	"encoding/json"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

func (v *conversation) rows() []trace.Row { return v.Rows(trace.RowOptions{}) }

func (v *conversation) splitReasons() (reasons []string) {
	for _, row := range v.rows()[1:] {
		reasons = append(reasons, row.SplitReason)
	}
	return reasons
}

func always(turn Turn) func(string) Turn { return func(string) Turn { return turn } }

// inOrder plays the turns, and then keeps to the last.
func inOrder(turns ...Turn) func(string) Turn {
	return func(string) Turn {
		turn := turns[0]
		turns = turns[min(1, len(turns)-1):]
		return turn
	}
}

func TestEachEngineIsDetectedAndGivesOneExactRow(t *testing.T) {
	for _, kind := range []string{"vllm", "sglang", "llamacpp"} {
		for _, stream := range []bool{false, true} {
			routes := kind != "llamacpp" && !stream
			engine := (&StandIn{Kind: kind, Routes: routes, Next: always(Turn{Think: "hm", Say: "é中", Commands: []string{"ls", "pwd"}})}).Start(t)
			c := connect(t, Config{URLs: []string{engine.URL}, Engine: "auto", Stream: stream})
			v := converse(t, c)
			for range 4 {
				v.say(strings.Repeat("output ", 100))
			}
			if rows := v.rows(); c.engine.name != kind || len(rows) != 1 || CheckRows(t, engine, rows) != 4 {
				t.Fatalf("%s is taken for %s, and gives %d rows", kind, c.engine.name, len(rows))
			}
			stored, routed := 0, 0
			for _, n := range v.Nodes {
				if n.Tokens != nil {
					stored += len(n.Tokens.Prompt) + len(n.Tokens.Completion)
				}
				if n.Tokens != nil && routes {
					routed += len(n.Tokens.Experts.Data) / 12
				}
			}
			if want := len(v.rows()[0].TokenIDs); stored != want || routes && routed != want-1 {
				t.Errorf("%s: %d ids and %d routings are stored for a row of %d", kind, stored, routed, want)
			}
		}
	}
}

func TestDriftSplitsRowsAndSaysWhy(t *testing.T) {
	for name, tc := range map[string]struct {
		turn Turn
		want string
	}{
		"stripped reasoning": {Turn{Think: "hm", Say: "ok"}, "reply_changed"},
		"retokenised":        {Turn{Say: "ab"}, "reply_changed"},
		"cut":                {Turn{Think: "let me th", Finish: "length"}, "reply_cut"},
	} {
		engine := (&StandIn{Kind: "vllm", StripsReasoning: true, Routes: true, Next: always(tc.turn)}).Start(t)
		v := converse(t, connect(t, Config{URLs: []string{engine.URL}, Engine: "vllm"}))
		for range 8 {
			v.say(strings.Repeat("output ", 100))
		}
		if got := v.splitReasons(); CheckRows(t, engine, v.rows()) != 8 || !slices.Equal(got, slices.Repeat([]string{tc.want}, 7)) {
			t.Errorf("%s: split reasons = %q", name, got)
		}
		if last := v.Nodes[len(v.Nodes)-1].Tokens; len(last.Prompt) > 800 {
			t.Errorf("%s: the last turn stores %d prompt ids for a message of 700", name, len(last.Prompt))
		}
	}
}

func TestEndTokenAfterACutTurnIsMasked(t *testing.T) {
	engine := (&StandIn{Kind: "vllm", Next: inOrder(Turn{Say: "half a sen", Finish: "length"}, Turn{Say: "tence"})}).Start(t)
	v := converse(t, connect(t, Config{URLs: []string{engine.URL}, Engine: "vllm", Splice: true}))
	cut := v.say("go").Tokens
	v.say("go on")
	rows, after := v.rows(), len(cut.Prompt)+len(cut.Completion)
	if CheckRows(t, engine, rows) != 2 || len(rows) != 1 || Decode(rows[0].TokenIDs[after:after+1]) != "<|end|>" || rows[0].LossMask[after] != 0 {
		t.Errorf("rows = %+v", rows)
	}
}

func TestTurnThatCannotBeShownExactIsLeftOut(t *testing.T) {
	entries := func(choice Object) []Object { return choice["logprobs"].(Object)["content"].([]Object) }
	for _, tc := range []struct {
		kind   string
		stream bool
		alter  func(reply, choice Object)
		want   string // "" if the turn trains all the same
	}{
		{"vllm", true, func(_, c Object) { c["token_ids"] = c["token_ids"].([]int32)[:2] }, "2 completion token ids, and its usage counts 3"},
		{"vllm", false, func(r, _ Object) { delete(r, "prompt_token_ids") }, "no prompt token ids"},
		{"vllm", false, func(r, _ Object) { r["prompt_token_ids"] = r["prompt_token_ids"].([]int32)[1:] }, "prompt token ids, and its usage counts"},
		{"vllm", false, func(r, _ Object) { r["prompt_token_ids"] = []float64{1, -2, 3.5} }, "not a list of token ids"},
		{"vllm", false, func(_, c Object) { c["token_ids"] = nil }, "no completion token ids"},
		{"vllm", false, func(_, c Object) { c["logprobs"] = nil }, "0 logprobs for 3"},
		{"vllm", false, func(_, c Object) { entries(c)[1]["logprob"] = -9999.0 }, "not a measured logprob"},
		{"vllm", false, func(_, c Object) { entries(c)[1]["logprob"] = nil }, "not a measured logprob"},
		{"vllm", false, func(r, _ Object) { delete(r, "usage") }, "its usage counts 0"},
		{"vllm", false, func(_, c Object) { c["routed_experts"] = "AAAA" }, ""},
		{"llamacpp", false, func(_, c Object) { c["logprobs"] = Object{"content": entries(c)[1:]} }, "2 completion token ids"},
		{"llamacpp", false, func(_, c Object) { entries(c)[1]["logprob"], entries(c)[1]["top_logprobs"] = 0, []Object{} }, "speculative decoding"},
		{"llamacpp", false, func(_, c Object) { entries(c)[1]["top_logprobs"] = []Object{} }, ""},
		{"sglang", false, func(_, c Object) { delete(c, "response_token_ids") }, ""},
		{"sglang", false, func(_, c Object) { delete(c, "meta_info") }, ""},
		{"sglang", false, func(_, c Object) { c["logprobs"] = Object{"content": entries(c)[1:]} }, ""},
		{"sglang", false, func(_, c Object) { c["response_token_ids"] = []int32{1, 2, 3} }, "differ from those of its logprobs"},
	} {
		turn := 0
		engine := (&StandIn{Kind: tc.kind, Alter: func(reply, choice Object) {
			if turn++; turn == 2 {
				tc.alter(reply, choice)
			}
		}}).Start(t)
		v := converse(t, connect(t, Config{URLs: []string{engine.URL}, Engine: tc.kind, Stream: tc.stream}))
		v.say("one")
		res := v.say("two")
		v.say("three")
		want := 2
		if tc.want == "" {
			want = 3
		}
		if n := CheckRows(t, engine, v.rows()); n != want || len(v.rows()) != 1 || !strings.Contains(res.Untrainable, tc.want) {
			t.Errorf("%s: %d turns train in %d rows, and the reason is %q; want %q", tc.kind, n, len(v.rows()), res.Untrainable, tc.want)
		}
	}
}

func TestReplyThatRanPastTheContextIsLeftOut(t *testing.T) {
	fits := len(encode(Template([]trace.Message{{Role: trace.User, Content: trace.Text("hello")}}, nil, false)+"hi<|end|>", longTokens))
	for window, want := range map[int]bool{0: true, fits: true, fits - 1: false} {
		engine := (&StandIn{Kind: "llamacpp", Window: window}).Start(t)
		res := mustSample(t, connect(t, Config{URLs: []string{engine.URL}, Engine: "auto"}).Route("r"))
		if (res.Tokens != nil) != want || strings.Contains(res.Untrainable, "--context-shift") == want {
			t.Errorf("%d tokens in a context of %d: %q", fits, window, res.Untrainable)
		}
	}
}

func TestHarnessNeitherSwitchesCaptureOffNorSeesIt(t *testing.T) {
	const body = `{"messages":[{"role":"user","content":"hi"}],"logprobs":false,"top_logprobs":0,"return_token_ids":false}`
	for _, kind := range []string{"vllm", "sglang", "llamacpp"} {
		engine := (&StandIn{Kind: kind, Routes: true}).Start(t)
		route := connect(t, Config{URLs: []string{engine.URL}, Engine: kind}).Route("r")
		res, err := route.Sample(t.Context(), outbound(t, dialect.Chat, body), nil)
		if err != nil || res.Tokens == nil || !strings.Contains(Decode(res.Tokens.Prompt), "user\nhi") {
			t.Fatalf("%s: got %+v, %v", kind, res, err)
		}
		req, _ := new(dialect.Reader).Read(dialect.Chat, http.Header{}, []byte(body))
		answer := string(req.Answer(res.Reply, &res.Reply.Message, nil))
		for _, field := range []string{"token_ids", "logprob", "meta_info", "experts"} {
			if strings.Contains(answer, field) {
				t.Errorf("%s: the harness is sent %s", kind, answer)
			}
		}
	}
}

func TestAskingForTokensRefusesToStartWithoutThem(t *testing.T) {
	good := (&StandIn{Kind: "vllm"}).Start(t).URL
	noScaleOut := play(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v1/chat/completions" {
			respond(200, `{"prompt_token_ids":[1],"usage":{"prompt_tokens":1,"completion_tokens":1},"choices":[{"message":{"content":"x"},"token_ids":[2],"logprobs":{"content":[{"logprob":-1}]}}]}`)(w, r)
		} else {
			http.NotFound(w, r)
		}
	}).URL
	for want, cfg := range map[string]Config{
		"--engine none":        {Engine: "auto", Name: "m", URLs: []string{play(t, respond(500, ""), fine).URL}},
		"asked as vllm":        {Engine: "vllm", URLs: []string{good, play(t, fine).URL}},
		"asked as llamacpp":    {Engine: "llamacpp", URLs: []string{good}},
		"connection refused":   {Engine: "auto", URLs: []string{deadURL(t), deadURL(t)}},
		"of one kind":          {Engine: "auto", URLs: []string{good, (&StandIn{Kind: "sglang"}).Start(t).URL}},
		"--enable-scale-out":   {Engine: "auto", Splice: true, URLs: []string{noScaleOut}},
		"needs vLLM or SGLang": {Engine: "auto", Splice: true, URLs: []string{(&StandIn{Kind: "llamacpp"}).Start(t).URL}},
	} {
		cfg.Retries, cfg.RetryDelay = 1, 1e6
		if _, err := Connect(t.Context(), cfg, zerolog.Nop()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want %q", err, want)
		}
	}
	if res := mustSample(t, connect(t, Config{Engine: "auto", URLs: []string{deadURL(t), good}}).Route("r")); res.Tokens == nil {
		t.Error("no tokens beside a server that is down")
	}
}

func TestKnownPrefixAlwaysAgreesWithAFullParse(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var before []int32
	var known *block
	for range 2000 {
		ids := slices.Clone(before)
		kept := len(ids)
		if kept > 0 && random.IntN(3) == 0 {
			kept = random.IntN(kept)
			// 12 becomes 123: its text still starts with the known text.
			ids[kept] = ids[kept]%1000*10 + 3 + 10000*int32(random.IntN(2))
			ids = ids[:kept+1+random.IntN(len(ids)-kept)]
		}
		for range random.IntN(600) {
			ids = append(ids, random.Int32N(1000))
		}
		list := string(formatIDs(ids))
		if random.IntN(10) == 0 {
			list = strings.ReplaceAll(list, ",", ", ")
		}
		got, err := readIDs([]byte(list), known)
		if err != nil || !slices.Equal(slices.Concat(before[:got.shared], got.rest), ids) || got.shared <= kept-blockSize || got.last.count() != len(ids) {
			t.Fatalf("%d ids, of which %d are known, read as %d shared and %d more: %v", len(ids), kept, got.shared, len(got.rest), err)
		}
		before, known = ids, got.last
	}
}

func FuzzReadIDs(f *testing.F) {
	f.Add([]byte("[1,23]"), []byte("[1,234,5]"))
	f.Add([]byte("[1, 2]"), []byte("[1,2,-3]"))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		var want []int32
		known, _ := readIDs(first, nil)
		got, err := readIDs(second, known.last)
		if !json.Valid(second) {
			return // a reply is validated before its fields are read
		}
		if _, slow := readIDs(second, nil); (slow == nil) != (err == nil) {
			t.Fatalf("error = %v, and without a prefix %v", err, slow)
		}
		if err == nil && (json.Unmarshal(second, &want) != nil || !slices.Equal(slices.Concat(known.rest[:got.shared], got.rest), want)) {
			t.Fatalf("read %+v, want %v", got, want)
		}
	})
}

func TestMediaThatARowCannotCarryIsWarnedOf(t *testing.T) {
	c := connect(t, Config{URLs: []string{(&StandIn{Kind: "vllm", Next: always(Turn{Say: "ab"})}).Start(t).URL}, Engine: "vllm"})
	log, v := logged(c), converse(t, c)
	v.add(trace.Message{Role: trace.User, Content: trace.Content{{ImageURL: "data:image/png;base64,AA=="}}})
	if v.say("go"); log.Len() > 0 {
		t.Errorf("of a picture, the log has %s", log)
	}
	v.add(trace.Message{Role: trace.User, Content: trace.Content{{Opaque: []byte(`{"type":"video_url","video_url":{"url":"v"}}`)}}})
	if v.say("go on"); !strings.Contains(log.String(), "video_url") {
		t.Errorf("of a video, the log has %s", log)
	}
}
