package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/internal/textfile"
)

const defaultSettingsFile = "interpose.toml"

// applySettings gives each flag of cmd that is not on the command line its
// value from the settings file: from the table named after cmd, or else from the
// top level. Keys that only other commands know are checked and passed over.
func applySettings(cmd *cobra.Command) error {
	if !readsSettings(cmd) {
		return nil
	}
	path := cmd.Flag("config").Value.String()
	named := path != ""
	if !named {
		path = defaultSettingsFile
	}
	data, err := textfile.Read(path)
	if errors.Is(err, fs.ErrNotExist) && !named {
		return nil
	}
	if err != nil {
		return fmt.Errorf("read settings: %w", err)
	}
	settings, err := parseSettings(path, data, cmd.Root())
	if err != nil {
		return err
	}
	for _, s := range settings {
		flag := s.flagOf(cmd)
		if flag == nil || flag.Changed {
			continue
		}
		if err := setFlag(flag, s.value); err != nil {
			return fmt.Errorf("%s:%d: %s: %w", path, s.line, s.key, err)
		}
		if s.table == nil {
			_ = cmd.Flags().SetAnnotation(flag.Name, fromTopLevel, []string{path}) // the flag exists
		}
	}
	return nil
}

// fromTopLevel marks a flag that has its value from a key that all commands share.
const fromTopLevel = "from-top-level"

// notFromTopLevel marks a flag whose name, as a key that all commands share, means another command's flag.
const notFromTopLevel = "not-from-top-level"

// givenToCommand reports whether a flag was set for this very command: on the
// command line, or in the command's own table.
func givenToCommand(flag *pflag.Flag) bool {
	return flag.Changed && flag.Annotations[fromTopLevel] == nil
}

// readsSettings is false for the commands that must work whatever the file
// holds, and for hidden ones: those run in a rollout's workspace, where a file
// of that name is the policy's work.
func readsSettings(cmd *cobra.Command) bool {
	for c := cmd; c.HasParent(); c = c.Parent() {
		if c.Hidden || slices.Contains([]string{"help", "completion", "version"}, c.Name()) {
			return false
		}
	}
	return true
}

// setting is one key of the file.
type setting struct {
	// table is the command whose table holds the key, or nil at the top level.
	table *cobra.Command
	key   string
	value any
	line  int
}

// flagOf returns the flag of cmd that the setting is meant for, or nil.
//
// At the top level, a name that run or serve has means what it means to them.
// So `harness = "codex"` reaches fork, which has the very same flag, and does
// not filter what ls lists.
func (s setting) flagOf(cmd *cobra.Command) *pflag.Flag {
	flag := settingFlags(cmd)[flagName(s.key)]
	if flag == nil || s.table == cmd {
		return flag
	}
	if s.table != nil || flag.Annotations[notFromTopLevel] != nil {
		return nil
	}
	meant := flag
	for _, name := range []string{"run", "serve"} {
		if theirs := settingFlags(subcommand(cmd.Root(), name))[flagName(s.key)]; theirs != nil && theirs.Annotations[notFromTopLevel] == nil {
			if theirs.Usage == flag.Usage {
				return flag
			}
			meant = nil
		}
	}
	return meant
}

// parseSettings returns the file's keys, those of commands' tables first. It
// refuses a key that is no flag.
func parseSettings(path string, data []byte, root *cobra.Command) ([]setting, error) {
	var top map[string]any
	if err := toml.Unmarshal(data, &top); err != nil {
		if at, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ := at.Position()
			path = fmt.Sprintf("%s:%d", path, line)
		}
		return nil, fmt.Errorf("%s: not valid TOML: %s", path, strings.TrimPrefix(err.Error(), "toml: "))
	}
	lines := keyLines(data)
	var own, shared []setting
	for key, value := range top {
		table, isTable := value.(map[string]any)
		cmd := subcommand(root, key)
		if !isTable || cmd == nil {
			shared = append(shared, setting{nil, key, value, lines[key]})
			continue
		}
		for k, v := range table {
			own = append(own, setting{cmd, k, v, max(lines[key+"."+k], lines[key])})
		}
	}
	byLine := func(a, b setting) int { return a.line - b.line }
	slices.SortFunc(own, byLine)
	slices.SortFunc(shared, byLine)
	settings := slices.Concat(own, shared)

	for i, s := range settings {
		known, where := settingFlags(s.table), ""
		if s.table == nil {
			known = settingFlags(root.Commands()...)
		} else {
			where = " in [" + s.table.Name() + "]"
		}
		if known[flagName(s.key)] == nil {
			names := slices.Collect(maps.Keys(known))
			if _, isTable := s.value.(map[string]any); isTable && s.table == nil {
				for _, cmd := range root.Commands() {
					names = append(names, cmd.Name())
				}
			}
			return nil, fmt.Errorf("%s:%d: unknown key %q%s; the nearest is %q", path, s.line, s.key, where, nearest(flagName(s.key), names))
		}
		for _, earlier := range settings[:i] {
			if earlier.table == s.table && known[flagName(earlier.key)].Name == known[flagName(s.key)].Name {
				return nil, fmt.Errorf("%s:%d: %s is already set on line %d", path, s.line, s.key, earlier.line)
			}
		}
	}
	return settings, nil
}

