package policy

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"cel.dev/cel-go/cel"
)

// The environment is made on first use: most starts of the binary read no policy.
var environment = sync.OnceValues(func() (*cel.Env, error) {
	return cel.NewEnv(
		cel.Variable("tool", cel.StringType), cel.Variable("command", cel.StringType),
		cel.Variable("arguments", cel.MapType(cel.StringType, cel.DynType)),
		cel.Variable("writes", cel.ListType(cel.MapType(cel.StringType, cel.StringType))),
		cel.Variable("result", cel.StringType), cel.Variable("is_error", cel.BoolType),
		cel.Variable("prompt", cel.StringType), cel.Variable("task", cel.DynType),
		cel.OptionalTypes(), cel.CrossTypeNumericComparisons(true),
	)
})

// condition is a rule's "when". The nil condition always holds.
type condition struct {
	program   cel.Program
	variables []string
	place     string
}

func readCondition(t table) *condition {
	if !t.has("when") {
		return nil
	}
	c := &condition{place: fmt.Sprintf("%s:%d", t.file, t.line("when"))}
	if err := c.compile(t.text("when")); err != nil {
		t.fail("when", "when: %v", err)
	}
	return c
}

func (c *condition) compile(source string) error {
	env, err := environment()
	if err != nil {
		return err
	}
	ast, issues := env.Compile(source)
	if issues.Err() != nil {
		first := issues.Errors()[0]
		return fmt.Errorf("%s, at character %d", first.Message, first.Location.Column()+1)
	}
	if kind := ast.OutputType(); !kind.IsAssignableType(cel.BoolType) {
		return fmt.Errorf("the expression is of type %s; it must be true or false", kind)
	}
	for _, reference := range ast.NativeRep().ReferenceMap() {
		c.variables = append(c.variables, reference.Name)
	}
	// Optimizing compiles each constant regular expression now, and so finds a bad one.
	c.program, err = env.Program(ast, cel.EvalOptions(cel.OptOptimize), cel.InterruptCheckFrequency(100))
	return err
}

func (c *condition) uses(variables ...string) bool {
	return c != nil && slices.ContainsFunc(variables, func(name string) bool { return slices.Contains(c.variables, name) })
}

func (c *condition) holds(ctx context.Context, s subject) (bool, error) {
	if c == nil {
		return true, nil
	}
	// A function is called only if the expression needs its value.
	text := func() any { return s.content.Text() }
	out, _, err := c.program.ContextEval(ctx, map[string]any{
		"tool": func() any { return s.call.Name }, "command": func() any { return s.call.Command() },
		"arguments": func() any { return plain(s.call.Arguments()) },
		"result":    text, "prompt": text, "is_error": s.isError,
		"writes": func() any {
			writes := []map[string]string{}
			for _, w := range s.call.Writes() {
				writes = append(writes, map[string]string{"path": w.Path, "kind": w.Kind, "text": w.Text, "old": w.Old})
			}
			return writes
		},
		"task": func() any {
			var task any
			if json.Unmarshal(s.rollout.Task, &task) != nil || task == nil {
				return map[string]any{}
			}
			return task
		},
	})
	if err != nil {
		return false, fmt.Errorf("%s: when: %w", c.place, err)
	}
	holds, ok := out.Value().(bool)
	if !ok {
		return false, fmt.Errorf("%s: when: the value is of type %s; it must be true or false", c.place, out.Type().TypeName())
	}
	return holds, nil
}

// plain turns each [json.Number] in v into a number of CEL's.
func plain(v any) any {
	switch v := v.(type) {
	case json.Number:
		if n, err := v.Int64(); err == nil {
			return n
		}
		f, _ := v.Float64() // out of range, it is an infinity
		return f
	case []any:
		for i := range v {
			v[i] = plain(v[i])
		}
	case map[string]any:
		for key := range v {
			v[key] = plain(v[key])
		}
	}
	return v
}
