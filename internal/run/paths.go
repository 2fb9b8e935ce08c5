package run

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/interpose/interpose/internal/adapter"
)

// Absolute returns the absolute path of a file that exists, and any other text as it is.
func Absolute(path string) string {
	if _, err := os.Stat(path); err == nil {
		path, _ = filepath.Abs(path)
	}
	return path
}

// ScriptFiles returns the files that these interceptors or scorers are made of.
// They tell how rollouts are watched and judged, so no agent may see them.
func ScriptFiles(specs []string) []string {
	var files []string
	for _, spec := range specs {
		for _, file := range namedPaths(spec) {
			info, err := os.Stat(file)
			if err != nil || info.IsDir() {
				continue
			}
			files = append(files, file)
			dir, name := filepath.Split(file)
			if filepath.Ext(name) == ".py" {
				files = append(files, filepath.Join(dir, "__pycache__", strings.TrimSuffix(name, "py")+"*"))
			}
		}
	}
	return files
}

// namedPaths returns the parts of an interceptor's or a scorer's spec that may be paths.
func namedPaths(spec string) []string {
	paths := append(adapter.Files([]string{spec}), spec)
	// A command names its script by a relative path. An absolute one may be a program that the agent needs too.
	for _, word := range strings.FieldsFunc(spec, func(r rune) bool { return strings.ContainsRune(" \t\n=:'\"<;|&", r) }) {
		if filepath.IsLocal(word) {
			paths = append(paths, word)
		}
	}
	return paths
}
