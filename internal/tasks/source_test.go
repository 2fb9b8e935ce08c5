package tasks

import (
	"bufio"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/rawjson"
)

// choose gives ID="prompt" for each task, and then each warning after a "!"; or else the error.
func choose(s Source) string {
	var taken []string
	warnings, err := s.Choose(func(row Row) error {
		task, err := row.Parse()
		if err == nil {
			taken = append(taken, fmt.Sprintf("%s=%q", task.ID, task.Turns[0].Text()))
		}
		return err
	})
	if err != nil {
		return err.Error()
	}
	return strings.Join(append([]string{strings.Join(taken, " ")}, warnings...), " ! ")
}

// chooseFrom is choose for a file t.jsonl with these rows.
func chooseFrom(t *testing.T, options Options, rows ...string) string {
	dir := write(t, map[string]string{"t.jsonl": strings.Join(rows, "\n")})
	return strings.ReplaceAll(choose(Source{Path: filepath.Join(dir, "t.jsonl"), Options: options}), dir+"/", "")
}

func TestChoosingChangesNoID(t *testing.T) {
	rows := []string{
		`{"id":"x/a","prompt":"p"}`, `{"prompt":"q"}`, `{"id":"v","prompt":[{"type":"video"}]}`,
		`{"id":"x/a","prompt":"r"}`, `{"id":"x/a#2","prompt":"s"}`, `{"id":"bad"}`,
	}
	const skipped = ` ! t.jsonl:3: skipped: field "prompt": part 1: a part of type "video" is not supported`
	for _, c := range []struct {
		options Options
		want    string
	}{
		{Options{Skip: []string{"v", "bad"}}, `x/a="p" 2="q" x/a#2="r" x/a#2#2="s"`},
		{Options{Only: []string{"x*"}, Skip: []string{"x/a#2"}}, `x/a="p"`},
		{Options{Only: []string{"x/a"}}, `x/a="p" x/a#2="r"`},
		{Options{Only: []string{"[!xvb]", "typo"}}, `2="q" ! no task's ID matches ["typo"] of --only or --skip`},
		{Options{Limit: new(2)}, `x/a="p" 2="q"`},
		{Options{Limit: new(3), SkipUnsupported: true}, `x/a="p" 2="q" x/a#2="r"` + skipped + ": a prompt holds text and images"},
	} {
		if got := chooseFrom(t, c.options, rows...); got != c.want {
			t.Errorf("%+v: got %s", c.options, got)
		}
	}
	for want, options := range map[string]Options{
		"text and images (--skip-unsupported leaves such tasks out)": {},
		`t.jsonl:6: field "prompt" is missing`:                       {SkipUnsupported: true},
		"no task of t.jsonl is left to run:\nt.jsonl:3: skipped":     {SkipUnsupported: true, Only: []string{"v"}},
		`leave no task of t.jsonl; they match IDs, and its first is`: {Only: []string{"y"}},
		"not a valid glob":   {Skip: []string{"a["}},
		"cannot be negative": {Limit: new(-1)},
		"not both":           {PromptField: "a", PromptTemplate: "{a}"},
		"names no field":     {PromptTemplate: `\boxed{}`},
	} {
		if got := chooseFrom(t, options, rows...); !strings.Contains(got, want) {
			t.Errorf("%+v: got %s", options, got)
		}
	}
}

func TestWhereThePromptAndTheIDComeFrom(t *testing.T) {
	const row = `{"q":"why {n}?","n":4,"a.b":"flat","a":{"b":"deep","c":["x","y"]},"Long name":"z","answer":"secret","none":null}`
	for _, c := range []struct {
		options Options
		want    string
	}{
		{Options{PromptField: "a.b"}, `1="flat"`},
		{Options{PromptField: "a.c.1", IDField: "n"}, `4="y"`},
		{Options{PromptTemplate: `{q} {a.c} {Long name}`, IDField: "a.c.0"}, `x="why {n}? [\"x\",\"y\"] z"`},
		{Options{PromptTemplate: `{n} {{n}} {{{n}}} \boxed{} \boxed{answer} {"k": 1}`}, `1="4 {n} {4} \\boxed{} \\boxed{answer} {\"k\": 1}"`},
		{Options{PromptTemplate: `{{ n }}{{n}} \boxed{answer}`}, `1="44 \\boxed{answer}"`},
		{Options{PromptTemplate: `{none}`}, `t.jsonl:1: field "none" of --prompt-template is missing or null`},
		{Options{PromptField: "a.c.2"}, `t.jsonl:1: field "a.c.2" is missing; if one of ["Long name" "a.b" "answer" "n" "none" "q" "a.b" "a.c"]`},
		{Options{PromptField: "n"}, `t.jsonl:1: field "n": must be a string or a list`},
		{Options{PromptField: "q", IDField: "none"}, `t.jsonl:1: field "none" of --id-field is missing`},
	} {
		if got := chooseFrom(t, c.options, row); !strings.HasPrefix(got, c.want) {
			t.Errorf("%+v: got %s", c.options, got)
		}
	}
}

