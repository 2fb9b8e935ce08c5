package bashagent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/interpose/interpose/internal/dialect"
)

const toolSchemas = `[{"type":"function","function":{"name":"bash",` +
	`"description":"Run a command in a new bash shell in the project's folder. Long output is cut in the middle.",` +
	`"parameters":{"type":"object","properties":{"command":{"type":"string"}},"required":["command"]}}},` +
	`{"type":"function","function":{"name":"edit",` +
	`"description":"Replace the one occurrence of old in a file with new. To create a file, leave old empty.",` +
	`"parameters":{"type":"object","properties":{"path":{"type":"string"},"old":{"type":"string"},"new":{"type":"string"}},` +
	`"required":["path","old","new"]}}}]`

// maxEdit is the size in bytes of the largest file that edit reads.
const maxEdit = 16 << 20

type tools struct {
	shell  string
	limits Limits
	// dir is the project's folder.
	dir string
}

func newTools(limits Limits) (*tools, error) {
	shell, err := findShell()
	if err != nil {
		return nil, err
	}
	dir, err := os.Getwd()
	return &tools{shell: shell, limits: limits, dir: dir}, err
}

// run returns what the model is told of a call, and whether the call failed.
func (t *tools) run(ctx context.Context, name, arguments string) (output string, failed bool) {
	// The arguments are read exactly as an interceptor's are, so that no spelling
	// of them shows it one command and runs another.
	args := dialect.Arguments(arguments)
	command, hasCommand := args["command"].(string)
	path, hasPath := args["path"].(string)
	old, hasOld := args["old"].(string)
	replacement, hasNew := args["new"].(string)

	// An earlier command may have removed the folder, and perhaps made it anew.
	_ = os.MkdirAll(t.dir, 0o755)
	_ = os.Chdir(t.dir) // if it is locked, a command can still unlock it

	var err error
	switch {
	case name == "bash" && hasCommand:
		output, failed, err = t.bash(ctx, command)
	case name == "bash":
		err = errors.New(`the arguments must be a JSON object with the string "command"`)
	case name == "edit" && hasPath && hasOld && hasNew:
		output, err = edit(path, old, replacement)
	case name == "edit":
		err = errors.New(`the arguments must be a JSON object with the strings "path", "old" and "new"`)
	default:
		err = fmt.Errorf("there is no tool %q; use bash or edit", name)
	}
	if err != nil {
		return "Error: " + err.Error(), true
	}
	return output, failed
}

func edit(path, old, replacement string) (string, error) {
	info, err := os.Stat(path)
	switch {
	case old == "" && errors.Is(err, fs.ErrNotExist):
		if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
			return "", err
		}
		return "Created " + path, os.WriteFile(path, []byte(replacement), 0o666)
	case err != nil:
		return "", err
	case !info.Mode().IsRegular() || info.Size() > maxEdit:
		return "", fmt.Errorf("%s is not a regular file of at most %d MiB", path, maxEdit>>20)
	case old == "" && info.Size() > 0:
		return "", fmt.Errorf("%s exists; give the old text to replace", path)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	if n := strings.Count(string(data), old); n != 1 {
		return "", fmt.Errorf("the old text occurs %d times in %s; it must occur once", n, path)
	}
	return "Edited " + path, os.WriteFile(path, []byte(strings.Replace(string(data), old, replacement, 1)), 0o666)
}
