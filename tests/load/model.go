package load

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	replyTokens   = 200
	bytesPerToken = 4
	callPrefix    = "call_n"
	arguments     = `"{\"cmd\":\"go test ./...\"}"`
)

var (
	words     = []string{"I ", "will", " run", " the", " go", " tes", "ts", ".\\n"}
	replyText = strings.Repeat(strings.Join(words, ""), replyTokens/len(words))
)

func callMembers(id string) string {
	return fmt.Sprintf(`"id":%q,"type":"function","function":{"name":"tool_0","arguments":%s}`, id, arguments)
}

// Model answers every chat completion with 200 tokens of text and one call. It
// does not parse the request.
type Model struct {
	// Delay comes before each reply.
	Delay time.Duration
	// Tokens adds token ids and logprobs as vLLM does, to replies that are not streamed.
	Tokens bool
	// Routing adds random expert routing too, from the offset that the request gives.
	Routing bool
	// Splits makes the sampled ids others than the next prompt has, as when a template drops reasoning.
	Splits bool

	calls atomic.Int64
}

var requests = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func (m *Model) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !strings.HasSuffix(r.URL.Path, string(Chat)) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, `{"data":[{"id":"fake"}]}`)
		return
	}
	buf := requests.Get().(*bytes.Buffer)
	buf.Reset()
	_, err := buf.ReadFrom(r.Body)
	// The same text inside a JSON string cannot match: its quotes would be escaped.
	_, after, _ := bytes.Cut(buf.Bytes(), []byte(`"stream":`))
	stream, prompt := bytes.HasPrefix(bytes.TrimLeft(after, " "), []byte("true")), buf.Len()/bytesPerToken
	offset := 0
	if m.Routing {
		offset = routingOffset(buf.Bytes())
	}
	requests.Put(buf)
	if err != nil {
		return
	}
	n := m.calls.Add(1)
	time.Sleep(m.Delay)
	head := fmt.Sprintf(`"id":"chatcmpl-%d","created":1700000000,"model":"fake"`, n)
	call := callMembers(callPrefix + strconv.FormatInt(n, 10))
	usage := fmt.Sprintf(`"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}`, prompt, replyTokens, prompt+replyTokens)
	if stream {
		writeStream(w, head, call, usage)
		return
	}
	var promptIDs, sampled string
	if m.Tokens {
		promptIDs = `,"prompt_token_ids":[` + ids().text(0, prompt) + "]"
		first := prompt
		if m.Splits {
			first++
		}
		sampled = `,"token_ids":[` + ids().text(first, first+replyTokens) + `],"logprobs":{"content":[` + logprobs() + "]}"
	}
	if m.Routing {
		sampled += `,"routed_experts":"` + routingPlace + `"`
	}
	body := fmt.Appendf(nil, `{%s,"object":"chat.completion","choices":[{"index":0,"message":{"role":"assistant","content":"%s","tool_calls":[{%s}]},"finish_reason":"tool_calls"%s}],%s%s}`,
		head, replyText, call, sampled, usage, promptIDs)
	w.Header().Set("Content-Type", "application/json")
	pieces := net.Buffers{body}
	if m.Routing {
		pieces = withRouting(body, prompt+replyTokens-1-offset)
	}
	size := 0
	for _, piece := range pieces {
		size += len(piece)
	}
	w.Header().Set("Content-Length", strconv.Itoa(size))
	_, _ = pieces.WriteTo(w)
}

func writeStream(w http.ResponseWriter, head, call, usage string) {
	w.Header().Set("Content-Type", "text/event-stream")
	chunk := func(delta, finish, rest string) {
		fmt.Fprintf(w, `data: {%s,"object":"chat.completion.chunk","choices":[{"index":0,"delta":{%s},"finish_reason":%s}]%s}`+"\n\n", head, delta, finish, rest)
		_ = http.NewResponseController(w).Flush()
	}
	chunk(`"role":"assistant","content":""`, "null", "")
	for i := range replyTokens {
		chunk(`"content":"`+words[i%len(words)]+`"`, "null", "")
	}
	chunk(`"tool_calls":[{"index":0,`+call+"}]", "null", "")
	chunk("", `"tool_calls"`, ","+usage)
	_, _ = io.WriteString(w, "data: [DONE]\n\n")
}

// idList is one long sequence of ids. Every prompt is a prefix of it and every
// completion comes next, so each turn's ids extend the last turn's.
type idList struct {
	all    string
	starts []int
}

func (l idList) text(from, to int) string { return l.all[l.starts[from] : l.starts[to]-1] }

// ids are uniform over a large vocabulary, which packs worse than real text.
var ids = sync.OnceValue(func() idList {
	rng := rand.New(rand.NewPCG(1, 1))
	var all []byte
	var starts []int
	for range 1 << 20 {
		starts = append(starts, len(all))
		all = append(strconv.AppendInt(all, rng.Int64N(150_000), 10), ',')
	}
	return idList{string(all), starts}
})

var logprobs = sync.OnceValue(func() string {
	rng := rand.New(rand.NewPCG(2, 2))
	entries := make([]string, replyTokens)
	for i := range entries {
		entries[i] = fmt.Sprintf(`{"token":"tok","logprob":%v,"bytes":[116,111,107],"top_logprobs":[]}`, float64(float32(-rng.ExpFloat64())))
	}
	return strings.Join(entries, ",")
})
