package conversation

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/interpose/interpose/trace"
)

// However a result was rewritten, a prompt that quotes a long one has the words of the rewrite.
func FuzzQuotedResult(f *testing.F) {
	f.Add("the key is SECRET-42, so keep it", "the key is ***, so keep it")
	f.Add("a\n\"b\" é\n"+strings.Repeat("line ", 40), "")
	f.Add("1 2 3 4 5 6 7 8 9 10 11 12 13", "1 2 0 4 5 6 7 8 9 10 11 12 13 and more")
	f.Fuzz(func(t *testing.T, original, shown string) {
		c := New()
		call := c.AddCall(trace.ToolCall{ID: "a"})
		result, _ := call.Result(trace.Text(original), false)
		c.Rewrite(result, trace.Text(shown), false)
		quoted := strings.TrimSpace(original)
		prompt := c.NewMapping(&trace.Message{Role: trace.User, Content: trace.Text(quoted)})
		c.HideQuotes(prompt, Setting{Afresh: true})
		got, want := prompt.Entry.Message().Text(), strings.TrimSpace(shown)
		plain := utf8.ValidString(original) && utf8.ValidString(shown) && !strings.ContainsAny(original+shown, `\&`) && len(splitWords(quoted).words) > 0
		if plain && len(quoted) >= unmistakable && !slices.Equal(splitWords(got).plain(), splitWords(want).plain()) {
			t.Errorf("the quote reads %q", got)
		}
	})
}

func TestEveryOneOfManyRedactionsIsFound(t *testing.T) {
	var original, shown strings.Builder
	for i := range 400 {
		fmt.Fprintf(&original, "user%d has the key sk-%dx%d since May\n", i, i, i*7919)
		fmt.Fprintf(&shown, "user%d has the key *** since May\n", i)
	}
	c := New()
	result, _ := c.AddCall(trace.ToolCall{ID: "a"}).Result(trace.Text(original.String()), false)
	c.Rewrite(result, trace.Text(shown.String()), false)
	secondHalf := func(text string) string { return text[strings.Index(text, "user200"):] }
	for quote, want := range map[string]string{secondHalf(original.String()): secondHalf(shown.String()), "I saw sk-200x1583800.": "I saw ***."} {
		prompt := c.NewMapping(&trace.Message{Role: trace.User, Content: trace.Text(quote)})
		c.HideQuotes(prompt, Setting{Afresh: true})
		if got := prompt.Entry.Message().Text(); got != want {
			t.Errorf("got %.200q, want %.200q", got, want)
		}
	}
}
