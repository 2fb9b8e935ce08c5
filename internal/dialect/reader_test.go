package dialect_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/interpose/interpose/internal/dialect"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/trace"
)

// describe returns all that can be seen of the outcome of a Read.
func describe(req *dialect.Request, err error) string {
	if err != nil {
		return fmt.Sprintf("%#v", err)
	}
	out := fmt.Sprintln(req.Model, req.Stream, string(req.Tools), req.Fingerprint)
	for i, item := range req.Items {
		m := req.Message(i)
		out += fmt.Sprintln(item, string(dt.JSON(m)))
		if dialect.Key(&m) != item.Key || m.Role != item.Role {
			panic(fmt.Sprintf("item %d does not describe its message %+v", i, m))
		}
	}
	for _, native := range []bool{false, true} {
		if o, err := req.Outbound(req.View(), dialect.Imposed{Native: native}); err != nil {
			out += fmt.Sprintln(err)
		} else {
			out += fmt.Sprintln(bodyOf(o), o.Dropped)
		}
	}
	return out
}

func agree(t *testing.T, warm *dialect.Reader, d dialect.Dialect, body []byte) {
	t.Helper()
	if got, want := describe(warm.Read(d, nil, body)), describe(new(dialect.Reader).Read(d, nil, body)); got != want {
		t.Errorf("%s %q\nwarm: %s\ncold: %s", d.Name(), body, got, want)
	}
}

// grow adds a turn with one call, and its result.
func grow(a *dt.Agent, n int, result string) {
	id := fmt.Sprint("call_", n)
	stream := a.Members["stream"]
	a.Members["stream"] = false
	a.Accept(a.Reply(dt.Turn{Text: "Next.", Reasoning: "Hm.", Calls: []trace.ToolCall{bash(id, "ls "+id)}}, false))
	a.Members["stream"] = stream
	a.Report(dt.Result{ID: id, Text: result})
}

// mutate changes a history as a harness or an accident might, and returns the next body.
func mutate(a *dt.Agent, step int, pick func(n int) int) []byte {
	i := pick(len(a.Elements))
	switch pick(10) {
	case 0:
		a.Say("Go on.")
	case 1:
		a.Elements[i] = maps.Clone(a.Elements[i].(dt.Object))
		a.Elements[i].(dt.Object)["marker"] = pick(3)
	case 2:
		a.Elements = slices.Insert(a.Elements, pick(len(a.Elements)), a.Elements[i])
	case 3:
		if len(a.Elements) > 1 {
			a.Elements = slices.Delete(a.Elements, i, i+1)
		}
	case 4:
		a.Elements = a.Elements[:i+1]
	case 5:
		body := a.Body()
		body[pick(len(body))] = `"\,:]}0 x`[pick(9)]
		return body
	case 6:
		body := a.Body()
		return body[:pick(len(body))]
	default:
		grow(a, step, fmt.Sprint("result ", pick(3)))
	}
	return a.Body()
}

func TestWarmReaderAgreesWithAColdOne(t *testing.T) {
	for api, d := range dialects {
		var warm dialect.Reader
		var wg sync.WaitGroup
		for branch := range uint64(3) {
			wg.Go(func() {
				a, random := api.NewAgent("Be brief.", "Fix it.", false), rand.New(rand.NewPCG(branch, 1))
				for step := range 80 {
					agree(t, &warm, d, mutate(a, step, random.IntN))
				}
			})
		}
		wg.Wait()
	}
}

func TestRespellingKeepsAMessagesIdentity(t *testing.T) {
	key := func(d dialect.Dialect, history string) dialect.Digest {
		member := map[bool]string{false: "messages", true: "input"}[d == dialect.Responses]
		return read(d, `{"`+member+`":[`+history+`]}`).Items[0].Key
	}
	const use = `{"role":"assistant","content":[{"type":"text","text":"a b"},{"type":"tool_use","id":"1","name":"f","input":{"x":1000,"y":"é"}}]}`
	for _, c := range []struct {
		d    dialect.Dialect
		a, b string
		same bool
	}{
		{dialect.Messages, `{"role":"user","content":"a\nb"}`, `{"content":[{"text":"a","type":"text"},{"type":"text","text":"\u0062","cache_control":{"type":"ephemeral"}}],"role":"user"}`, true},
		{dialect.Messages, `{"role":"user","content":[{"type":"document","n":1}]}`, `{"role":"user","content":[{"cache_control":{},"n":1.0,"type":"document"}]}`, true},
		{dialect.Messages, use, `{"role":"assistant","content":[{"type":"thinking","thinking":"t"},{"type":"tool_use","id":"1","name":"f","input":{"y":"\u00e9", "x":1000.0}},{"type":"text","text":" a\nb\n"}]}`, true},
		{dialect.Responses, `{"role":"assistant","content":"a"}`, `{"type":"reasoning","id":"r","summary":[],"content":null},{"type":"message","id":"m","role":"assistant","phase":null,"content":[{"type":"output_text","text":"a","annotations":[]}]}`, true},
		{dialect.Chat, `{"role":"system","content":"a"}`, `{"role":"developer","content":"a"}`, true},
		{dialect.Chat, `{"role":"tool","tool_call_id":"1","content":""}`, `{"role":"tool","tool_call_id":"2","content":null}`, true},
		{dialect.Messages, use, strings.Replace(use, "1000", "1001", 1), false},
		{dialect.Messages, use, strings.Replace(use, `"1"`, `"2"`, 1), false},
		{dialect.Chat, `{"role":"user","content":"a"}`, `{"role":"user","content":"a "}`, false},
		{dialect.Chat, `{"role":"user","content":"a"}`, `{"role":"system","content":"a"}`, false},
		{dialect.Chat, `{"role":"user","content":"a"}`, `{"role":"user","name":"n","content":"a"}`, false},
		{dialect.Chat, `{"role":"user","content":"a"}`, `{"role":"user","content":[{"type":"text","text":"a"},{"type":"image_url","image_url":{"url":"u"}}]}`, false},
	} {
		equal(t, c.a+" is "+c.b, key(c.d, c.a) == key(c.d, c.b), c.same)
	}
}

