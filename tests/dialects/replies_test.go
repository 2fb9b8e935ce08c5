package dialects

import (
	"bufio"
	"database/sql"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	ic "github.com/interpose/interpose/interception"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

func TestReplyCutAtTheTokenLimitSaysSo(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, ic.Config{}, ic.Options{})
		equal(t, "stop reason", r.turn(dt.Turn{Text: "Half a", Stop: m.upstream().Cut}).Stop, m.api.Cut)
		equal(t, "recorded", r.seal().ModelCalls[0].FinishReason, "length")
	})
}

func TestUnknownFieldsAndValuesDoNotFailAReply(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, ic.Config{Model: ic.Model{FinishReasons: map[string]string{"novel_reason": "stop"}}}, ic.Options{})
		turn := dt.Turn{Text: "Done.", Stop: "novel_reason"}
		if m.upstream() == dt.Responses {
			turn.Stop = "" // its status says whether there is a reply at all
		}
		r.setModel(func(w http.ResponseWriter, _ dt.Object) { r.say(w, turn) })
		body := r.ask(r.agent)
		got := r.agent.Accept(body)
		equal(t, "text", got.Text, "Done.")
		if m.upstream() == m.api {
			equal(t, "service tier", r.agent.Whole(body)["service_tier"], any("unheard-of"))
			equal(t, "stop reason passed on", got.Stop == "novel_reason", m.api == dt.Messages)
		}
	})
}

func TestTurnIsStoredBeforeItsFirstByteArrives(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, ic.Config{}, ic.Options{})
		other := must(sql.Open("sqlite3", r.db+"?_txlock=immediate&_busy_timeout=60000"))
		defer other.Close()
		reader := must(storage.Open(r.db, storage.Options{ReadOnly: true}))
		defer reader.Close()
		r.setModel(func(w http.ResponseWriter, _ dt.Object) {
			lock := must(other.Begin()) // slows the store down
			time.AfterFunc(100*time.Millisecond, func() { lock.Rollback() })
			r.say(w, dt.Turn{Text: "Done."})
		})
		r.send(r.agent.Route(), r.agent.Body())
		equal(t, "stored", chain(t, must(reader.Trace(r.session.ID()))), []string{"harness|system|Be brief.", "harness|user|Fix it.", "model|assistant|Done."})
	}, dt.Responses)
}

// held sends the agent's request, and lets the model answer only when three
// keep-alives have come. It returns the whole stream.
func (r *rollout) held(model func(http.ResponseWriter)) []byte {
	release := make(chan struct{})
	r.setModel(func(w http.ResponseWriter, _ dt.Object) {
		<-release
		model(w)
	})
	stream := bufio.NewReader(r.send(r.agent.Route(), r.agent.Body()).Body)
	var seen string
	for strings.Count(seen, "\n\n") < 3 {
		seen += must(stream.ReadString('\n'))
	}
	close(release)
	// Codex's idle timer ignores comments.
	equal(r.t, "keep-alives are events", len(dt.Events([]byte(seen))) == 3, r.api == dt.Messages || r.api == dt.Responses)
	return append([]byte(seen), must(io.ReadAll(stream))...)
}

var overflows = map[string]string{
	"vLLM":      `{"error":{"message":"This model's maximum context length is 4096 tokens. However, you requested 0 output tokens and your prompt contains at least 5000 input tokens.","type":"BadRequestError","param":"input_tokens"}}`,
	"SGLang":    `{"object":"error","message":"The input (5000 tokens) is longer than the model's context length (4096 tokens).","type":"BadRequestError","param":null,"code":400}`,
	"SGLang 2":  `{"object":"error","message":"Requested token count exceeds the model's maximum context length of 4096 tokens. You requested a total of 6000 tokens: 5000 tokens from the input messages and 1000 tokens for the completion.","type":"BadRequestError","code":400}`,
	"llama.cpp": `{"error":{"code":400,"message":"request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it","type":"exceed_context_size_error","n_prompt_tokens":5000,"n_ctx":4096}}`,
	"Google":    `{"error":{"code":400,"message":"The input token count (5000) exceeds the maximum number of tokens allowed (4096).","status":"INVALID_ARGUMENT"}}`,
	"Anthropic": `{"type":"error","error":{"type":"invalid_request_error","message":"prompt is too long: 5000 tokens > 4096 maximum"}}`,
}

var tooLong = map[*dt.API]*regexp.Regexp{
	dt.Messages: regexp.MustCompile(`^prompt is too long: \d+ tokens > 4096 maximum$`),
	dt.Gemini:   regexp.MustCompile(`^The input token count \(\d+\) exceeds the maximum number of tokens allowed \(4096\)\.$`),
}

func TestOverflowIsReportedInTheWordsThatEachAgentKnows(t *testing.T) {
	for _, api := range dt.APIs {
		check := func(what string, failure any) {
			if tooLong[api] != nil {
				equal(t, what, tooLong[api].MatchString(dt.Text(failure, "message")), true)
			} else {
				equal(t, what, dt.Text(failure, "code"), "context_length_exceeded")
			}
		}
		prompt := open(t, mode{api: api}, ic.Config{}, ic.Options{})
		late := open(t, mode{api: api, stream: true}, ic.Config{KeepAlive: time.Millisecond}, ic.Options{})
		for engine, body := range overflows {
			refuse := func(w http.ResponseWriter) { http.Error(w, body, http.StatusBadRequest) }
			prompt.setModel(func(w http.ResponseWriter, _ dt.Object) { refuse(w) })
			response := prompt.send(prompt.agent.Route(), prompt.agent.Body(), "X-Claude-Code-Session-Id", "s")
			equal(t, api.Name+" status from "+engine, response.StatusCode, http.StatusBadRequest)
			check(api.Name+" from "+engine, dt.Parse(must(io.ReadAll(response.Body)))["error"])

			events := dt.Events(late.held(refuse))
			last := events[len(events)-1]
			if api == dt.Responses {
				last = last["response"].(dt.Object)
			}
			check(api.Name+" after keep-alives from "+engine, last["error"])
		}
		equal(t, api.Name+" ending", prompt.seal().Status, trace.Truncated)
	}
}

func TestEndedRolloutGetsAReplyThatNoClientRetries(t *testing.T) {
	for api, status := range map[*dt.API]int{dt.Chat: 410, dt.Messages: 410, dt.Responses: 400, dt.Gemini: 410} {
		r := open(t, mode{api: api}, ic.Config{}, ic.Options{})
		r.seal()
		response := r.send(r.agent.Route(), r.agent.Body())
		equal(t, api.Name, []any{response.StatusCode, response.Header.Get("X-Should-Retry")}, []any{status, "false"})
	}
}
