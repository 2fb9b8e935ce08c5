package worker

import (
	"bufio"
	"bytes"
	"strings"
	"testing"
)

// However a line is cut into reads, it arrives whole, and a question that is accepted has one topic.
func FuzzLine(f *testing.F) {
	for _, seed := range []string{
		`{"id":1}`, `{"id":2,"state":"gAQu","again":true}`, `{"began":3}`, `{"ran":{"3":0.1}}`, `{"retire":"stuck"}`,
		`{"id":1,"question":1,"history":true}`, `{"id":1,"question":1,"judge":{},"history":true}`, `{"judge":{}}`,
		" {\"id\":1}\r\nnext", strings.Repeat("x", 16),
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		line, _ := readLine(bufio.NewReaderSize(bytes.NewReader(data), 16))
		want, _, _ := bytes.Cut(data, []byte("\n"))
		if !bytes.Equal(line, bytes.TrimSpace(want)) {
			t.Errorf("read %q of %q", line, data)
		}
		var m message
		if m.read(line) == nil && m.Question != nil && m.History == (m.Judge != nil) {
			t.Errorf("accepted the question %q", line)
		}
	})
}