var code = strings.Repeat("\tif err := run(\"x\"); err != nil {\n\t\treturn err\n\t}\n", 50)

// session returns an agent after this many turns, with 20 KB of system prompt
// and 2.5 KB a result.
func session(api *dt.API, name string, turns int) *dt.Agent {
	a := api.NewAgent(strings.Repeat("Be brief. ", 2000), name, false)
	for n := range turns {
		grow(a, n, fmt.Sprint(name, n, code))
	}
	return a
}

// Parsing allocates, so a count that does not grow shows that nothing old is parsed.
func TestKnownHistoryIsNotParsedAgain(t *testing.T) {
	for api, d := range dialects {
		a := session(api, "task", 200)
		for range 50 {
			a.Say("Again.")
		}
		var r dialect.Reader
		var bodies [][]byte
		for i := range 8 {
			a.Elements[3].(dt.Object)["marker"] = i // a change early in the history
			bodies = append(bodies, a.Body())
		}
		must(r.Read(d, nil, bodies[0]))
		allocations := testing.AllocsPerRun(6, func() {
			bodies = bodies[1:]
			must(r.Read(d, nil, bodies[0]))
		})
		if allocations > 150 {
			t.Errorf("%s: %v allocations to read %d elements of which one is new", api.Name, allocations, len(a.Elements))
		}
	}
}

func TestReaderKeepsNoTextAndStaysBounded(t *testing.T) {
	live := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	for api, d := range dialects {
		r, before := new(dialect.Reader), live()
		for n := range 6000 {
			must(r.Read(d, nil, fmt.Appendf(nil, `{%q:[{"role":"user","content":"%[2]d %[3]s","parts":{"text":"%[2]d"}}]}`, api.History, n, strings.Repeat(" ", 2000))))
		}
		if held := live() - before; held > 600<<10 {
			t.Errorf("%s: the reader holds %d KB after 12 MB of messages", api.Name, held>>10)
		}
		runtime.KeepAlive(r)
	}
}

func TestEqualToolsAreOneSliceInAllRollouts(t *testing.T) {
	for api, d := range dialects {
		body := string(api.NewAgent("s", "p", false).Body())
		if a, b := read(d, body), read(d, body); &a.Tools[0] != &b.Tools[0] {
			t.Errorf("%s: two copies of the tools", api.Name)
		}
	}
}

// BenchmarkTurn measures all that this package does for the last turn of a rollout.
func BenchmarkTurn(b *testing.B) {
	for _, turns := range []int{50, 500} {
		for _, api := range dt.APIs {
			a := session(api, "task", turns)
			body, upstream := a.Body(), dt.Chat.Reply(dt.Turn{Text: "Next.", Calls: []trace.ToolCall{bash("c", "ls")}}, false)
			changing := strings.LastIndex(string(body), "task")
			b.Run(fmt.Sprint(api.Name, ",turns=", turns), func(b *testing.B) {
				var r dialect.Reader
				view := must(r.Read(dialects[api], nil, body)).View()
				b.SetBytes(int64(len(body)))
				b.ReportAllocs()
				for n := 0; b.Loop(); n++ {
					copy(body[changing:], fmt.Sprintf("%04x", n&0xffff))
					req := must(r.Read(dialects[api], nil, body))
					m := req.Message(len(view) - 1)
					view[len(view)-1].Wire = dialect.Wire(&m, false)
					o := must(req.Outbound(view, dialect.Imposed{}))
					o.Body(false)
					reply := must(o.ReadReply(upstream))
					req.Answer(reply, &reply.Message, nil)
				}
			})
		}
	}
}

func BenchmarkStreamOf200Chunks(b *testing.B) {
	stream := string(dt.Chat.Reply(dt.Turn{Text: strings.Repeat("word", 100), Calls: []trace.ToolCall{bash("c", strings.Repeat("word", 95))}}, true))
	o := &dialect.Outbound{Dialect: dialect.Chat}
	b.SetBytes(int64(len(stream)))
	b.ReportAllocs()
	for b.Loop() {
		must(o.ReadStream(strings.NewReader(stream)))
	}
}
