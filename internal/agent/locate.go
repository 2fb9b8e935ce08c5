package agent

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

func findProgram(name string) (string, error) {
	found, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("cannot run %s: %w", name, err.(*exec.Error).Err) //nolint:errorlint // As documented.
	}
	return filepath.Abs(found)
}

// installation is a program on this machine.
type installation struct {
	// args runs it: the program, or Node.js and a script.
	args []string
	// mounts holds what a sandbox must show for that.
	mounts []string
}

// locate finds a program, with the npm packages or the Python environment that it is part of.
func locate(name string) (installation, error) {
	bin, err := findProgram(name)
	if err != nil {
		return installation{}, err
	}
	if mounts := pythonEnvironment(bin); mounts != nil { // its interpreter is a link that must not be followed
		return installation{[]string{bin}, mounts}, nil
	}
	bin, err = filepath.EvalSymlinks(bin)
	if err != nil {
		return installation{}, err
	}
	if mounts := pythonEnvironment(bin); mounts != nil {
		return installation{[]string{bin}, mounts}, nil
	}
	found := installation{[]string{bin}, []string{bin}}
	if prefix, _, inPackage := strings.Cut(bin, "/node_modules/"); inPackage {
		found.mounts = []string{prefix + "/node_modules"}
	}
	if !isNodeScript(bin) {
		return found, nil
	}
	node, err := findProgram("node")
	if err == nil {
		node, err = filepath.EvalSymlinks(node)
	}
	return installation{[]string{node, bin}, append(found.mounts, runtimeOf(node, "include/node"))}, err
}

// pythonEnvironment returns the virtual environment that bin is in, and that of its interpreter, or nil.
func pythonEnvironment(bin string) []string {
	root := filepath.Join(bin, "../..")
	if !exists(filepath.Join(root, "pyvenv.cfg")) {
		return nil
	}
	mounts := []string{root}
	// The interpreter may be reached through a link to its folder, so both names count.
	for _, follow := range []func(string) (string, error){os.Readlink, filepath.EvalSymlinks} {
		python, err := follow(filepath.Join(root, "bin/python"))
		if err == nil && filepath.IsAbs(python) {
			mounts = append(mounts, runtimeOf(python, "lib/python3*/os.py"))
		}
	}
	return slices.Compact(mounts)
}

// runtimeOf returns the folder that an interpreter was installed in, which is known by a
// file of its own. Of a folder that is the system's or may be the user's, it returns only the program.
func runtimeOf(bin, sign string) string {
	prefix := filepath.Join(bin, "../..")
	signs, _ := filepath.Glob(filepath.Join(prefix, sign))
	home, _ := os.UserHomeDir()
	if len(signs) == 0 || slices.Contains([]string{"/", "/usr", "/usr/local", home, filepath.Join(home, ".local")}, prefix) {
		return bin
	}
	return prefix
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func isNodeScript(bin string) bool {
	f, err := os.Open(bin)
	if err != nil {
		return false
	}
	defer f.Close()
	start, _ := io.ReadAll(io.LimitReader(f, 100)) // What cannot be read is no script.
	line, _, _ := bytes.Cut(start, []byte("\n"))
	return bytes.HasPrefix(line, []byte("#!/usr/bin/env")) && bytes.Contains(line, []byte(" node"))
}

// releases is what is known of an agent's versions.
type releases struct {
	tested string
	// broken says why a version does not work. "1.2" stands for every 1.2.x.
	broken map[string]string
	cure   string
}

var versionNumber = regexp.MustCompile(`\d+\.\d+\.\S+`)

// check asks a program for its version, and refuses one that is known not to work.
func (r releases) check(ctx context.Context, program ...string) (warning string, _ error) {
	out, err := query(ctx, program[0], slices.Concat(program[1:], []string{"--version"})...)
	if err != nil {
		return "", fmt.Errorf("%w; %s", err, r.cure)
	}
	bin, version := program[len(program)-1], string(versionNumber.Find(out))
	for broken, why := range r.broken {
		if strings.HasPrefix(version+".", broken+".") {
			return "", fmt.Errorf("%s is version %s, which does not work with interpose: %s; %s", bin, version, why, r.cure)
		}
	}
	if r.tested == "" || version == r.tested {
		return "", nil
	}
	return fmt.Sprintf("%s is version %s, and interpose is tested with %s; %s", bin, cmp.Or(version, "unknown"), r.tested, r.cure), nil
}
