package policy

import (
	"slices"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

// globs reads one glob, or a list of them. It returns nil if the key is absent.
func (t table) globs(key string) (all []string) {
	values, isList := t.values[key].([]any)
	if !isList && t.has(key) || isList && len(values) == 0 {
		values = []any{t.values[key]}
	}
	for _, value := range values {
		text, ok := value.(string)
		if !ok {
			t.fail(key, "%s must be a glob in quotes, or a list of them", key)
		}
		glob, err := files.CleanGlob(text)
		if err != nil {
			t.fail(key, "%s: %v", key, err)
		}
		all = append(all, glob)
	}
	return all
}

// matchesEffects reports whether the rule's "changed" and "touched" hold for a result.
func (r *rule) matchesEffects(e *interception.Result) (bool, error) {
	if r.changed != nil {
		changes, err := e.Changes()
		if !slices.ContainsFunc(changes, func(c trace.Change) bool { return files.MatchAny(r.changed, c.Path) }) {
			return false, err
		}
	}
	if r.touched == nil {
		return !e.Late || r.changed != nil, nil // any other rule has seen that call's result
	}
	touched, err := e.Touched()
	return slices.ContainsFunc(touched, func(path string) bool { return files.MatchAny(r.touched, path) }), err
}
