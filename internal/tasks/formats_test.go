package tasks

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

func gzipped(text string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	io.WriteString(w, text)
	w.Close()
	return b.String()
}

func zstded(text string) string {
	w, _ := zstd.NewWriter(nil)
	return string(w.EncodeAll([]byte(text), nil))
}

// loadAs reads one file of this name.
func loadAs(t *testing.T, name, data string) ([]*Task, error) {
	return Load(filepath.Join(write(t, map[string]string{name: data}), name), "")
}

func TestEveryFormatGivesTheSameTasks(t *testing.T) {
	const a, b = `{"prompt":"a, \"b\"","answer":"007"}`, `{"prompt":"é\nf","answer":""}`
	const csv = "prompt,answer\n\"a, \"\"b\"\"\",007\n\"é\nf\",\n"
	for name, data := range map[string]string{
		"t.jsonl.gz":       gzipped(a + "\n" + b),
		"joined.gz":        gzipped(a+"\n") + gzipped(b),
		"t.json.zst":       zstded("[" + a + "," + b + "]"),
		"t.csv":            csv,
		"typed.csv":        "prompt, answer\n\"a, \"\"b\"\"\", 007\n\"é\nf\", \n",
		"no-suffix":        csv,
		"t.csv.gz":         gzipped(csv),
		"excel.csv":        "\ufeffsep=;\r\n prompt ;answer;\r\n;;\r\n\"a, \"\"b\"\"\";007;\r\n\r\n\"é\r\nf\";;",
		"bare-quotes.tsv":  "prompt\tanswer\na, \"b\"\t007\n\"é\nf\"\t\n",
		"wrongly-said.csv": a + "\n" + b,
	} {
		list, err := loadAs(t, name, data)
		if got := brief(list); got != "1="+a+" 2="+b+" " {
			t.Errorf("%s: got %s, %v", name, got, err)
		}
	}
}

