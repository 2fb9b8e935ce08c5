package compose

import (
	"fmt"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/interpose/interpose/internal/textfile"
)

// interpolateAll replaces the variables in every value below node.
func interpolateAll(node *yaml.Node, lookup Lookup) error {
	if node.Kind == yaml.ScalarNode && strings.Contains(node.Value, "$") {
		value, err := interpolate(node.Value, lookup)
		if err != nil {
			return fmt.Errorf("line %d: %w", node.Line, err)
		}
		node.Value = value
		if wholeNumber.MatchString(value) { // as for "retries: ${N}"
			node.Tag, node.Style = "", 0
		}
	}
	for i, inner := range node.Content {
		if isKey := node.Kind == yaml.MappingNode && i%2 == 0; isKey {
			continue
		}
		if err := interpolateAll(inner, lookup); err != nil {
			return err
		}
	}
	return nil
}

var (
	wholeNumber = regexp.MustCompile(`^\d+$`)
	bareName    = regexp.MustCompile(`^[A-Za-z_]\w*`)
	// braced is what stands between ${ and }: a name, and perhaps an operator and its word.
	braced = regexp.MustCompile(`(?s)^([A-Za-z_]\w*)(?:(:?)([-+?])(.*))?$`)
)

// interpolate replaces $$, $NAME, ${NAME}, and ${NAME-word} with its kin, as a shell does.
func interpolate(text string, lookup Lookup) (string, error) {
	var out strings.Builder
	for {
		before, rest, found := strings.Cut(text, "$")
		out.WriteString(before)
		name := bareName.FindString(rest)
		switch {
		case !found:
			return out.String(), nil
		case name != "":
			value, _ := lookup(name)
			out.WriteString(value)
			text = rest[len(name):]
		case strings.HasPrefix(rest, "{"):
			end := closingBrace(rest)
			if end < 0 {
				return "", fmt.Errorf("$%.40s is not closed", rest)
			}
			value, err := expand(rest[1:end], lookup)
			if err != nil {
				return "", err
			}
			out.WriteString(value)
			text = rest[end+1:]
		default:
			out.WriteString("$")
			text = strings.TrimPrefix(rest, "$")
		}
	}
}

// closingBrace returns the index of the brace that closes the one that text starts with, or -1.
func closingBrace(text string) int {
	depth := 0
	for i, c := range text {
		switch c {
		case '{':
			depth++
		case '}':
			depth--
		}
		if depth == 0 {
			return i
		}
	}
	return -1
}

func expand(expression string, lookup Lookup) (string, error) {
	m := braced.FindStringSubmatch(expression)
	if m == nil {
		return "", fmt.Errorf("${%.40s} is not a variable; write $$ for a dollar sign", expression)
	}
	name, emptyIsUnset, operator, word := m[1], m[2] != "", m[3], m[4]
	value, set := lookup(name)
	if emptyIsUnset && value == "" {
		set = false
	}
	switch {
	case operator == "-" && !set, operator == "+" && set:
		return interpolate(word, lookup)
	case operator == "?" && !set:
		return "", unsupported(fmt.Sprintf("running without the variable %s (%s)", name, word))
	}
	return value, nil
}

// readEnvFile reads lines of NAME=VALUE. A value may be quoted, and has its variables
// replaced unless the quotes are single.
func readEnvFile(path string, lookup Lookup) (map[string]string, error) {
	text, err := textfile.Read(path)
	if err != nil {
		return nil, err
	}
	values := map[string]string{}
	for n, line := range textfile.Lines(text) {
		name, written, found := strings.Cut(strings.TrimPrefix(string(line), "export "), "=")
		if !found || line[0] == '#' {
			continue
		}
		value, err := envValue(strings.TrimSpace(written), lookup.orElse(values))
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, n, err)
		}
		values[strings.TrimSpace(name)] = value
	}
	return values, nil
}

var (
	quoted  = regexp.MustCompile(`^(?:'([^']*)'|"((?:[^"\\]|\\.)*)")\s*(?:#.*)?$`)
	escapes = strings.NewReplacer(`\n`, "\n", `\t`, "\t", `\"`, `"`, `\\`, `\`, `\$`, "$$")
)

func envValue(written string, lookup Lookup) (string, error) {
	m := quoted.FindStringSubmatch(written)
	switch {
	case m != nil && written[0] == '\'':
		return m[1], nil
	case m != nil:
		return interpolate(escapes.Replace(m[2]), lookup)
	case strings.HasPrefix(written, `"`) || strings.HasPrefix(written, "'"):
		return "", unsupported("a quoted value that goes on past its line")
	}
	written, _, _ = strings.Cut(written, " #")
	return interpolate(strings.TrimSpace(written), lookup)
}
