package workspace

import (
	"os"
	"path/filepath"
	"strings"
)

// File is a file or folder of the host, by its real path.
type File struct {
	Path string
	os.FileInfo
}

// Locate finds those of the paths that exist now. One that ends in "*" stands
// for all that begin with the rest.
func Locate(paths []string) []File {
	var files []File
	add := func(path string) {
		path, _ = filepath.EvalSymlinks(path)
		if info, err := os.Stat(path); err == nil {
			files = append(files, File{path, info})
		}
	}
	for _, path := range paths {
		if path == "" {
			continue
		}
		path, _ = filepath.Abs(path)
		prefix, wild := strings.CutSuffix(path, "*")
		if !wild {
			add(path)
			continue
		}
		dir, start := filepath.Split(prefix)
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if strings.HasPrefix(entry.Name(), start) {
				add(dir + entry.Name())
			}
		}
	}
	return files
}