func TestCellsThatCannotBeText(t *testing.T) {
	list, err := loadAs(t, "t.csv", `,prompt,agent_timeout,files,answer`+"\n"+`0,"[{""role"":""user"",""content"":""a""}]",30,,[1]`)
	const want = `1={"column_1":"0","prompt":[{"role":"user","content":"a"}],"agent_timeout":30,"files":null,"answer":"[1]"} `
	if got := brief(list); got != want {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestUnreadableFileNamesThePlaceAndTheCure(t *testing.T) {
	rows := strings.Repeat(`{"prompt":"a"}`+"\n", 1000)
	packed := gzipped(rows)
	for name, c := range map[string]struct{ data, want string }{
		"comma.csv":    {"prompt\n\na, b\n", "comma.csv:3: the row has 2 cells, and the first row names 1 columns: put a cell"},
		"short.csv":    {"prompt,answer\n\"a\nb\",1\nc\n", "short.csv:4: the row has 1 cells"},
		"open.csv":     {"prompt,answer\na,1\n\"b,2\nc,3\n", "open.csv:3: extraneous or missing \" in quoted-field; put a cell"},
		"open.tsv":     {"prompt\tanswer\n\"a\t1\nb\t2\n", "open.tsv:2: extraneous or missing"},
		"twice.csv":    {"prompt,prompt\na,b\n", `twice.csv:1: two columns are named "prompt"`},
		"latin.csv":    {"prompt\ncaf\xe9\n", "latin.csv: line 2 is not UTF-8 text; save"},
		"late.jsonl":   {rows + "{\"prompt\":\"\xe9\"}", "late.jsonl: line 1001 is not UTF-8"},
		"nan.jsonl":    {`{"prompt": "a", "score": NaN}`, "as Python writes them, put null there"},
		"inf.jsonl":    {`{"prompt": "a", "score": -Infinity}`, "as Python writes them, put null there"},
		"blank.jsonl":  {`{"prompt": [], "problem": "a"}`, "is empty (make a prompt of other fields with --prompt-template"},
		"broken.jsonl": {rows + "\n{\"prompt\":}\n" + rows, "broken.jsonl:1002: not JSON"},
		"cut.gz":       {packed[:len(packed)-4], "cut.gz: the file is cut short or damaged"},
		"cut.csv.gz":   {gzipped("prompt\na\n")[:25], "cut.csv.gz: the file is cut short or damaged"},
		"cut.zst":      {zstded(rows)[:20], "cut.zst: the file is cut short or damaged"},
		"t.parquet.gz": {gzipped("PAR1"), "compressed as a whole"},
		"t.xlsx":       {"PK\x03\x04", "save it as CSV"},
		"t.parquet":    {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
	} {
		if _, err := loadAs(t, name, c.data); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

// The files were written by pyarrow: see testdata/parquet.py.
func TestArrowReadsLikeParquet(t *testing.T) {
	want, _ := Load("testdata/tasks.parquet", "messages")
	for _, path := range []string{"testdata/tasks.arrow", "testdata/tasks.feather"} {
		if got, err := Load(path, "messages"); err != nil || brief(got) != brief(want) {
			t.Errorf("%s: got %s, %v\nwant %s", path, brief(got), err, brief(want))
		}
	}
}

func TestAnArrowStreamThatIsCutShortIsRefused(t *testing.T) {
	whole, _ := os.ReadFile("testdata/tasks.arrow")
	for size := len(arrowStreamMagic); size < len(whole); size++ {
		err := readArrowStream("t.arrow", bytes.NewReader(whole[:size]), func(Row) error { return nil })
		if err == nil || !strings.Contains(err.Error(), "unreadable Arrow") {
			t.Fatalf("%d of %d bytes: got %v", size, len(whole), err)
		}
	}
}

func TestShards(t *testing.T) {
	dir := write(t, map[string]string{
		"data/train-00001.jsonl.gz": gzipped(`{"prompt":"b"}`), "data/train-00000.jsonl": `{"prompt":"a"}`,
		"data/README.md": "About.", "data/dataset_info.json": "{}", "data/state.json": "{}", "data/.cache/x.json": "{}",
		"test/0.csv": "prompt\nc\n",
	})
	for path, want := range map[string]string{
		"data":          `1="a" 2="b"`,
		"data/train-*":  `1="a" 2="b"`,
		"*/*[01].[cj]*": `1="a" 2="b" 3="c"`,
		"":              `1="a" 2="b" 3="c" ! ` + dir + " holds test .csv and train .jsonl files, and all of them run",
		"data/none-*":   "no file matches",
		"**/*.csv":      "name the folder",
	} {
		if got := choose(Source{Path: filepath.Join(dir, path)}); !strings.Contains(got, want) {
			t.Errorf("%s: got %s", path, got)
		}
	}
}

func TestEveryShardIsHidden(t *testing.T) {
	dir := write(t, map[string]string{"a-1.csv": "", "a-2.csv": "", "a-notes.txt": "", "snapshot/other": ""})
	os.Symlink("../a-1.csv", filepath.Join(dir, "snapshot/link.csv"))
	for path, want := range map[string][]string{
		"a-*.csv":  {"a-1.csv", "a-2.csv"},
		"a-*":      {"a-*"},
		"a-1.csv":  {"a-1.csv"},
		"snapshot": {"snapshot/link.csv", "snapshot"},
	} {
		got := Files(filepath.Join(dir, path))
		if !slices.EqualFunc(got, want, func(got, want string) bool { return got == filepath.Join(dir, want) }) {
			t.Errorf("%s: got %q", path, got)
		}
	}
}

func TestARowThatNeverEndsIsRefused(t *testing.T) {
	in := &rowReader{r: strings.NewReader("more")}
	in.pending = *bytes.NewBuffer(make([]byte, maxRow+1))
	if _, err := in.Read(make([]byte, 4)); !errors.Is(err, errLongRow) {
		t.Errorf("got %v", err)
	}
}