func TestWhatTheOptionsAddIsStoredInTheTask(t *testing.T) {
	const messages = `[{"role":"system","content":"own"},{"role":"user","content":"a"}]`
	for _, c := range []struct {
		options   Options
		row, want string
	}{
		{Options{System: "s", Setup: "u", Check: "c"}, `{"prompt":"a","check":"own","setup":null}`, `{"prompt":"a","check":"own","setup":"u","system":"s"}`},
		{Options{System: "s"}, `{"prompt":` + messages + `}`, `{"prompt":` + messages + `}`},
		{Options{IDField: "id.n"}, `{"id":{"n":1},"prompt":"a"}`, `{"prompt":"a","original_id":{"n":1}}`},
		{Options{PromptTemplate: "Do {prompt}"}, `{"prompt":"a"}`, `{"prompt":"Do a","original_prompt":"a"}`},
		{Options{PromptField: "r.input", System: "s"}, `{"r":{"input":"a","instructions":"i"}}`, `{"r":{"input":"a","instructions":"i"},"prompt":"a","system":"i"}`},
		{Options{PromptField: "r.input"}, `{"system":"solar","r":{"input":` + messages + `}}`, `{"r":{"input":` + messages + `},"prompt":` + messages + `,"original_system":"solar"}`},
	} {
		_, err := Source{Objects: []json.RawMessage{[]byte(c.row)}, Options: c.options}.Choose(func(row Row) error {
			if string(row.JSON) != c.want {
				t.Errorf("%s: got %s", c.row, row.JSON)
			}
			_, err := row.Parse()
			return err
		})
		if err != nil {
			t.Error(err)
		}
	}
}

func TestWhatARowWillLackIsNamedOnce(t *testing.T) {
	for row, want := range map[string]string{
		`{"r":{"input":"a","tools":[{"name":"f"}]}}`:                  `field "r.tools": these tools are not offered`,
		`{"r":{"input":"a","temperature":0}}`:                         `field "r.temperature": it is not sent to the model; --sampling`,
		`{"r":{"input":"a"},"extra_info":{"tools_kwargs":{"f":{}}}}`:  `field "extra_info.tools_kwargs"`,
		`{"r":{"input":"<video>a"},"videos":["v.mp4"]}`:               `field "videos": it is not sent`,
		`{"r":{"input":"a"},"images":["http://x"]}`:                   "its images are not sent",
		`{"r":{"input":"\u003cimage\u003e"},"pictures":["http://x"]}`: "the prompt's <image> is sent as text",
		`{"r":{"input":"[{'role': 'user', 'content': 'a'}]"}}`:        "the prompt is text that looks like a list of messages",
	} {
		got := chooseFrom(t, Options{PromptField: "r.input"}, `{"r":{"input":"a","tools":[]}}`, row, row, row)
		if !strings.Contains(got, " ! t.jsonl:2 and 2 more: "+want) || strings.Count(got, " ! ") != 1 {
			t.Errorf("%s: got %s", row, got)
		}
	}
}

func TestPicturesByPathTravelWithTheTask(t *testing.T) {
	picture, _ := base64.StdEncoding.DecodeString(gif)
	dir := write(t, map[string]string{
		"set/a.gif": string(picture), "set/key": "private",
		"set/good.jsonl": `{"prompt":"<image><image>","images":["a.gif",{"bytes":null,"path":"a.gif"}]}`,
		"set/bad.jsonl":  `{"prompt":"<image>","images":["key"]}`,
	})
	list, err := Load(filepath.Join(dir, "set/good.jsonl"), "")
	if err != nil || list[0].Turns[0][1].ImageURL != "data:image/gif;base64,"+gif {
		t.Fatal(brief(list), err)
	}
	assertRebuilds(t, list[0])
	if _, err := Load(filepath.Join(dir, "set/bad.jsonl"), ""); err == nil || !strings.Contains(err.Error(), "key is not a PNG") {
		t.Errorf("got %v", err)
	}
}

func FuzzTextFormats(f *testing.F) {
	for _, seed := range []string{`[{"prompt":[{"role":"user","content":"<image>"}],"images":["x"]}]`, "prompt\ta\n\"b\t\"c", "sep=;\nprompt;files\na;{}"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		_ = readStream("t", bufio.NewReader(strings.NewReader(text)), func(row Row) error {
			if row.Err == nil && !json.Valid(row.Object) {
				t.Errorf("the row %q is not JSON", row.Object)
			}
			_, _ = Parse(row.Object)
			return nil
		})
	})
}

func FuzzTemplate(f *testing.F) {
	f.Add(`{a} {{b}} \boxed{a}`)
	f.Fuzz(func(t *testing.T, text string) {
		parsed, _ := parseTemplate(text)
		if prompt, err := parsed.fill(rawjson.Build("a", "x").Object()); err == nil && !json.Valid(prompt) {
			t.Errorf("the prompt %q is not JSON", prompt)
		}
	})
}
