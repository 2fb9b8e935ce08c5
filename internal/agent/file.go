package agent

import (
	"bytes"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/pelletier/go-toml/v2"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/textfile"
)

// file is a profile as TOML. docs/profiles.md says what each key means.
type file struct {
	Program string            `toml:"program"`
	Install string            `toml:"install"`
	Version string            `toml:"version"`
	Broken  map[string]string `toml:"broken_versions"`
	Command string            `toml:"command"`
	Resume  string            `toml:"resume"`
	Env     map[string]string `toml:"env"`
	Files   map[string]string `toml:"files"`
	Copy    []string          `toml:"copy"`
	Workdir string            `toml:"workdir"`

	Tools
	SummaryPrompts  []string   `toml:"summary_prompts"`
	Calls           *TextCalls `toml:"calls"`
	RewritesPrompts bool       `toml:"rewrites_prompts"`

	// name is the profile's, and copies holds the content of the files in Copy.
	name   string
	copies map[string][]byte
}

//go:embed profiles
var embedded embed.FS

// builtIn returns a profile whose file is part of the program.
func builtIn(name string) *Profile {
	folder, _ := fs.Sub(embedded, "profiles") // The name is valid.
	text, err := fs.ReadFile(folder, name+".toml")
	if err != nil {
		panic(err)
	}
	p, err := parseFile(name, text, folder)
	if err != nil {
		panic(err)
	}
	return p
}

// IsFile reports whether the name of a harness is that of a profile file.
func IsFile(name string) bool { return strings.EqualFold(filepath.Ext(name), ".toml") }

// FullName returns the name of a harness as it holds in any folder.
func FullName(name string) string {
	path, err := filepath.Abs(name)
	if err != nil || !IsFile(name) {
		return name
	}
	return path
}

// Require is [Find] for a name that a user has given.
func Require(name string) (*Profile, error) {
	p, err := Find(name)
	if p == nil && err == nil {
		return nil, fmt.Errorf("unknown harness %q: use %s, or a profile FILE.toml", name, Names())
	}
	return p, err
}

// loaded holds each profile file by its absolute path. A file is read once, so that all
// rollouts of a process are guarded alike, whatever happens to it meanwhile.
var loaded sync.Map

// Find returns the profile for the name of a harness: a built-in one, that in a file,
// or else nil.
func Find(name string) (*Profile, error) {
	if !IsFile(name) {
		return Named(name), nil
	}
	path := FullName(name)
	if p, found := loaded.Load(path); found {
		return p.(*Profile), nil
	}
	text, err := textfile.Read(path)
	if err != nil {
		return nil, fmt.Errorf("the agent's profile: %w", err)
	}
	p, err := parseFile(path, text, os.DirFS(filepath.Dir(path)))
	if err != nil {
		return nil, err
	}
	p.allTools = new(Known.with(p.tools))
	first, _ := loaded.LoadOrStore(path, p)
	return first.(*Profile), nil
}

// parseFile reads a profile. folder holds the files that it copies.
func parseFile(name string, text []byte, folder fs.FS) (*Profile, error) {
	f := &file{name: name, copies: map[string][]byte{}}
	if err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(f); err != nil {
		return nil, explain(name, err)
	}
	if err := f.check(); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	for _, copied := range f.Copy {
		content, err := fs.ReadFile(folder, filepath.Clean(copied))
		if err != nil {
			return nil, fmt.Errorf("%s: copy: %w; name a file in the profile's own folder", name, err)
		}
		f.copies[filepath.Clean(copied)] = content
	}
	p := &Profile{
		Name: name, start: f.start, takes: []option{ownProgram}, Enforce: "withhold", fromFile: true,
		TakesHistory: f.mentions("INTERPOSE_MESSAGES"), Workdir: f.Workdir,
		tools: f.Tools, summaryPrompts: f.SummaryPrompts, Calls: f.Calls,
	}
	if f.mentions("INTERPOSE_CONTEXT_WINDOW") {
		p.takes = append(p.takes, contextWindow)
	}
	p.History = conversation.Habits{RewritesPrompts: f.RewritesPrompts, ShowsScreen: f.Calls != nil && f.Calls.Screen}
	return p, nil
}

