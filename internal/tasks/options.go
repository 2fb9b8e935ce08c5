package tasks

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"reflect"
	"slices"
	"strings"
)

// Options say how rows become tasks, and which of them run. docs/tasks.md
// describes the flags of the same names. The JSON names are the control API's.
type Options struct {
	PromptField    string `json:"prompt_field,omitempty"`
	PromptTemplate string `json:"prompt_template,omitempty"`
	IDField        string `json:"id_field,omitempty"`

	// These are for each task that has none.
	System string `json:"system,omitempty"`
	Setup  string `json:"setup,omitempty"`
	Check  string `json:"check,omitempty"`

	Only []string `json:"only,omitempty"`
	Skip []string `json:"skip,omitempty"`
	// Limit is nil if it was not chosen, and 0 if it was lifted.
	Limit           *int `json:"limit,omitempty"`
	SkipUnsupported bool `json:"skip_unsupported,omitempty"`
}

// OptionError is a mistake in the option that has this JSON name.
type OptionError struct {
	Option string
	Err    error
}

func (e *OptionError) Error() string { return e.Err.Error() }
func (e *OptionError) Unwrap() error { return e.Err }

func badOption(option, format string, args ...any) error {
	return &OptionError{Option: option, Err: fmt.Errorf(format, args...)}
}

// HasOptions reports whether any option is set.
func (o Options) HasOptions() bool { return !reflect.ValueOf(o).IsZero() }

// Over returns o with its gaps filled from base.
func (o Options) Over(base Options) Options {
	if o.PromptField == "" && o.PromptTemplate == "" { // either takes the place of both
		o.PromptField, o.PromptTemplate = base.PromptField, base.PromptTemplate
	}
	o.IDField = cmp.Or(o.IDField, base.IDField)
	o.System = cmp.Or(o.System, base.System)
	o.Setup = cmp.Or(o.Setup, base.Setup)
	o.Check = cmp.Or(o.Check, base.Check)
	if o.Only == nil {
		o.Only = base.Only
	}
	if o.Skip == nil {
		o.Skip = base.Skip
	}
	o.Limit = cmp.Or(o.Limit, base.Limit)
	o.SkipUnsupported = o.SkipUnsupported || base.SkipUnsupported
	return o
}

func (o Options) check() error {
	if o.PromptField != "" && o.PromptTemplate != "" {
		return badOption("prompt_template", "give --prompt-field or --prompt-template, not both")
	}
	if o.Limit != nil && *o.Limit < 0 {
		return badOption("limit", "--limit cannot be negative")
	}
	for option, globs := range map[string][]string{"only": o.Only, "skip": o.Skip} {
		for _, glob := range globs {
			if _, err := matchID(glob, ""); errors.Is(err, path.ErrBadPattern) {
				return badOption(option, `--%s %q is not a valid glob; write \[ for a bracket`, option, glob)
			}
		}
	}
	return nil
}

// asOneSegment hides slashes from [path.Match], and gives it the shell's way to negate a class.
var asOneSegment = strings.NewReplacer("/", "\x00", "[!", "[^")

// matchID matches a task's ID to a glob, in which * also matches a slash.
func matchID(glob, id string) (bool, error) {
	if glob == id {
		return true, nil
	}
	return path.Match(asOneSegment.Replace(glob), strings.ReplaceAll(id, "/", "\x00"))
}

// filter applies Only and Skip, and remembers the globs that have matched.
type filter struct {
	only, skip []string
	matched    map[string]bool
}

// admits reports whether to run the task that has these names.
func (f *filter) admits(names ...string) bool {
	wanted := len(f.only) == 0 || f.matches(f.only, names)
	unwanted := f.matches(f.skip, names)
	return wanted && !unwanted
}

func (f *filter) matches(globs, names []string) bool {
	found := false
	for _, glob := range globs {
		for _, name := range names {
			if ok, _ := matchID(glob, name); ok { // the glob has been checked
				found, f.matched[glob] = true, true
			}
		}
	}
	return found
}

// idle returns the globs that have matched nothing.
func (f *filter) idle() []string {
	return slices.DeleteFunc(slices.Concat(f.only, f.skip), func(glob string) bool { return f.matched[glob] })
}
