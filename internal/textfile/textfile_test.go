package textfile

import (
	"io"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
)

func TestEveryFormReadsLikeTheCleanOne(t *testing.T) {
	for name, data := range map[string]string{
		"clean":        "a\né\n",
		"BOM and CRLF": "\xef\xbb\xbfa\r\né\r\n",
		"joined files": "\ufeffa\r\n\ufeffé\n",
		"CR":           "a\ré\r",
		"UTF-16LE":     "\xff\xfea\x00\r\x00\n\x00\xe9\x00\n\x00",
		"UTF-16BE":     "\xfe\xff\x00a\x00\n\x00\xe9\x00\n",
	} {
		if got, err := Decode([]byte(data)); string(got) != "a\né\n" {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
		if got, err := io.ReadAll(NewReader(iotest.OneByteReader(strings.NewReader(data)))); string(got) != "a\né\n" {
			t.Errorf("%s, byte by byte: got %q, %v", name, got, err)
		}
	}
}

func TestOtherEncodingsAreRefusedByFileAndLine(t *testing.T) {
	for name, c := range map[string]struct{ data, line string }{
		"Latin-1":              {"ok\n\ncaf\xe9\n", "3"},
		"Latin-1 after a BOM":  {"\xef\xbb\xbfok\ncaf\xe9\n", "2"},
		"UTF-16LE with no BOM": {"a\x00\n\x00", "1"},
		"UTF-16BE with no BOM": {"\x00a\x00\n", "1"},
		"UTF-32":               {"\xff\xfe\x00\x00a\x00\x00\x00", "1"},
	} {
		path := filepath.Join(t.TempDir(), "saved.txt")
		os.WriteFile(path, []byte(c.data), 0o600)
		want := "saved.txt: line " + c.line + " is not UTF-8 text; save the file as UTF-8"
		if _, err := Read(path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestHugeFileIsRefusedUnread(t *testing.T) {
	path := filepath.Join(t.TempDir(), "huge")
	os.WriteFile(path, nil, 0o600)
	os.Truncate(path, MaxSize+1)
	if _, err := Read(path); err == nil || !strings.Contains(err.Error(), "limit") {
		t.Errorf("got %v", err)
	}
}

func TestLinesSkipsBlanksAndKeepsNumbers(t *testing.T) {
	got := maps.Collect(Lines([]byte("a\n \n\ufeff b")))
	if len(got) != 2 || string(got[1]) != "a" || string(got[3]) != "b" {
		t.Errorf("got %v", got)
	}
}