// keys gives the cure for a mistake: the keys of each table, and what each key holds.
var keys = map[string]string{
	"": "program, install, version, command, resume and workdir (strings); copy, summary_prompts, verbs and other_tools (lists of strings); " +
		"rewrites_prompts (true or false); [env], [files], [broken_versions], [shells] and [aliases] (tables of strings); [wrappers.TOOL], [[writes]] and [calls]",
	"writes":   "tool, verb, path, content, old, new, each and patch (strings), under [[writes]]",
	"wrappers": "name and arguments (strings), under [wrappers.TOOL]",
	"calls":    "pattern, json and tool (strings), and screen (true or false), under [calls]",
}

// explain turns the decoder's error into one that names the line, the key and the cure.
func explain(name string, err error) error {
	problem := "there is no such key"
	unknown, isUnknown := errors.AsType[*toml.StrictMissingError](err)
	at, placed := errors.AsType[*toml.DecodeError](err)
	switch {
	case isUnknown:
		at = &unknown.Errors[0]
	case !placed:
		return fmt.Errorf("%s: %w", name, err)
	case strings.Contains(err.Error(), "cannot decode"):
		problem = "the value is of the wrong type"
	default:
		problem = strings.TrimPrefix(err.Error(), "toml: ")
	}
	line, _ := at.Position()
	key := at.Key()
	if len(key) == 0 {
		return fmt.Errorf("%s:%d: %s; a profile is TOML, where text with backslashes goes in single quotes", name, line, problem)
	}
	cure, inTable := keys[key[0]]
	if !inTable {
		cure = keys[""]
	}
	return fmt.Errorf("%s:%d: %s: %s; use %s", name, line, strings.Join(key, "."), problem, cure)
}

var variableName = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// check finds the mistakes that the decoder cannot.
func (f *file) check() error {
	switch {
	case f.Program == "" && (f.Version != "" || len(f.Broken) > 0):
		return errors.New(`version: there is no program to ask for it; add program = "NAME"`)
	case f.Workdir != "" && !filepath.IsAbs(f.Workdir):
		return errors.New("workdir: must be an absolute path")
	case slices.ContainsFunc(f.SummaryPrompts, func(opening string) bool { return strings.TrimSpace(opening) == "" }):
		return errors.New("summary_prompts: an empty one would match every request; give the first words of the prompt")
	}
	for _, name := range slices.Sorted(maps.Keys(f.Env)) {
		if !variableName.MatchString(name) {
			return fmt.Errorf("env.%s: a variable's name has only letters, digits and underscores", name)
		}
		if slices.Contains([]string{"command", "resume", "program", "copy", "summary_prompts"}, name) {
			return fmt.Errorf("env.%s: this key is read as a variable here; move it above the first [table]", name)
		}
		if err := checkReferences(f.Env[name]); err != nil {
			return fmt.Errorf("env.%s: %w", name, err)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(f.Files)) {
		if !filepath.IsLocal(name) || strings.HasPrefix(name, "~") {
			return fmt.Errorf("files.%q: give a path relative to the agent's home, such as \".config/agent.json\"", name)
		}
		if err := checkReferences(f.Files[name]); err != nil {
			return fmt.Errorf("files.%q: %w", name, err)
		}
	}
	if f.Calls != nil {
		if err := f.Calls.compile(); err != nil {
			return err
		}
	} else if f.Command+f.Workdir == "" && len(f.all())+len(f.SummaryPrompts) == 0 {
		return errors.New(`command: is missing; give the shell text that starts the agent, such as command = 'agent --print'`)
	}
	return f.Tools.check()
}

func (t *Tools) check() error {
	for tool, argument := range t.Shells {
		if argument == "" {
			return fmt.Errorf(`shells.%s: name the argument that holds the shell text, such as "command"`, tool)
		}
	}
	for tool, wrapper := range t.Wrappers {
		if wrapper.Name == "" || wrapper.Arguments == "" {
			return fmt.Errorf("wrappers.%s: give both name and arguments, the two arguments that hold the inner call", tool)
		}
	}
	for i, tool := range t.Writes {
		if tool.Tool == "" || (tool.Path == "") == (tool.Patch == "") {
			return fmt.Errorf("writes: entry %d needs a tool, and either path or patch", i+1)
		}
	}
	return nil
}

// mentions reports whether the profile uses a variable.
func (f *file) mentions(name string) bool {
	texts := slices.Concat([]string{f.Command, f.Resume}, slices.Collect(maps.Values(f.Env)), slices.Collect(maps.Values(f.Files)))
	for _, content := range f.copies {
		texts = append(texts, string(content))
	}
	return slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(text, name) })
}
