package agent

import (
	"cmp"
	"encoding/json"
	"net/url"
	"path"
	"regexp"
	"strings"
)

// FileTool describes one way in which a tool changes files. Each field but Tool and
// Verb is the name of an argument.
type FileTool struct {
	Tool string `toml:"tool"`
	// Verb, if set, is what the call's "command" must be.
	Verb string `toml:"verb"`
	Path string `toml:"path"`
	// Content is a whole file. Old and New are a part, before and after.
	Content string `toml:"content"`
	Old     string `toml:"old"`
	New     string `toml:"new"`
	// Each is a list of objects that hold Old and New.
	Each string `toml:"each"`
	// Patch is a patch in the format of apply_patch, and takes the place of all the others.
	Patch string `toml:"patch"`
}

// Write is interception.Write, which documents the fields.
type Write struct {
	Path, Kind, Text, Old string
}

// The kinds of a [Write].
const (
	wholeFile = "write"
	partOfOne = "edit"
	deletion  = "delete"
)

// Folders are the agent's, as it sees them. Either may be empty.
type Folders struct{ Workdir, Home string }

// Resolve makes a path absolute, in the ways that agents do.
func (f Folders) Resolve(name string) string {
	name = strings.TrimPrefix(name, "@")
	if u, err := url.Parse(name); err == nil && u.Scheme == "file" {
		name = u.Path
	}
	if rest, inHome := strings.CutPrefix(name, "~/"); inHome && f.Home != "" {
		return path.Join(f.Home, rest)
	}
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", f.Workdir, name)
}

// WritesOf returns what a call would do to files. Agents give one tool's arguments
// different names, so every reading counts: a decoy cannot hide the real path.
func (t *Tools) WritesOf(name, raw string, at Folders) []Write {
	var writes []Write
	if !t.mayWrite(name, raw) {
		return nil
	}
	for _, c := range t.layers(name, raw) {
		for _, key := range t.shellKeys(c) {
			writes = append(writes, shellPatch(c, c.shellText(key), at)...)
		}
		writes = append(writes, t.fileWrites(c, at)...)
	}
	return writes
}

// mayWrite spares most calls the parsing of their arguments.
func (t *Tools) mayWrite(name, raw string) bool {
	for _, tool := range t.Writes {
		if tool.Tool == name {
			return true
		}
	}
	_, wraps := t.Wrappers[name]
	return wraps || strings.Contains(raw, "patch") || strings.Contains(raw, `\u`)
}

func (t *Tools) fileWrites(c call, at Folders) []Write {
	var writes, pathsOnly []Write
	if c.name == "apply_patch" {
		writes = patchOperation(c.args)
	}
	for _, tool := range t.Writes {
		if tool.Tool != c.name || (tool.Verb != "" && c.args["command"] != tool.Verb) {
			continue
		}
		if patch, given := text(c.args, tool.Patch); given {
			writes = append(writes, readPatch(patch)...)
		}
		if file, given := text(c.args, tool.Path); given {
			writes = append(writes, tool.changes(file, c.args)...)
			pathsOnly = append(pathsOnly, Write{Path: file, Kind: partOfOne})
		}
	}
	// A path counts even if no reading finds its text.
	found := map[string]bool{}
	for _, w := range writes {
		found[w.Path] = true
	}
	for _, w := range pathsOnly {
		if !found[w.Path] {
			found[w.Path] = true
			writes = append(writes, w)
		}
	}
	return resolved(writes, at)
}

func resolved(writes []Write, at Folders) []Write {
	for i := range writes {
		writes[i].Path = at.Resolve(writes[i].Path)
	}
	return writes
}

// changes reads the text of a call to this tool.
func (tool FileTool) changes(file string, args map[string]any) []Write {
	if content, given := text(args, tool.Content); given {
		return []Write{{Path: file, Kind: wholeFile, Text: content}}
	}
	edits := []any{args}
	if tool.Each != "" {
		edits = listOf(args[tool.Each])
	}
	var writes []Write
	for _, item := range edits {
		edit, _ := item.(map[string]any)
		before, hasOld := text(edit, tool.Old)
		after, hasNew := text(edit, tool.New)
		switch {
		case hasOld && before == "": // that is how an editor is told to make a file
			writes = append(writes, Write{Path: file, Kind: wholeFile, Text: after})
		case hasOld, hasNew:
			writes = append(writes, Write{Path: file, Kind: partOfOne, Text: after, Old: before})
		}
	}
	return writes
}

// listOf reads a list as leniently as agents do: it may be one item, or be encoded as a string.
func listOf(v any) []any {
	if encoded, isText := v.(string); isText && json.Unmarshal([]byte(encoded), &v) != nil {
		return nil
	}
	if list, isList := v.([]any); isList {
		return list
	}
	return []any{v}
}

// text returns an argument as text. Some agents turn a number or an object into its JSON.
func text(args map[string]any, key string) (_ string, given bool) {
	if key == "" || args[key] == nil {
		return "", false
	}
	if s, isText := args[key].(string); isText {
		return s, true
	}
	encoded, err := encode(args[key])
	return encoded, err == nil
}

// patchCommand matches a shell command that applies a patch, and captures a folder that it goes to first.
var patchCommand = regexp.MustCompile(`(?:\bcd\s+(?:"([^"]*)"|'([^']*)'|(\S+))\s*&&\s*)?\bapply_?patch\b`)

// shellPatch reads a patch that is given to Codex's apply_patch command.
func shellPatch(c call, command string, at Folders) []Write {
	found := patchCommand.FindStringSubmatch(command)
	if found == nil {
		return nil
	}
	workdir, _ := text(c.args, "workdir")
	at.Workdir = at.Resolve(workdir)
	at.Workdir = at.Resolve(cmp.Or(found[1:]...))
	return resolved(readPatch(command), at)
}
