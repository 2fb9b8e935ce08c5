package schema

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestASchemaStandsByItself(t *testing.T) {
	file := filepath.Join(t.TempDir(), "other.json")
	if err := os.WriteFile(file, []byte(`{}`), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{`[]`, `{"type": "string"}`, `{"type": "object", "required": 1}`, `{"type": "object", "$ref": "file://` + file + `"}`} {
		if _, err := Compile(json.RawMessage(text)); err == nil {
			t.Errorf("%s was taken", text)
		}
	}
}

func FuzzCheck(f *testing.F) {
	s, err := Compile(json.RawMessage(`{"type": "object", "additionalProperties": {"type": "integer", "minimum": 0}}`))
	if err != nil {
		f.Fatal(err)
	}
	for _, seed := range []string{`{"a": 1}`, `{"a": 1e999999999}`, `{"a": -1, "b": "x"}`, `[]`, `{"` + strings.Repeat("a", 1e5) + `": ""}`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, arguments string) {
		err := s.Check(arguments)
		if err == nil && json.Unmarshal([]byte(arguments), new(map[string]float64)) != nil {
			t.Error("it passed, and is no object of numbers")
		}
		if err != nil && (err.Error() == "" || len(err.Error()) > 5*maxProblems*maxLength) {
			t.Errorf("the model is told %d bytes", len(err.Error()))
		}
	})
}
