package conversation

import (
	"strings"
	"testing"

	"github.com/interpose/interpose/trace"
)

// However a result was rewritten, a prompt that quotes a long one whole shows the rewrite.
func FuzzQuotedResult(f *testing.F) {
	f.Add("the key is SECRET-42, so keep it", "the key is ***, so keep it")
	f.Add("a\n\"b\" é\n"+strings.Repeat("line ", 40), "")
	f.Add("1 2 3 4 5 6 7 8 9 10 11 12 13", "1 2 0 4 5 6 7 8 9 10 11 12 13 and more")
	f.Fuzz(func(t *testing.T, original, shown string) {
		c := New()
		call := c.AddCall(trace.ToolCall{ID: "a"})
		result, _ := call.Result(trace.Text(original), false)
		c.Rewrite(result, nil, trace.Text(shown), false)
		quoted := strings.TrimSpace(original)
		prompt := c.NewMapping(&trace.Message{Role: trace.User, Content: trace.Text(quoted)})
		c.HideQuotes(prompt)
		if got := prompt.Entry.Message().Text(); len(quoted) >= unmistakable && got != strings.TrimSpace(shown) {
			t.Errorf("the quote reads %q", got)
		}
	})
}
