package agent

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

// Pattern matches whole names, in one way for policy files and hooks files. The zero value matches every name.
type Pattern struct{ choices []choice }

// choice is one of a pattern's alternatives.
type choice struct {
	text string
	re   *regexp.Regexp
}

// CompilePattern reads regular expressions, separated by "|" or ",". Both "" and "*"
// match every name.
func CompilePattern(text string) (p Pattern, _ error) {
	if text = strings.TrimSpace(text); text == "" || text == "*" {
		return p, nil
	}
	if _, err := regexp.Compile(text); err != nil {
		return p, err
	}
	flags := ""
	if rest, ok := strings.CutPrefix(text, "(?i)"); ok {
		flags, text = "(?i)", rest
	}
	for _, part := range split(text) {
		if stem, ok := strings.CutSuffix(part, "*"); ok && stem != "" && !strings.ContainsAny(stem[len(stem)-1:], ".)]") && !strings.Contains(stem, `\`) {
			return p, fmt.Errorf("%q is a regular expression, not a wildcard; write %q", part, stem+".*")
		}
		re, err := regexp.Compile(flags + "^(?:" + part + ")$")
		if err != nil {
			return p, err
		}
		p.choices = append(p.choices, choice{part, re})
	}
	if p.choices == nil {
		return p, errors.New(`it names nothing; to match all, write "*"`)
	}
	return p, nil
}

// split cuts text at each "|" and "," outside brackets, and drops what is blank.
func split(text string) (parts []string) {
	depth, start := 0, 0
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\':
			i++
		case strings.IndexByte("([{", c) >= 0:
			depth++
		case strings.IndexByte(")]}", c) >= 0:
			depth--
		case depth == 0 && (c == '|' || c == ','):
			parts, start = append(parts, strings.TrimSpace(text[start:i])), i+1
		}
	}
	return slices.DeleteFunc(append(parts, strings.TrimSpace(text[start:])), func(part string) bool { return part == "" })
}

// known lists the tools of all profiles. It serves only to catch typing errors, so
// a name that is missing costs a warning.
var known = Known.all()

// CompileTool is [CompilePattern] for the names of tools, where a typing error would
// leave a guard that never fires. It refuses an alternative that is plainly
// one, and tells warn of each other that matches no tool that it knows.
func CompileTool(text string, warn func(string)) (Pattern, error) {
	p, err := CompilePattern(text)
	if err != nil {
		return p, err
	}
	for _, c := range p.choices {
		if slices.ContainsFunc(known, c.re.MatchString) {
			continue
		}
		if err := mistake(c.text); err != nil {
			return p, err
		}
		server, isMCP := strings.CutPrefix(strings.TrimPrefix(c.text, "^"), "mcp__")
		if !isMCP || !strings.Contains(server, "__") && !strings.ContainsAny(server, "*+") {
			warn(fmt.Sprintf("%q matches no known tool of any agent; check that it is a tool's whole name", c.text))
		}
	}
	return p, nil
}

// mistake says what is wrong with an alternative that matches no known tool, or
// returns nil if it may be meant for another.
func mistake(text string) error {
	name, inside, _ := strings.Cut(text, "(")
	name = strings.TrimRight(name, ".")
	// Many harnesses have tools like Claude Code's, in lower case.
	meant := slices.IndexFunc(known, func(k string) bool { return k == name || strings.EqualFold(k, name) && name != strings.ToLower(name) })
	switch {
	case strings.ContainsFunc(text, func(r rune) bool { return r > unicode.MaxASCII }):
		return fmt.Errorf("%+q matches no tool: a tool's name is ASCII", text)
	case meant >= 0 && strings.ContainsAny(strings.TrimPrefix(inside, "?:"), " :/"):
		return fmt.Errorf("%q matches no tool: it is matched against the name only, so write %q and test the arguments apart", text, name)
	case meant >= 0 && inside == "":
		return fmt.Errorf("%q matches no tool; write %q", text, known[meant])
	case strings.HasPrefix(text, "^") && !strings.ContainsAny(text[len(text)-1:], "$*+)"):
		return fmt.Errorf("%q must match a tool's whole name; write %q", text, text[1:]+".*")
	}
	return nil
}

// Match reports whether p matches one of the names.
func (p Pattern) Match(names ...string) bool {
	return p.choices == nil || slices.ContainsFunc(p.choices, func(c choice) bool { return slices.ContainsFunc(names, c.re.MatchString) })
}
