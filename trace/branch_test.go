package trace_test

import (
	"strconv"
	"strings"
	"testing"

	"github.com/interpose/interpose/trace"
)

// graph builds a trace from lines of "PARENT KIND TEXT", with "-" for a root. The
// kinds are user, result, own (an assistant message of the harness), say and call
// (replies without and with a call, tools on offer), bare (a reply with none on
// offer) and copy, whose text is a node's ID. "say@side" declares a branch.
func graph(lines ...string) *trace.Trace {
	t := &trace.Trace{}
	for id, line := range lines {
		words := strings.SplitN(line, " ", 3)
		kind, declared, _ := strings.Cut(words[1], "@")
		n := trace.Node{ID: id, Origin: trace.FromHarness, Branch: trace.Branch(declared), Message: trace.Message{Role: trace.Assistant, Content: trace.Text(words[2])}}
		if parent, err := strconv.Atoi(words[0]); err == nil {
			n.Parent = &parent
		}
		switch kind {
		case "user":
			n.Message.Role = trace.User
		case "result":
			n.Message.Role = trace.Tool
		case "copy":
			of, _ := strconv.Atoi(words[2])
			n.Origin, n.Message, n.CopyOf = t.Nodes[of].Origin, t.Nodes[of].Message, &of
		case "say", "call", "bare":
			n.Origin, n.Sampled = trace.FromModel, true
			call := trace.ModelCall{Node: &id}
			if kind != "bare" {
				call.Tools = []byte(`[{"type":"function"}]`)
			}
			if kind == "call" {
				n.Message.ToolCalls = []trace.ToolCall{{ID: words[2]}}
			}
			t.ModelCalls = append(t.ModelCalls, call)
		}
		t.Nodes = append(t.Nodes, n)
	}
	return t
}

func TestLabel(t *testing.T) {
	for name, c := range map[string]struct {
		graph []string
		// want has the branch of each reply. format1 is set where the first rule differs.
		want, format1 string
	}{
		"a chain": {graph: []string{"- user go", "0 call a", "1 result x", "2 say done"}, want: "main main"},
		"a title first": {
			graph: []string{"- user title?", "0 bare Fixing", "- user go", "2 call a", "3 result x", "4 say done"},
			want:  "side main main",
		},
		"a title after the answer": {graph: []string{"- user go", "0 say done", "- user title?", "2 bare Fixing"}, want: "main side"},
		"a title taken from the task": {
			graph: []string{"- user title: Fix it", "0 bare Fix it", "- user Fix it", "2 say done"},
			want:  "side main",
		},
		"a task without tools, and a helper with them": {
			graph: []string{"- user go", "0 bare one", "1 user x", "2 bare two", "- user classify", "4 call a"},
			want:  "main main main", format1: "side side main",
		},
		"the same, retold": {
			graph: []string{"- user go", "0 bare one", "0 own ONE", "2 user x", "3 bare two", "- user classify", "5 call a"},
			want:  "main main main", format1: "side side main",
		},
		"the same, under a changing prompt": {
			graph: []string{"- user 10:00", "0 bare one", "- user 10:01", "2 copy 1", "3 user x", "4 bare two", "- user classify", "6 call a"},
			want:  "main main main", format1: "side main main",
		},
		"a plan that is carried out": {
			graph: []string{"- user plan?", "0 bare list it", "- user Do: list it", "2 say done"},
			want:  "main main", format1: "side main",
		},
		"a plan that is parsed": {
			graph: []string{"- user plan?", `0 bare {"steps": ["list it", "fix it"]}`, "- user Do: list it, then fix it", "2 say done"},
			want:  "main main", format1: "side main",
		},
		"a turn that the harness leaves out": {
			graph: []string{"- user go", "0 call a", "0 user It gave x", "2 say done"},
			want:  "main main", format1: "abandoned main",
		},
		"a summary that opens a conversation": {
			graph: []string{"- user go", "0 call a", "- user sum up", "2 bare we listed", "- user So far: we listed", "4 say done"},
			want:  "main compaction main", format1: "main side main",
		},
		"a helper whose reply is a result": {
			graph: []string{"- user go", "0 call a", "- user read this", "2 bare a page", "1 result a page", "4 say done"},
			want:  "main subagent main", format1: "main side main",
		},
		"an answer after unfinished work": {
			graph: []string{"- user go", "0 call a", "- user answer now", "2 bare Paris"},
			want:  "main main", format1: "main side",
		},
		"an answer from notes": {
			graph: []string{"- user go", "0 say my notes", "- user answer from my notes", "2 bare Paris"},
			want:  "main main", format1: "main side",
		},
		"a subagent": {
			graph: []string{"- user go", "0 call a", "- user errand", "2 say report", "1 result report", "4 say done"},
			want:  "main subagent main",
		},
		"a reply passed over":     {graph: []string{"- user go", "0 say one", "0 say two"}, want: "abandoned main"},
		"the first of two chosen": {graph: []string{"- user go", "0 say one", "0 say two", "1 user more", "3 say done"}, want: "main abandoned main"},
		"two that a judge reads": {
			graph: []string{"- user go", "0 say one", "0 say two", "- user one or two?", "3 say first"},
			want:  "main main main", format1: "abandoned main main",
		},
		"declared samples":     {graph: []string{"- user go", "0 say@main one", "0 say@main two"}, want: "main main", format1: "abandoned main"},
		"a declared title":     {graph: []string{"- user title?", "0 bare@main Fixing", "- user go", "2 say done"}, want: "main main"},
		"a declared side call": {graph: []string{"- user go", "0 bare done", "- user classify", "2 say@side yes"}, want: "main side", format1: "side side"},
	} {
		t.Run(name, func(t *testing.T) {
			if c.format1 == "" {
				c.format1 = c.want
			}
			for _, rule := range []struct {
				label func(*trace.Trace)
				want  string
			}{{(*trace.Trace).Label, c.want}, {(*trace.Trace).LabelFormat1, c.format1}} {
				tr := graph(c.graph...)
				rule.label(tr)
				var got []string
				for _, n := range tr.Nodes {
					if n.Sampled {
						got = append(got, string(n.Branch))
					}
				}
				if strings.Join(got, " ") != rule.want {
					t.Errorf("got %v, want %s", got, rule.want)
				}
			}
		})
	}
}
