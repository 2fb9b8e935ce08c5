// Package load is the workload of the benchmark and the survival tests: agents
// that re-send a growing history, a model that costs next to nothing, and the
// real binary between them.
package load

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
)

const (
	systemBytes = 20 << 10
	toolsBytes  = 20 << 10
	resultBytes = 4 << 10
	toolCount   = 20
)

// Dialect is the API that a conversation speaks, by its route.
type Dialect string

// Chat keeps the bytes of earlier messages, as the OpenAI SDK does. Messages is
// shaped like Claude Code and Responses like Codex: both shuffle keys and replay
// the model's calls in a form of their own, and the first moves its cache markers
// and varies its system prompt's first block.
const (
	Chat      Dialect = "/chat/completions"
	Messages  Dialect = "/messages"
	Responses Dialect = "/responses"
)

// Target is where one rollout sends its turns.
type Target struct {
	ID string `json:"id"`
	// URL has no /v1.
	URL string `json:"url"`
	Key string `json:"api_key"`
}

// Conversation is one rollout's history. Each turn adds a 1 KB reply and a 4 KB result.
type Conversation struct {
	Target
	// Calls holds the ID of the call in each reply that has arrived.
	Calls []string

	// Notice, in Chat, is put at the start of the system prompt. It needs no escapes.
	Notice string

	dialect Dialect
	stream  bool
	rng     *rand.Rand
	// settled is the history that will not change again, and newest the last user
	// block of Messages, which carries the cache marker.
	settled []byte
	newest  string
}

// NewConversation returns a conversation that has not begun.
func NewConversation(t Target, d Dialect, stream bool, seed int) *Conversation {
	c := &Conversation{Target: t, dialect: d, stream: stream, rng: rand.New(rand.NewPCG(uint64(seed), 1))}
	prompt := quote(fmt.Sprintf("Fix the failing test in task %d.", seed))
	switch d {
	case Chat:
		c.settled = fmt.Appendf(nil, `%s},{"role":"user","content":%s}`, system()[1:], prompt)
	case Messages:
		c.newest = `"type":"text","text":` + prompt
	case Responses:
		c.settled = fmt.Appendf(nil, `{"type":"message","role":"developer","content":[{"type":"input_text","text":%s}]},`+
			`{"type":"message","role":"user","content":[{"type":"input_text","text":%s}]}`, system(), prompt)
	}
	return c
}

const marker = `"cache_control":{"type":"ephemeral"}`

// Body returns the next request, in pieces.
func (c *Conversation) Body() [][]byte {
	text := func(format string, args ...any) []byte { return fmt.Appendf(nil, format, args...) }
	members := [][][]byte{{text(`"model":"fake"`)}, {text(`"stream":%t`, c.stream)}, {tools()[c.dialect]}}
	switch c.dialect {
	case Chat:
		members = slices.Insert(members, 0, [][]byte{text(`"messages":[{"role":"system","content":"%s`, c.Notice), c.settled, text("]")})
	case Messages:
		members = append(members,
			[][]byte{text(`"messages":[`), c.settled, text(`{"role":"user","content":[{%s,%s}]}]`, c.newest, marker)},
			[][]byte{text(`"system":[{"type":"text","text":"x-anthropic-billing-header: cc_version=2.1.358.1; cch=%05x;"},{"type":"text","text":`,
				c.rng.IntN(1<<20)), system(), text(",%s}]", marker)},
			[][]byte{text(`"max_tokens":32000`)})
	case Responses:
		metadata := []string{`"thread":"t"`, `"turn":"u"`, `"window":"w"`}
		c.rng.Shuffle(len(metadata), func(i, j int) { metadata[i], metadata[j] = metadata[j], metadata[i] })
		members = append(members, [][]byte{text(`"input":[`), c.settled, text("]")},
			[][]byte{text(`"store":false,"client_metadata":{%s}`, strings.Join(metadata, ","))})
	}
	if c.dialect != Chat {
		c.rng.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })
	}
	var pieces [][]byte
	for _, m := range members {
		pieces = append(append(pieces, []byte(",")), m...)
	}
	pieces[0] = []byte("{")
	return append(pieces, []byte("}"))
}

// Send sends the next request and returns the ID of the call in its reply.
func (c *Conversation) Send(ctx context.Context, client *http.Client) (string, error) {
	var readers []io.Reader
	size := 0
	for _, piece := range c.Body() {
		readers, size = append(readers, bytes.NewReader(piece)), size+len(piece)
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, c.URL+"/v1"+string(c.dialect), io.MultiReader(readers...))
	if err != nil {
		return "", err
	}
	req.ContentLength = int64(size)
	reply, err := Do(client, req, c.Key)
	if err != nil {
		return "", err
	}
	// The rest of the reply is always the same, so it is checked and not parsed.
	_, rest, _ := bytes.Cut(reply, []byte(`"`+callPrefix))
	id, _, found := bytes.Cut(rest, []byte(`"`))
	if !found || !bytes.Contains(reply, []byte("go test ./...")) || !bytes.Contains(reply, []byte(" run")) {
		return "", fmt.Errorf("the reply is not the model's: %.300s", reply)
	}
	return callPrefix + string(id), nil
}

