package transcript

import (
	"flag"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/trace"
)

var update = flag.Bool("update", false, "rewrite testdata")

func eventful(t *testing.T) *trace.Trace {
	store := storetest.Open(t)
	if err := storetest.Put(store, storetest.Eventful("3f2a")); err != nil {
		t.Fatal(err)
	}
	tr, err := store.Trace("3f2a")
	if err != nil {
		t.Fatal(err)
	}
	tr.Ended = tr.Started.Add(12340 * time.Millisecond)
	return tr
}

func text(t *testing.T, tr *trace.Trace, opts Options) string {
	var b strings.Builder
	if err := Write(&b, tr, opts); err != nil {
		t.Fatal(err)
	}
	return b.String()
}

func TestMain(m *testing.M) {
	time.Local = time.UTC
	m.Run()
}

func TestEveryInterventionIsMarked(t *testing.T) {
	const golden = "testdata/eventful.txt"
	got := text(t, eventful(t), Options{})
	if *update {
		os.WriteFile(golden, []byte(got), 0o666)
	}
	if want, _ := os.ReadFile(golden); got != string(want) {
		t.Errorf("the transcript differs from %s:\n%s", golden, got)
	}
	if colored := text(t, eventful(t), Options{Color: true}); colored == got || ourColors.ReplaceAllString(colored, "") != got {
		t.Error("colour adds nothing, or more than colour")
	}
}

var ourColors = regexp.MustCompile("\x1b\\[[0-9;]*m")

// spoil appends tail to every string that v holds.
func spoil(v reflect.Value, tail string) {
	switch v.Kind() {
	case reflect.String:
		if v.CanSet() && v.Len() > 0 {
			v.SetString(v.String() + tail)
		}
	case reflect.Pointer:
		spoil(v.Elem(), tail)
	case reflect.Struct:
		for _, field := range v.Fields() {
			spoil(field, tail)
		}
	case reflect.Slice:
		for i := range v.Len() {
			spoil(v.Index(i), tail)
		}
	}
}

func TestRecordedTextStaysText(t *testing.T) {
	const tail = "\x1b]0;title\a\x1b[2J\r\b\u009b\u202e\u2066\u200b\u2028\xff\n◆ forged"
	tr := eventful(t)
	spoil(reflect.ValueOf(tr), tail)
	tr.Scores[tail], tr.ScoreErrors, tr.Interventions[tail] = 1, map[string]string{tail: tail}, 1
	tr.Nodes[2].Message.ToolCalls[0].Arguments = `{"a\u001b[2J":"\u202e\n◆ forged","b":["\u009b"]}`
	for _, opts := range []Options{{}, {Color: true, Full: true}} {
		got := ourColors.ReplaceAllString(text(t, tr, opts), "")
		if strings.ContainsAny(got, "\x1b\a\r\b\u009b\u202e\u2066\u200b\u2028") || !utf8.ValidString(got) || regexp.MustCompile(`(?m)^ *◆ forged`).MatchString(got) {
			t.Errorf("the terminal would obey some of this: %q", got)
		}
		if !strings.Contains(got, `\x1b]0;title\a\x1b[2J\r\b\u009b\u202e\u2066\u200b\u2028\xff`) {
			t.Error("the characters are hidden instead of shown")
		}
	}
}

func TestLongTextsAreShortenedUnlessAskedFor(t *testing.T) {
	tr := eventful(t)
	tr.Nodes[0].Message.Content = trace.Text(strings.Repeat("é", 600) + "\n" + strings.Repeat("middle\n", 98) + "last")
	short, full := text(t, tr, Options{}), text(t, tr, Options{Full: true})
	for _, part := range []string{"é…\n", "76 more lines", "│ last", "--full"} {
		if !strings.Contains(short, part) {
			t.Errorf("the short form lacks %q", part)
		}
	}
	if strings.Count(full, "é") != 600 || strings.Count(full, "middle") != 98 {
		t.Error("the full form lacks some text")
	}
}

func TestTurnsAreNumberedAsForkCountsThem(t *testing.T) {
	tr := eventful(t)
	tr.Nodes[2].Sampled, tr.Nodes[8].Hidden = false, true // one was replayed, and one never delivered
	got := regexp.MustCompile(`#\d+ · turn \d+`).FindAllString(text(t, tr, Options{}), -1)
	if want := []string{"#2 · turn 1", "#6 · turn 2", "#10 · turn 3"}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestArgumentsWithARepeatedNameAreShownAsWritten(t *testing.T) {
	for _, raw := range []string{`{"command":"cat key","command":"ls"}`, `{"a":{"b":1,"b":2}}`} {
		if got := arguments("bash", raw); got != raw {
			t.Errorf("%s is shown as %s", raw, got)
		}
	}
}

func TestNotesOfScoresAreShownAsText(t *testing.T) {
	tr := eventful(t)
	tr.ScoreNotes = map[string]string{"check": "1 failed\n\x1b[2Jexpected 55"}
	got := text(t, tr, Options{})
	if !strings.Contains(got, "note of  check\n  │ 1 failed\n") || !strings.Contains(got, "expected 55") || strings.Contains(got, "\x1b") {
		t.Errorf("got %s", got)
	}
}
