package policy

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/interpose/interpose/internal/agent"
)

// document is a TOML file that knows the line of each key. It keeps the first
// fault that is found in it, so that reading need not check every step.
type document struct {
	file  string
	lines map[string]int // by path, such as "/rule/0/command"
	err   error
	warn  func(string)
}

// table is one table of a document.
type table struct {
	*document
	path   string
	values map[string]any
}

func parse(file string, text []byte, warn func(string)) (table, error) {
	t := table{document: &document{file: file, lines: map[string]int{"": 1}, warn: warn}}
	if err := toml.Unmarshal(text, &t.values); err != nil {
		message := strings.TrimPrefix(err.Error(), "toml: ")
		if strings.Contains(message, "escape") {
			message += "; put a regular expression in single quotes"
		}
		if at, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ := at.Position()
			return t, fmt.Errorf("%s:%d: %s", file, line, message)
		}
		return t, fmt.Errorf("%s: %s", file, message)
	}

	var p unstable.Parser
	current, entries := "", map[string]int{}
	for p.Reset(text); p.NextExpression(); {
		e, path := p.Expression(), ""
		if e.Kind == unstable.KeyValue {
			path = current
		}
		for key := e.Key(); key.Next(); {
			line := p.Shape(key.Node().Raw).Start.Line
			path += "/" + string(key.Node().Data)
			t.note(path, line)
			if e.Kind == unstable.ArrayTable && key.IsLast() {
				entries[path]++
			}
			if n := entries[path]; n > 0 {
				path += "/" + strconv.Itoa(n-1)
				t.note(path, line)
			}
		}
		if e.Kind != unstable.KeyValue {
			current = path
		}
	}
	return t, nil
}

func (d *document) note(path string, line int) {
	if d.lines[path] == 0 {
		d.lines[path] = line
	}
}

// line returns the line of a key, or else of the nearest table around it.
func (t table) line(key string) int {
	path := t.path + "/" + key
	for t.lines[path] == 0 {
		path = path[:strings.LastIndexByte(path, '/')]
	}
	return t.lines[path]
}

func (t table) fail(key, format string, args ...any) {
	if t.err == nil {
		t.err = fmt.Errorf("%s:%d: %s", t.file, t.line(key), fmt.Sprintf(format, args...))
	}
}

func (t table) has(key string) bool { return t.values[key] != nil }

func (t table) keys() []string { return slices.Sorted(maps.Keys(t.values)) }

// allow refuses every other key.
func (t table) allow(keys ...string) {
	for _, key := range t.keys() {
		if !slices.Contains(keys, key) {
			t.fail(key, "unknown key %q; the keys here are %s", key, strings.Join(keys, ", "))
		}
	}
}

// get returns the value of key, or the zero value if there is none.
func get[T any](t table, key, want string) T {
	v, ok := t.values[key].(T)
	if !ok && t.has(key) {
		t.fail(key, "%s must be %s", key, want)
	}
	return v
}

func (t table) text(key string) string { return get[string](t, key, "text in quotes") }

func (t table) number(key string) float64 {
	if n, ok := t.values[key].(int64); ok {
		return float64(n)
	}
	n := get[float64](t, key, "a number")
	if math.IsNaN(n) || math.IsInf(n, 0) {
		t.fail(key, "%s must be a finite number", key)
	}
	return n
}

func (t table) table(key string) table {
	return table{t.document, t.path + "/" + key, get[map[string]any](t, key, "a table")}
}

func (t table) tables(key string) []table {
	var all []table
	want := "written [[" + key + "]], with two brackets"
	for i, v := range get[[]any](t, key, want) {
		values, ok := v.(map[string]any)
		if !ok {
			t.fail(key, "%s must be %s", key, want)
		}
		all = append(all, table{t.document, t.path + "/" + key + "/" + strconv.Itoa(i), values})
	}
	return all
}

// regexp returns nil if the key is absent.
func (t table) regexp(key string) *regexp.Regexp {
	if !t.has(key) {
		return nil
	}
	text := t.text(key)
	re, err := regexp.Compile(text)
	if err != nil {
		t.fail(key, "%s: %v", key, err)
	} else if strings.Contains(text, "\b") {
		t.fail(key, `%s: in double quotes \b is a backspace; put a regular expression in single quotes`, key)
	}
	return re
}

func (t table) tool(key, text string) agent.Pattern {
	p, err := agent.CompileTool(text, func(doubt string) { t.warn(fmt.Sprintf("%s:%d: %s", t.file, t.line(key), doubt)) })
	if err != nil {
		t.fail(key, "%s: %v", key, err)
	}
	return p
}

func (t table) argument(key, text string) agent.Pattern {
	p, err := agent.CompilePattern(text)
	if err != nil {
		t.fail(key, "%s: %v", key, err)
	}
	return p
}

// names returns nil if the key is absent.
func (t table) names(key string, read func(key, text string) agent.Pattern) []agent.Pattern {
	if !t.has(key) {
		return nil
	}
	all := []agent.Pattern{}
	for _, v := range get[[]any](t, key, "a list of names") {
		text, _ := v.(string)
		if strings.TrimSpace(text) == "" {
			t.fail(key, "%s must be a list of names", key)
		}
		all = append(all, read(key, text))
	}
	return all
}