// Turn sends the next request, and adds the reply and a fresh result to the history.
func (c *Conversation) Turn(ctx context.Context, client *http.Client) error {
	id, err := c.Send(ctx, client)
	if err == nil {
		c.Add(id, c.Result())
	}
	return err
}

// Add adds a reply with this call, and its result, which is a JSON string.
func (c *Conversation) Add(id, result string) {
	c.Calls = append(c.Calls, id)
	switch c.dialect {
	case Chat:
		c.settled = fmt.Appendf(c.settled, `,{"role":"assistant","content":"%s","tool_calls":[{%s}]},{"role":"tool","content":%s,"tool_call_id":%q}`,
			replyText, callMembers(id), result, id)
	case Messages:
		c.settled = fmt.Appendf(c.settled, `{"role":"user","content":[{%s}]},{"role":"assistant","content":[{"type":"text","text":"%s"},`+
			`{"type":"tool_use","id":%q,"name":"tool_0","input":{"mode":"fast","cmd":"go test ./..."}}]},`, c.newest, replyText, id)
		c.newest = fmt.Sprintf(`"tool_use_id":%q,"type":"tool_result","content":%s,"is_error":false`, id, result)
	case Responses:
		c.settled = fmt.Appendf(c.settled, `,{"role":"assistant","type":"message","id":"msg_%[1]s","content":[{"text":"%[2]s","type":"output_text"}]}`+
			`,{"type":"function_call","id":"fc_%[1]s","name":"tool_0","arguments":%[3]s,"call_id":%[1]q}`+
			`,{"type":"function_call_output","call_id":%[1]q,"output":%[4]s}`, id, replyText, arguments, result)
	}
}

// Lengthen adds so many turns of 5 KB, as if they had been played before.
func (c *Conversation) Lengthen(turns int) {
	for n := range turns {
		c.Add(fmt.Sprint("earlier_", n), c.Result())
	}
}

// Result returns a JSON string of about 4 KB that needs escapes and multi-byte UTF-8.
func (c *Conversation) Result() string {
	lines := []string{
		"func handle%x(w http.ResponseWriter, r *http.Request) error {\n",
		"\tif err := load(\"cfg/%x.json\"); err != nil && n < max {\n",
		"\t\treturn fmt.Errorf(\"open %x: %%w\\n\", err)\n",
		"\t// naïve résumé check → 検証 ✓ %x\n",
		"\ttotal += weights[0x%x] * scale\n}\n\n",
	}
	var b strings.Builder
	for b.Len() < resultBytes {
		fmt.Fprintf(&b, lines[c.rng.IntN(len(lines))], c.rng.Uint32())
	}
	return quote(b.String())
}

var system = sync.OnceValue(func() []byte { return []byte(quote(prose(systemBytes))) })

var tools = sync.OnceValue(func() map[Dialect][]byte {
	var params []string
	for _, name := range []string{"cmd", "path", "pattern", "limit", "mode"} {
		params = append(params, fmt.Sprintf(`%q:{"type":"string","description":%s}`, name, quote(prose(60))))
	}
	schema := fmt.Sprintf(`{"type":"object","properties":{%s},"required":["cmd"]}`, strings.Join(params, ","))
	description := quote(prose(toolsBytes/toolCount - len(schema) - 80))
	all := map[Dialect][]byte{}
	for d, format := range map[Dialect]string{
		Chat:      `{"type":"function","function":{"name":"tool_%d","description":%s,"parameters":%s}}`,
		Messages:  `{"name":"tool_%d","description":%s,"input_schema":%s}`,
		Responses: `{"type":"function","name":"tool_%d","description":%s,"strict":false,"parameters":%s}`,
	} {
		list := make([]string, toolCount)
		for i := range list {
			list[i] = fmt.Sprintf(format, i, description, schema)
		}
		all[d] = fmt.Appendf(nil, `"tools":[%s]`, strings.Join(list, ","))
	}
	return all
})

func prose(n int) string {
	const line = "Read the file before you edit it, keep each change small, and run the \"unit\" tests afterwards.\n"
	return strings.Repeat(line, n/len(line)+1)[:n]
}

func quote(s string) string {
	var b strings.Builder
	enc := json.NewEncoder(&b)
	enc.SetEscapeHTML(false)
	_ = enc.Encode(s) // a string always encodes
	return strings.TrimSpace(b.String())
}

// Do sends a JSON request with a key. Any status but success is an error.
func Do(client *http.Client, req *http.Request, key string) ([]byte, error) {
	req.Header.Set("Authorization", "Bearer "+key)
	req.Header.Set("Content-Type", "application/json")
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode >= 300 {
		err = fmt.Errorf("%s: %.300s", resp.Status, body)
	}
	return body, err
}
