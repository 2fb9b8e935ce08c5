package upstream

import (
	"fmt"
	"strings"
	"testing"
)

// BenchmarkCapture reads a reply whose prompt has 40,000 known ids and 1,000 new ones.
func BenchmarkCapture(b *testing.B) {
	list := func(item string, n int) string { return "[" + strings.Repeat(item+",", n-1) + item + "]" }
	known, _ := readIDs([]byte(list("12345", 40_000)), nil)
	body := fmt.Appendf(nil, `{"prompt_token_ids":%s,"choices":[{"message":{"content":"x"},"token_ids":%s,"logprobs":{"content":%s}}],"usage":{"prompt_tokens":41000,"completion_tokens":200}}`,
		list("12345", 41_000), list("12345", 200), list(`{"token":"tok","logprob":-0.3125,"bytes":[116,111,107],"top_logprobs":[]}`, 200))
	c := &call{Client: connect(b, Config{}), out: hello(b), prior: &Prefix{last: known.last}}
	b.ReportAllocs()
	b.SetBytes(int64(len(body)))
	for b.Loop() {
		got, res := c.newCapture(), &Result{}
		c.out.Take = got.take
		got.reply, _ = c.out.ReadReply(body)
		if c.record(b.Context(), got, res); len(res.Tokens.Prompt) != 1000 {
			b.Fatal(res.Untrainable)
		}
	}
}
