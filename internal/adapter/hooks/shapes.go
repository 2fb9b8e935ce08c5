package hooks

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"reflect"
	"slices"
	"strings"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/agent"
)

// shape is a call of any agent, or one of the changes that it makes to files, as a
// tool of Claude Code would have it.
type shape struct {
	name  string
	input object
	// file is the one that it is about, as the agent sees it, or empty.
	file string
	// native is true if input has the call's own argument names.
	native bool
}

// patchTool changes many files in one call. Hooks written for Codex know it by this name.
const patchTool = "apply_patch"

// ownPaths has, for Claude Code's file tools, the argument that is a path.
var ownPaths = map[string]string{
	"Read": "file_path", "Write": "file_path", "Edit": "file_path", "MultiEdit": "file_path", "NotebookEdit": "notebook_path",
}

// otherPaths lists what other agents call the file that they read.
var otherPaths = []string{"file_path", "filePath", "absolute_path", "path"}

// shaper shows one call to one hook.
type shaper struct {
	call    *interception.Call
	matcher agent.Pattern
	// agentDir is the agent's working folder as it sees it, and hookDir as the hook is told it.
	agentDir, hookDir string
	// guards is true before the call has run.
	guards bool
}

// shapes returns all that the hook is to be asked about. That is nothing if its matcher does not match.
func (s shaper) shapes() []shape {
	names := s.call.Names()
	matches := s.matcher.Match(names...)
	switch {
	case slices.Contains(names, "Bash"):
		var all []shape
		if matches {
			all = append(all, s.shell(names))
		}
		if s.matcher.Match("Write", "Edit") { // a patch may come as a shell command
			all = append(all, s.writes()...)
		}
		return all
	case !matches:
		return nil
	case ownPaths[s.call.Name] != "":
		return []shape{s.reading(s.call.Name, ownPaths[s.call.Name], ownPaths[s.call.Name])}
	}
	if writes := s.writes(); writes != nil {
		return s.fileTool(writes)
	}
	name := s.counterpart(names)
	if name == "Read" {
		return []shape{s.reading(name, "file_path", otherPaths...)}
	}
	input := s.call.Arguments()
	if s.call.Name == patchTool { // one that names no file
		input["command"] = cmp.Or(input["input"], any(""))
	}
	return []shape{{name: name, input: input, native: s.call.Name != patchTool}}
}

func (s shaper) shell(names []string) shape {
	input := s.call.Arguments()
	if !slices.Contains(names, "bash") && !s.matcher.Match("Bash") { // such as Monitor, asked for by name
		return shape{name: s.call.Name, input: input, native: true}
	}
	delete(input, "cmd")
	delete(input, "chars")
	input["command"] = s.call.Command()
	return shape{name: "Bash", input: input, native: s.call.Name == "Bash"}
}

// counterpart returns Claude Code's name for another agent's tool, if the hook takes that, and else the tool's own.
func (s shaper) counterpart(names []string) string {
	isClaudes := func(name string) bool { return name != strings.ToLower(name) }
	for _, name := range names {
		if isClaudes(name) && (name == s.call.Name || s.matcher.Match(name) && name != "Edit" && name != "Write") {
			return name
		}
	}
	return s.call.Name
}

// reading returns the call under name, with the first of its arguments from as an absolute path at key.
func (s shaper) reading(name, key string, from ...string) shape {
	shown := shape{name: name, input: s.call.Arguments(), native: name == s.call.Name}
	for _, own := range from {
		if file, given := shown.input[own].(string); given {
			shown.file = s.resolve(file)
			shown.input[key] = s.forHook(shown.file)
			break
		}
	}
	return shown
}

// writes returns each change as a Write or an Edit. A hook that takes only one of the two gets that.
func (s shaper) writes() (all []shape) {
	patch := cmp.Or(s.call.Arguments()["input"], any(s.call.RawArguments))
	for _, w := range s.call.Writes() {
		name, other := "Edit", "Write"
		input, otherInput := object{"old_string": w.Old, "new_string": w.Text}, object{"content": w.Text}
		if w.Kind == "write" {
			name, other, input, otherInput = other, name, otherInput, input
		}
		if !s.matcher.Match(name) {
			name = other
			maps.Copy(input, otherInput)
		}
		input["file_path"] = s.forHook(w.Path)
		if s.call.Name == patchTool {
			input["command"] = patch
		}
		all = append(all, shape{name: name, input: input, file: w.Path})
	}
	return all
}

