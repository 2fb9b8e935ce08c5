package dialects

import (
	"bytes"
	"io"
	"net/http"
	"strings"
	"testing"

	ic "github.com/interpose/interpose/interception"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
)

func TestOtherRoutesAreServedOrRefusedInTheClientsForm(t *testing.T) {
	r := open(t, mode{api: dt.Chat}, ic.Config{}, ic.Options{})
	const openAI, anthropic, google = "Authorization", "Anthropic-Version", "X-Goog-Api-Key"
	for _, c := range []struct {
		client, route, body string
		status              int
		want                []string
	}{
		{openAI, "GET /v1/models/org/name", "", 200, []string{`"id":"org/name"`, `"object":"model"`}},
		{anthropic, "GET /v1/models/org%2Fname", "", 200, []string{`"id":"org/name"`, `"type":"model"`}},
		{google, "GET /v1/models/name", "", 200, []string{`"name":"models/name"`}},
		{openAI, "POST /v1/responses/input_tokens", `{"input":"hi"}`, 200, []string{`"input_tokens":`, `"response.input_tokens"`}},
		{google, "POST /v1beta/models/org/name:countTokens", `{"contents":{"parts":{"text":"hi"}}}`, 200, []string{`{"totalTokens":`}},
		{openAI, "POST /v1/embeddings", "", 404, []string{`{"error":{`, "a client of its own"}},
		{openAI, "GET /v1/responses/resp_1", "", 404, []string{`{"error":{`, "send the whole conversation"}},
		{openAI, "POST /chat/completions", "", 404, []string{"with /v1"}},
		{openAI, "GET /v1/chat/completions", "", 404, []string{"POST /v1/chat/completions"}},
		{anthropic, "POST /v1/messages/batches", "", 404, []string{`{"type":"error"`, "not_found_error", "one by one"}},
		{google, "POST /v1beta/cachedContents", "", 404, []string{`"status":"NOT_FOUND"`, "send the whole conversation"}},
		{google, "POST /v1beta/models/m:streamGenerateContent", "", 400, []string{`"status":"INVALID_ARGUMENT"`, "?alt=sse"}},
	} {
		method, path, _ := strings.Cut(c.route, " ")
		req := must(http.NewRequestWithContext(t.Context(), method, r.url+path, strings.NewReader(c.body)))
		req.Header.Set("X-Api-Key", r.session.Key())
		req.Header.Set(c.client, "set")
		response := must(http.DefaultClient.Do(req))
		body := string(must(io.ReadAll(response.Body)))
		response.Body.Close()
		equal(t, c.route, response.StatusCode, c.status)
		for _, want := range c.want {
			if !strings.Contains(body, want) {
				t.Errorf("%s: no %s in %s", c.route, want, body)
			}
		}
	}
}

func TestGeminisKeyMayBeInTheQuery(t *testing.T) {
	r := open(t, mode{api: dt.Gemini}, ic.Config{}, ic.Options{})
	r.setModel(func(w http.ResponseWriter, _ dt.Object) { r.say(w, dt.Turn{Text: "Done."}) })
	for key, status := range map[string]int{r.session.Key(): 200, "wrong": 401} {
		response := must(http.Post(r.url+r.agent.Route()+"?key="+key, "application/json", bytes.NewReader(r.agent.Body())))
		response.Body.Close()
		equal(t, "status", response.StatusCode, status)
	}
}
