// Package schema checks the arguments that a model wrote against a tool's JSON Schema.
package schema

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/santhosh-tekuri/jsonschema/v6"
)

// Schema describes the arguments of one tool. It is safe for concurrent use.
type Schema struct{ compiled *jsonschema.Schema }

// Compile reads a schema, which can refer to nothing outside itself. With none, any object fits.
func Compile(text json.RawMessage) (*Schema, error) {
	if text == nil {
		text = json.RawMessage(`{"type": "object"}`)
	}
	doc, err := jsonschema.UnmarshalJSON(bytes.NewReader(text))
	if object, _ := doc.(map[string]any); err != nil || object["type"] != "object" {
		return nil, errors.New(`its parameters must be a JSON Schema with "type": "object"`)
	}
	const url = "tool:///parameters"
	compiler := jsonschema.NewCompiler()
	compiler.UseLoader(jsonschema.SchemeURLLoader{})
	if err := compiler.AddResource(url, doc); err != nil {
		return nil, err
	}
	compiled, err := compiler.Compile(url)
	if err != nil {
		return nil, fmt.Errorf("its parameters are not a valid JSON Schema: %s", strings.Join(strings.Fields(err.Error()), " "))
	}
	return &Schema{compiled}, nil
}

// What the model is told is kept short, however much it wrote.
const (
	maxProblems = 8
	maxLength   = 400
)

// Check says what is wrong with the text of some arguments, in words for the model that wrote it.
func (s *Schema) Check(arguments string) error {
	var value any
	if err := json.Unmarshal([]byte(arguments), &value); err != nil {
		return fmt.Errorf("they are not valid JSON: %.*s", maxLength, strings.TrimPrefix(err.Error(), "json: "))
	}
	err := s.compiled.Validate(value)
	if err == nil {
		return nil
	}
	var problems []string
	_, list, _ := strings.Cut(err.Error(), "\n") // the first line names the schema
	for line := range strings.Lines(list) {
		problem := strings.TrimPrefix(strings.Trim(line, " -\n"), "at '': ")
		problems = append(problems, fmt.Sprintf("%.*s", maxLength, problem))
	}
	slices.Sort(problems) // they come in the order of a map
	return errors.New(strings.Join(problems[:min(len(problems), maxProblems)], "; "))
}
