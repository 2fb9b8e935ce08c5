package search

import (
	"slices"
	"strings"
	"testing"

	"github.com/interpose/interpose/trace"
)

func TestAPhraseIsFoundAsTheTextSpellsIt(t *testing.T) {
	for _, tc := range []struct{ query, text, want string }{
		{"配置文件", "我们需要修改配置文件然后重新启动服务。", "配置文件"},
		{"nginx", "重启nginx服务", "nginx"},
		{"cafe", "Un CAFÉ, un cafe\u0301, des cafés", "CAFÉ|cafe\u0301"},
		{"résumé", unescaped(`{"f":"a\nr\u00e9sum\u00e9"}`), "résumé"},
		{`C:\temp\newdir`, unescaped(`{"p":"c:\\temp\\newdir"}`), `c:\temp\newdir`},
		{`"two lines"`, "over two\n  lines", "two\n  lines"},
		{`"a a b"`, "a a a b", "a a b"},
		{"relative*", "RelativeDelta, relatives", "RelativeDelta|relatives"},
		{"failed", "1 \x1b[1;31mFAILED\x1b[0m", "FAILED"},
		{"cat", "concatenate", ""},
		{"οδος", "ΟΔΌΣ", "ΟΔΌΣ"},
	} {
		if got := strings.Join(Parse(tc.query)[0].In(tc.text), "|"); got != tc.want {
			t.Errorf("%s in %q: %q, want %q", tc.query, tc.text, got, tc.want)
		}
	}
}

func TestTheEscapesOfAResultAreReadOnlyInJSON(t *testing.T) {
	for result, want := range map[string]bool{`{"name": "a\nZebra"}`: true, `r\u00e9sum\u00e9\nZebra`: true, `C:\nZebra`: false} {
		nodes := []trace.Node{{Message: trace.Message{Role: trace.Tool, Content: trace.Text(result)}}}
		found := slices.ContainsFunc(Texts(nodes, nil, nil, nil, nil), func(text Text) bool { return Parse("zebra")[0].In(text.Text) != nil })
		if found != want {
			t.Errorf("in %s: %v", result, found)
		}
	}
}

func FuzzATextFindsItself(f *testing.F) {
	f.Add("配置 Café x\u0301 ｶﾞ ½ \xff")
	f.Fuzz(func(t *testing.T, text string) {
		text = strings.ReplaceAll(text, `"`, "")
		for _, p := range Parse(`"` + text + `"`) {
			indexed := strings.Fields(strings.TrimSuffix(Document([]string{text}), "¶ "))
			if len(p.In(text)) != 1 || !slices.Equal(p.Words, indexed) {
				t.Errorf("%q is found as %q, and indexed as %q", p.Words, p.In(text), indexed)
			}
		}
	})
}
