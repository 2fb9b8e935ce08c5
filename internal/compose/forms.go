package compose

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/mattn/go-shellwords"
	"go.yaml.in/yaml/v3"
)

// Most values of a Compose file have a short form and a long one. Each type here reads both.

// words is a command: a list, or text that is split as a shell would.
type words []string

func (w *words) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind != yaml.ScalarNode {
		return node.Decode((*[]string)(w))
	}
	split, err := shellwords.Parse(node.Value)
	if err != nil {
		return fmt.Errorf("line %d: %w", node.Line, err)
	}
	*w = append(words{}, split...) // an empty command is not an absent one
	return nil
}

// test is the test of a health check: a list, or shell text.
type test []string

func (t *test) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind != yaml.ScalarNode {
		return node.Decode((*[]string)(t))
	}
	*t = test{"CMD-SHELL", node.Value}
	return nil
}

// list is a list, or its only item.
type list[T any] []T

func (l *list[T]) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind == yaml.SequenceNode {
		return node.Decode((*[]T)(l))
	}
	*l = make([]T, 1)
	return node.Decode(&(*l)[0])
}

// byName is a mapping, or a list of its keys.
type byName[T any] map[string]T

func (b *byName[T]) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind != yaml.SequenceNode {
		return node.Decode((*map[string]T)(b))
	}
	var names []string
	err := node.Decode(&names)
	*b = byName[T]{}
	for _, name := range names {
		(*b)[name] = *new(T)
	}
	return err
}

// variables is a mapping, or a list of NAME=VALUE. A name that stands alone has the value nil.
type variables map[string]*string

func (v *variables) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind != yaml.SequenceNode {
		return node.Decode((*map[string]*string)(v))
	}
	var entries []string
	err := node.Decode(&entries)
	*v = variables{}
	for _, entry := range entries {
		name, value, given := strings.Cut(entry, "=")
		(*v)[name] = nil
		if given {
			(*v)[name] = &value
		}
	}
	return err
}

// hostList is a mapping, or a list of NAME=ADDRESS or NAME:ADDRESS.
type hostList map[string]string

func (h *hostList) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind != yaml.SequenceNode {
		return node.Decode((*map[string]string)(h))
	}
	var entries []string
	err := node.Decode(&entries)
	*h = hostList{}
	for _, entry := range entries {
		name, address, found := strings.Cut(entry, "=")
		if !found {
			name, address, _ = strings.Cut(entry, ":")
		}
		(*h)[name] = strings.Trim(address, "[]")
	}
	return err
}

// build is a mapping, or its context.
type build struct {
	Context, Dockerfile, Target string
	Args                        variables
	Rest                        map[string]any `yaml:",inline"`
}

func (b *build) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind == yaml.ScalarNode {
		return node.Decode(&b.Context)
	}
	type plain build
	return node.Decode((*plain)(b))
}

// envFile is a mapping, or its path.
type envFile struct {
	Path     string
	Optional bool
}

func (e *envFile) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind == yaml.ScalarNode {
		return node.Decode(&e.Path)
	}
	long := struct {
		Path     string
		Required bool
	}{Required: true}
	err := node.Decode(&long)
	e.Path, e.Optional = long.Path, !long.Required
	return err
}

// volume is a mapping, or [SOURCE:]TARGET[:OPTIONS].
type volume struct {
	Type, Source, Target string
	ReadOnly             bool `yaml:"read_only"`
}

func (v *volume) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind != yaml.ScalarNode {
		type plain volume
		return node.Decode((*plain)(v))
	}
	parts := strings.SplitN(node.Value, ":", 3)
	if len(parts) == 1 {
		v.Target = parts[0]
		return nil
	}
	v.Source, v.Target = parts[0], parts[1]
	v.ReadOnly = len(parts) == 3 && slices.Contains(strings.Split(parts[2], ","), "ro")
	return nil
}

// port is the container's own number from a mapping or from [[ADDRESS:]OUTER:]INNER[/PROTOCOL].
// It is empty for a range, and for another protocol than TCP.
type port string

func (p *port) UnmarshalYAML(node *yaml.Node) error {
	var long struct{ Target, Protocol string }
	if node.Kind == yaml.ScalarNode {
		long.Target, long.Protocol, _ = strings.Cut(node.Value[strings.LastIndex(node.Value, ":")+1:], "/")
	} else if err := node.Decode(&long); err != nil {
		return err
	}
	isTCP := long.Protocol == "" || long.Protocol == "tcp"
	if isTCP && !strings.Contains(long.Target, "-") {
		*p = port(long.Target)
	}
	return nil
}

// size is a number of bytes, or a number with a unit such as "512m".
type size int64

var sizePattern = regexp.MustCompile(`^([0-9.]+) ?([kmgt]?)i?b?$`)

func (s *size) UnmarshalYAML(node *yaml.Node) error {
	if node.Value == "" {
		return nil
	}
	m := sizePattern.FindStringSubmatch(strings.ToLower(node.Value))
	if m == nil {
		return fmt.Errorf("line %d: %q is not a size such as 512m", node.Line, node.Value)
	}
	number, _ := strconv.ParseFloat(m[1], 64)
	*s = size(number * float64(int64(1)<<(10*strings.Index(" kmgt", m[2]))))
	return nil
}
