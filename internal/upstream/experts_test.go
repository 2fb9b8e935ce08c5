package upstream

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

func TestOnlyTheRoutingOfNewPositionsIsFetched(t *testing.T) {
	for _, kind := range []string{"vllm", "sglang"} {
		for _, splice := range []bool{false, true} {
			calls, says := Turn{Think: "hm", Commands: []string{"ls"}}, Turn{Think: "so", Say: "ab"}
			engine := (&StandIn{Kind: kind, Routes: true, StripsReasoning: true, Next: inOrder(calls, calls, calls, says, calls, calls, says)}).Start(t)
			v := converse(t, connect(t, Config{URLs: []string{engine.URL}, Engine: kind, Splice: splice}))
			v.say(strings.Repeat("start ", 5000))
			for range 9 {
				v.say(strings.Repeat("output ", 40))
			}
			rows := v.rows()
			length := int64(len(rows[len(rows)-1].TokenIDs))
			if sent := engine.Routed.Load(); CheckRows(t, engine, rows) != 10 || sent > length*3/2 {
				t.Errorf("%s, splice %t: the engine sent %d positions for a sequence of %d", kind, splice, sent, length)
			}
		}
	}
}

// A template may change what no rule foresees. Here it is the start of a long first message.
func TestRoutingIsWholeWhenThePromptChangesBeforeTheOffset(t *testing.T) {
	for _, kind := range []string{"vllm", "sglang"} {
		for _, shortens := range []bool{false, true} {
			for _, ignores := range []bool{false, true} {
				if shortens && ignores {
					continue // the reply's own routing is passed over then, and is left out with a warning
				}
				engine := &StandIn{Kind: kind, Routes: true, IgnoresOffset: ignores}
				engine.Render = func(text string) string {
					if !strings.Contains(text, "third") {
						return text
					}
					if shortens {
						return strings.ReplaceAll(text, "second ", "")
					}
					return strings.Replace(text, "second", "SECOND", 1)
				}
				v := converse(t, connect(t, Config{URLs: []string{engine.Start(t).URL}, Engine: kind}))
				for _, word := range []string{"first ", "second ", "third ", "fourth "} {
					v.say(strings.Repeat(word, map[bool]int{true: 900, false: 90}[word == "second "]))
				}
				if rows := v.rows(); CheckRows(t, engine, rows) != 4 || len(rows) != 2 {
					t.Errorf("%s: %d rows", kind, len(rows))
				}
			}
		}
	}
}

func TestAnEngineThatTakesNoOffsetHasItsLongRepliesSifted(t *testing.T) {
	for _, kind := range []string{"vllm", "sglang"} {
		engine := (&StandIn{Kind: kind, Routes: true, IgnoresOffset: true}).Start(t)
		c := connect(t, Config{URLs: []string{engine.URL}, Engine: kind})
		v := converse(t, c)
		v.say(strings.Repeat("x", siftFrom/16))
		v.say("more")
		last := v.say("more").Tokens
		if CheckRows(t, engine, v.rows()) != 3 || !c.servers[0].ignoresOffset.Load() || cap(last.Experts.Data) > 12*1000 {
			t.Errorf("%s: %d bytes are kept for %d new ids", kind, cap(last.Experts.Data), len(last.Prompt))
		}
	}
}

func FuzzRouting(f *testing.F) {
	f.Add("AQAAAAIAAAA=", 0)
	f.Add(base64.StdEncoding.EncodeToString([]byte("\x93NUMPY\x01\x00\x40\x00{'descr': '|u1', 'fortran_order': False, 'shape': (2, 1, 1), } \n\x01\x02")), 1)
	f.Fuzz(func(t *testing.T, text string, skip int) {
		got := &capture{routing: readRouting(strings.NewReader(text), skip&3), skip: skip & 3}
		if e, err := got.experts(2, []int{1}, skip>>2&1); err == nil && len(e.Data) != 2*(2-e.Start)*product(e.Shape) {
			t.Fatalf("%d bytes of the shape %v from position %d of 2", len(e.Data), e.Shape, e.Start)
		}
	})
}

func FuzzSiftRouting(f *testing.F) {
	f.Add(`a "routed_experts":"b"`, []byte("\xff\xff\xff"), 0)
	f.Add("", []byte("routing"), 2*textBlock-40)
	f.Fuzz(func(t *testing.T, content string, array []byte, padding int) {
		quoted, _ := json.Marshal(content)
		encoded := base64.StdEncoding.EncodeToString(array)
		before := `{"routed_experts":null,"content":` + string(quoted) + "," + strings.Repeat(" ", padding&0x1ffff) + `"routed_experts": "`
		var rest, taken bytes.Buffer
		text := strings.NewReader(before + strings.ReplaceAll(encoded, "/", `\/`) + `"}`)
		err := siftRouting(iotest.HalfReader(text), &rest, func(r io.Reader) { taken.ReadFrom(r) })
		if err != nil || rest.String() != before+`"}` || taken.String() != encoded {
			t.Fatalf("took %q and left %.200q: %v", &taken, &rest, err)
		}
	})
}