func flagName(key string) string { return strings.ReplaceAll(key, "_", "-") }

func subcommand(root *cobra.Command, name string) *cobra.Command {
	for _, cmd := range root.Commands() {
		if cmd.Name() == name {
			return cmd
		}
	}
	return nil
}

// settingFlags returns the flags of these commands by name and by shorthand.
func settingFlags(cmds ...*cobra.Command) map[string]*pflag.Flag {
	flags := map[string]*pflag.Flag{}
	add := func(f *pflag.Flag) {
		if f.Name == "help" || f.Name == "config" {
			return
		}
		flags[f.Name] = f
		if f.Shorthand != "" {
			flags[f.Shorthand] = f
		}
	}
	for _, cmd := range cmds {
		if cmd != nil && readsSettings(cmd) {
			cmd.InheritedFlags().VisitAll(add)
			cmd.LocalFlags().VisitAll(add)
		}
	}
	return flags
}

// keyLines maps each dotted key of valid TOML to the line where it first stands.
func keyLines(data []byte) map[string]int {
	lines := map[string]int{}
	var parser unstable.Parser
	var table []string
	for parser.Reset(data); parser.NextExpression(); {
		expr := parser.Expression()
		var path []string
		if expr.Kind == unstable.KeyValue {
			path = slices.Clone(table)
		}
		for part := expr.Key(); part.Next(); {
			path = append(path, string(part.Node().Data))
			if key := strings.Join(path, "."); lines[key] == 0 {
				lines[key] = parser.Shape(part.Node().Raw).Start.Line
			}
		}
		if expr.Kind != unstable.KeyValue {
			table = path
		}
	}
	return lines
}

// setFlag gives the flag a TOML value, as if it had been typed: a list repeats
// the flag, and so does a table, with KEY=VALUE.
func setFlag(flag *pflag.Flag, value any) error {
	kind := flag.Value.Type()
	_, repeats := flag.Value.(pflag.SliceValue)
	repeats = repeats || kind == pairsType || strings.HasPrefix(kind, "stringTo")

	var args []string
	switch value := value.(type) {
	case []any:
		if !repeats {
			return errors.New("takes one value, not a list")
		}
		for _, item := range value {
			args = append(args, settingText(item))
		}
	case map[string]any:
		if !repeats {
			return errors.New("takes one value, not a table")
		}
		for _, key := range slices.Sorted(maps.Keys(value)) {
			item := value[key]
			if text, ok := item.(string); ok && kind == pairsType {
				item, _ = json.Marshal(text) // or "7" would become a number
			}
			args = append(args, key+"="+settingText(item))
		}
	default:
		args = []string{settingText(value)}
	}
	for _, arg := range args {
		if err := flag.Value.Set(arg); err != nil {
			want := map[string]string{
				"bool": "true or false", "int": "a whole number", "int64": "a whole number",
				"float64": "a number", "duration": `a duration with its unit, such as "90s" or "10m"`,
			}[kind]
			if want != "" {
				return fmt.Errorf("want %s, not %s", want, arg)
			}
			return err
		}
		flag.Changed = true
	}
	return nil
}

func settingText(value any) string {
	switch value := value.(type) {
	case string:
		return value
	case []byte:
		return string(value)
	}
	if text, err := json.Marshal(value); err == nil {
		return string(text)
	}
	return fmt.Sprint(value)
}

// nearest returns the name that the fewest edits turn word into.
func nearest(word string, names []string) string {
	slices.Sort(names)
	return slices.MinFunc(names, func(a, b string) int { return edits(word, a) - edits(word, b) })
}

// edits counts insertions and deletions. Without substitutions, a name that
// shares letters with the word beats one that is merely short.
func edits(a, b string) int {
	common := make([]int, len(b)+1)
	for _, x := range []byte(strings.ToLower(a)) {
		diagonal := 0
		for j, y := range []byte(b) {
			longest := max(common[j], common[j+1])
			if x == y {
				longest = diagonal + 1
			}
			diagonal, common[j+1] = common[j+1], longest
		}
	}
	return len(a) + len(b) - 2*common[len(b)]
}

const pairsType = "KEY=VALUE"

// pairs is a flag that is repeated with KEY=VALUE, or given a JSON object. A
// VALUE that is not JSON is a string.
type pairs map[string]any

func (p *pairs) Type() string { return pairsType }

func (p *pairs) String() string {
	if len(*p) == 0 {
		return ""
	}
	return settingText(map[string]any(*p))
}

func (p *pairs) Set(arg string) error {
	decode := func(text string, into any) bool {
		dec := json.NewDecoder(strings.NewReader(text))
		dec.UseNumber() // a 64-bit seed must arrive whole
		return json.Valid([]byte(text)) && dec.Decode(into) == nil
	}
	if *p == nil {
		*p = pairs{}
	}
	key, text, ok := strings.Cut(arg, "=")
	switch {
	case strings.HasPrefix(arg, "{") && decode(arg, p):
	case !ok || key == "" || strings.HasPrefix(arg, "{"):
		return errors.New("want KEY=VALUE or a JSON object")
	default:
		var value any
		if !decode(text, &value) {
			value = text
		}
		(*p)[key] = value
	}
	return nil
}