// fileTool adds the tool's own name and arguments to its writes, for a hook that knows it by that name.
func (s shaper) fileTool(writes []shape) []shape {
	var own []shape
	args := s.call.Arguments()
	delete(args, "input")
	for _, w := range writes {
		input := maps.Clone(args)
		maps.Copy(input, w.input)
		own = append(own, shape{name: s.call.Name, input: input, file: w.file})
	}
	switch {
	case !s.matcher.Match("Write", "Edit"):
		return own
	case s.guards && s.call.Name == patchTool && s.matcher.Match(patchTool):
		return append(writes, own...) // the hook may test tool_name for either
	}
	return writes
}

func (s shaper) resolve(file string) string {
	return agent.Folders{Workdir: s.agentDir, Home: s.call.Rollout.Home}.Resolve(file)
}

func (s shaper) forHook(file string) string  { return moved(file, s.agentDir, s.hookDir) }
func (s shaper) forAgent(file string) string { return moved(file, s.hookDir, s.agentDir) }

// moved returns the place below to of a file that is below from. Any other stays.
func moved(file, from, to string) string {
	rest, inside := strings.CutPrefix(file+"/", from+"/")
	if !inside || from == "" || to == "" {
		return file
	}
	return path.Join(to, rest)
}

// change returns the action that gives the call this input in place of the one shown, or nil if it has it.
func (s shaper) change(shown shape, input object) (interception.Action, error) {
	if reflect.DeepEqual(input, shown.input) {
		return nil, nil
	}
	updated := maps.Clone(input)
	for _, key := range []string{"file_path", "notebook_path"} {
		if file, given := updated[key].(string); given && shown.file != "" {
			updated[key] = s.forAgent(file)
		}
	}
	if shown.native {
		return arguments(updated)
	}

	// The rest is laid over the call's own arguments, since the hook cannot know which of those the tool needs.
	maps.DeleteFunc(updated, func(key string, _ any) bool { return reflect.DeepEqual(input[key], shown.input[key]) })
	if shown.name == "Bash" {
		return s.changeShell(updated)
	}
	was, args := s.call.Arguments(), s.call.Arguments()
	for _, key := range slices.Sorted(maps.Keys(updated)) {
		own, err := s.ownName(shown, key, was)
		if err != nil {
			return nil, err
		}
		args[own] = updated[key]
	}
	return arguments(args)
}

func (s shaper) changeShell(updated object) (interception.Action, error) {
	command, given := updated["command"]
	delete(updated, "command")
	args := s.call.Arguments()
	maps.Copy(args, updated)
	change, err := arguments(args)
	if err != nil || !given {
		return change, err
	}
	text, isText := command.(string)
	if !isText {
		return nil, errors.New("updatedInput.command is not text")
	}
	changed := *s.call
	changed.RawArguments = change.JSON
	return changed.ReplaceCommand(text)
}

// ownName returns the argument that was shown as key. It is the only one that has that value.
func (s shaper) ownName(shown shape, key string, args object) (string, error) {
	if shown.input[key] == nil {
		return key, nil
	}
	var found []string
	for name, value := range args {
		text, isText := value.(string)
		if key == "file_path" && isText && s.resolve(text) == shown.file || key != "file_path" && reflect.DeepEqual(value, shown.input[key]) {
			found = append(found, name)
		}
	}
	switch {
	case len(found) == 1:
		return found[0], nil
	case s.call.Name == patchTool:
		return "", fmt.Errorf("updatedInput cannot change the %s of a patch; change the patch, in command", key)
	}
	return "", fmt.Errorf("updatedInput cannot change the %s of this call to %s, where it is no single argument; deny the call instead", key, s.call.Name)
}

func arguments(args object) (interception.Arguments, error) {
	line, err := envelope.Line(args)
	return interception.Arguments{JSON: string(bytes.TrimSpace(line))}, err
}
