package dialects

import (
	"strings"
	"testing"

	ic "github.com/interpose/interpose/interception"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
)

// forgetIDs takes the IDs and signatures off an agent's calls and results, as many Gemini clients do.
func forgetIDs(a *dt.Agent) {
	for _, content := range a.Elements {
		for _, part := range dt.List(content, "parts") {
			delete(part.(dt.Object), "thoughtSignature")
			for _, member := range []string{"functionCall", "functionResponse"} {
				o, _ := dt.At(part, member).(dt.Object)
				delete(o, "id")
			}
		}
	}
}

func TestGeminiClientThatKeepsNoIDsStaysGuardedAndOneChain(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, noCurl("No network."), ic.Options{})
		for _, word := range []string{"one", "two", "three"} {
			turn := calling(bash("", "curl"), bash("", "ls"), bash("", "ls"))
			turn.Reasoning = "Again."
			equal(t, "delivered", len(r.turn(turn).Calls), 2)
			r.agent.Report(dt.Result{Text: word + " a"}, dt.Result{Text: word + " b"})
			forgetIDs(r.agent)
		}
		r.turn(dt.Turn{Text: "Done."})
		r.extends()
		equal(t, "answers and signatures sent", []int{count(r.sent(-1), "No network."), count(r.sent(-1), dt.Secret)}, []int{3, 3})
		if m.native {
			equal(t, "IDs that the model never wrote", count(r.sent(-1), "id"), 0)
		}
		equal(t, "nodes", len(chain(t, must(r.store.Trace(r.session.ID())))), 15)

		// The agent cuts its first two turns out. The third is still known, with its answer.
		r.agent.Elements = append(r.agent.Elements[:1], r.agent.Elements[5:7]...)
		r.turn(dt.Turn{Text: "Still done."})
		equal(t, "answers sent after the cut", count(r.sent(-1), "No network."), 1)

		var results []string
		tr := r.seal()
		for _, n := range tr.Path(14) {
			if n.Message.ToolCallID != "" {
				results = append(results, n.Message.Text())
			}
		}
		equal(t, "results", strings.Join(results, ","), "No network.,one a,one b,No network.,two a,two b,No network.,three a,three b")
		equal(t, "calls", len(tr.ToolCalls), 9)
	}, dt.Gemini)
}
