package upstream

import (
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestAReplyThatEndedAsSGLangAbortedItDoesNotGoOn(t *testing.T) {
	finished := regexp.MustCompile(`"finish_reason":"(stop|tool_calls|length)"`)
	for name, example := range map[string]struct {
		turn     Turn
		settings Object
		finish   string
	}{
		"at its end token":        {Turn{Say: "ab"}, nil, "stop"},
		"in its second stretch":   {Turn{Say: "ab", Commands: []string{"ls"}, Aborts: []int{9}}, Object{"tools": bashTool}, "tool_calls"},
		"at max_tokens":           {Turn{Say: "ab", Finish: "length"}, Object{"max_tokens": len(encode("ab", nil))}, "length"},
		"at one of its stop ids":  {Turn{Say: "ab", End: "c"}, Object{"stop_token_ids": encode("c", nil)}, "stop"},
		"before its step was out": {Turn{Say: "ab", End: "<|end|>c"}, nil, ""},
	} {
		engine, aborts := &StandIn{Kind: "sglang", Next: inOrder(example.turn, Turn{Say: "again"})}, false
		url := inFront(t, engine, func(w http.ResponseWriter, r *http.Request, _ Object) bool {
			if !aborts || !strings.HasSuffix(r.URL.Path, "/chat/completions") {
				return false
			}
			reply := httptest.NewRecorder()
			engine.ServeHTTP(reply, r)
			aborts = !finished.Match(reply.Body.Bytes())
			io.WriteString(w, finished.ReplaceAllString(reply.Body.String(), `"finish_reason":"abort"`))
			return true
		})
		c := connect(t, Config{URLs: []string{url}, Engine: "sglang"})
		log, v := logged(c), converse(t, c)
		for name, value := range example.settings {
			v.settings[name] = value
		}
		aborts = true
		res := v.say("go")

		if example.finish == "" {
			if res.Reply.Message.Text() != "again" || !strings.Contains(log.String(), errPastTheEnd.Error()) {
				t.Errorf("%s: the reply is %+v, and the log has %s", name, res.Reply, log)
			}
			continue
		}
		sampled := engine.Log()
		if len(sampled) != 1 || !slices.Equal(res.Tokens.Completion, sampled[0].Completion) {
			t.Errorf("%s: %d generations gave %q", name, len(sampled), Decode(res.Tokens.Completion))
		}
		if m := res.Reply.Message; res.Reply.FinishReason != example.finish || m.Text() != "ab" || len(m.ToolCalls) != len(example.turn.Commands) {
			t.Errorf("%s: the reply is %+v", name, res.Reply)
		}
	}
}
