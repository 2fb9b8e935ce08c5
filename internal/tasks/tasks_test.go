package tasks

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

// write makes files in a new folder, and returns that.
func write(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755)
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func load(t *testing.T, text, promptField string) ([]*Task, error) {
	return Load(filepath.Join(write(t, map[string]string{"t.jsonl": text}), "t.jsonl"), promptField)
}

func brief(list []*Task) (s string) {
	for _, task := range list {
		s += fmt.Sprintf("%s=%s ", task.ID, task.JSON)
	}
	return s
}

func TestEveryLayoutGivesTheSameTasks(t *testing.T) {
	const a, b = `{"id":"a","prompt":"x<y","big":12345678901234567890}`, `{"prompt":"é"}`
	for name, text := range map[string]string{
		"lines":        a + "\n" + b + "\n",
		"untidy":       "\ufeff\r\n" + a + "  \r\n\r\n\t" + b,
		"joined files": "\ufeff" + a + "\n\ufeff" + b,
		"array":        "[" + a + "," + b + "]",
		"indented":     "[\n  " + strings.ReplaceAll(a, ",", ",\n  ") + ",\n  " + b + "\n]\n",
	} {
		list, err := load(t, text, "")
		if got, want := brief(list), "a="+a+" 2="+b+" "; got != want {
			t.Errorf("%s: got %s, %v", name, got, err)
		}
	}
}

func TestBadTaskNamesItsFileLineAndField(t *testing.T) {
	for bad, want := range map[string]string{
		`{"prompt": "x"`:    `not JSON`,
		`{"prompt": "x"}}`:  `not JSON`,
		`"x"`:               `must be an object`,
		`{"question": "x"}`: `field "prompt" is missing; if one of ["question"]`,
		`{"prompt": " "}`:   `field "prompt": is empty`,
		`{"prompt": null}`:  `field "prompt" is null`,
		`{"prompt": 3}`:     `field "prompt": must be a string or a list`,
		`{"prompt": [{"role":"narrator","content":"x"}]}`: `field "prompt": message 1: role "narrator"`,
		`{"prompt": [{"role":"system","content":"x"}]}`:   `field "prompt": has no user message`,
		`{"prompt": [{"type":"audio"}]}`:                  `field "prompt": part 1`,
		`{"prompt": "x", "id": {}}`:                       `field "id"`,
		`{"prompt": "x", "check": ["make"]}`:              `field "check": must be a string`,
		`{"prompt": "x", "user_turns": "y"}`:              `field "user_turns"`,
		`{"prompt": "x", "files": {"../a": ""}}`:          `field "files": "../a" is not`,
		`{"prompt": "x", "files": {"a/../../b": ""}}`:     `field "files": "a/../../b" is not`,
		`{"prompt": "x", "files": {"/a": ""}}`:            `field "files": "/a" is not`,
		`{"prompt": "x", "files": {"a": "", "a/b": ""}}`:  `field "files": "a" is both`,
		`{"prompt": "x", "files": {"a": "", "./a": ""}}`:  `field "files": "a" is given twice`,
		`{"prompt": "x", "files": {"a": 1}}`:              `field "files": "a" must be a string`,
		`{"prompt": "x", "memory": 512}`:                  `field "memory"`,
		`{"prompt": "x", "pids": 1.5}`:                    `field "pids"`,
		`{"prompt": "x", "check_timeout": "soon"}`:        `field "check_timeout"`,
		`{"prompt": "x", "workdir": "app"}`:               `field "workdir"`,
	} {
		const good = `{"prompt": "fine"}`
		for _, text := range []string{good + "\n\n" + bad + "\n", "[" + good + ",\n\n" + bad + "]"} {
			_, err := load(t, text, "")
			if err == nil || !strings.Contains(err.Error(), "t.jsonl:3: ") || !strings.Contains(err.Error(), want) {
				t.Errorf("%s: got %v, want %s", text, err, want)
			}
		}
	}
	if _, err := load(t, "\n", ""); err == nil {
		t.Error("an empty file was accepted")
	}
}

func TestMessagesImagesAndFurtherTurns(t *testing.T) {
	list, err := load(t, `{"q": [{"role":"system","content":"be brief"},
		{"role":"user","content":[{"type":"text","text":"what?"},{"type":"image_url","image_url":{"url":"data:image/png;base64,AA=="}}]},
		{"role":"user","content":"sure?"}], "user_turns": ["why?"], "check": null, "agent_timeout": 1.5, "memory": "1.5GiB", "pids": 9.0}`, "q")
	if err != nil {
		t.Fatal(err)
	}
	task := list[0]
	if task.System != "be brief" || len(task.Turns) != 3 || task.Turns[0][1].ImageURL == "" || task.Turns[2].Text() != "why?" ||
		task.AgentTimeout != 1500*time.Millisecond || task.MemoryBytes != 3<<29 || task.Pids != 9 {
		t.Errorf("got %+v", task)
	}
	assertRebuilds(t, task)
}

// assertRebuilds checks that a task's JSON, which is all that a trace keeps, gives the same task.
func assertRebuilds(t *testing.T, task *Task) {
	t.Helper()
	again, err := Parse(task.JSON)
	if err != nil {
		t.Fatal(err)
	}
	if again.ID, again.Origin = task.ID, task.Origin; !reflect.DeepEqual(again, task) {
		t.Errorf("rebuilt %+v from %+v", again, task)
	}
}

// The file was written by pyarrow: see testdata/parquet.py.
func TestParquet(t *testing.T) {
	list, err := Load("testdata/tasks.parquet", "messages")
	if err != nil {
		t.Fatal(err)
	}
	if len(list) != 2 || list[0].ID != "7" || list[0].System != "be brief" || list[1].Turns[0].Text() != "two é" {
		t.Fatalf("got %s", brief(list))
	}
	if !reflect.DeepEqual(list[0].Files, map[string]string{"a.txt": "A"}) || list[0].Check != "true" || list[1].Check != "" {
		t.Errorf("got %+v and %+v", list[0], list[1])
	}
	for i, wants := range [][]string{
		{`"tags":["x","y"]`, `"reward_model":{"ground_truth":"4"}`, `"difficulty":0.5`, `"env":{"k":"v"}`, `"image":{"bytes":"iVBORw=="}`, `"grid":[[1,null],[],[3]]`, `"hash":9223372036854775813`},
		{`"tags":[]`, `"reward_model":null`, `"difficulty":null`},
	} {
		for _, want := range wants {
			if !strings.Contains(string(list[i].JSON), want) {
				t.Errorf("%s lacks %s", list[i].JSON, want)
			}
		}
		assertRebuilds(t, list[i])
	}
	if _, err := Load("testdata/tasks.parquet", ""); err == nil || !strings.Contains(err.Error(), `tasks.parquet: row 1: field "prompt" is missing`) {
		t.Errorf("got %v", err)
	}
	whole, _ := os.ReadFile("testdata/tasks.parquet")
	if _, err := load(t, string(whole[:len(whole)/2]), ""); err == nil || !strings.Contains(err.Error(), "unreadable Parquet") {
		t.Errorf("half a file: got %v", err)
	}
}
