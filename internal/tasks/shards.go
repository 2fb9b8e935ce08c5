package tasks

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// IsGlob reports whether a path stands for the files that it matches.
func IsGlob(path string) bool { return strings.ContainsAny(path, "*?[") && !exists(path, "") }

// readPath reads a file, a folder, or all that a glob matches.
func readPath(path string, yield each, warn func(string)) error {
	matches, err := expand(path)
	if err != nil {
		return err
	}
	for _, match := range matches {
		if isFolder(match) {
			err = readFolder(match, yield, warn)
		} else {
			err = readFile(match, yield)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

func expand(path string) ([]string, error) {
	if !IsGlob(path) {
		return []string{path}, nil
	}
	if strings.Contains(path, "**") {
		return nil, fmt.Errorf("%s: ** is not supported; name the folder, which is read at any depth", path)
	}
	matches, err := filepath.Glob(path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	matches = slices.DeleteFunc(matches, func(match string) bool { return strings.HasPrefix(filepath.Base(match), ".") })
	if len(matches) == 0 {
		return nil, fmt.Errorf("no file matches %s", path)
	}
	return matches, nil
}

// readFolder reads a folder's Harbor tasks or, if it has none, its data files.
func readFolder(dir string, yield each, warn func(string)) error {
	shards, err := findShards(dir)
	if errors.Is(err, errHarbor) {
		return readHarborFolders(dir, yield)
	}
	if err != nil {
		return err
	}
	if kinds := kindsOf(dir, shards); len(kinds) > 1 {
		warn(fmt.Sprintf("%s holds %s files, and all of them run; to choose, give a glob such as '%s'",
			dir, strings.Join(kinds, " and "), filepath.Join(dir, "train*")))
	}
	for _, shard := range shards {
		if err := readFile(shard, yield); err != nil {
			return err
		}
	}
	return nil
}

var (
	errHarbor = errors.New("a Harbor task")
	shardName = regexp.MustCompile(`(?i)\.(jsonl|ndjson|json|csv|tsv|parquet|arrow|feather)(\.gz|\.zstd?)?$`)
	// besideShards matches what Hugging Face's libraries and Spark keep beside the data.
	besideShards = regexp.MustCompile(`^(dataset_(infos?|dict)\.json|state\.json|cache-.*\.arrow|_.*)$`)
	splitName    = regexp.MustCompile(`(?i)(?:^|[^a-z])(train|test|validation|valid|val|dev|eval)(?:$|[^a-z])`)
)

// findShards lists the data files at any depth of a folder, in the order of their
// names. It gives errHarbor if it meets a Harbor task.
func findShards(dir string) ([]string, error) {
	var shards []string
	err := filepath.WalkDir(dir+"/", func(path string, entry fs.DirEntry, err error) error { // the slash follows a link
		if err != nil {
			return err
		}
		name := entry.Name()
		hidden := path != dir+"/" && strings.HasPrefix(name, ".")
		linkedTask := entry.Type() == fs.ModeSymlink && exists(path, "task.toml")
		switch {
		case hidden && entry.IsDir():
			return fs.SkipDir
		case hidden:
		case name == "task.toml" || name == "instruction.md" || linkedTask:
			return errHarbor
		case !entry.IsDir() && shardName.MatchString(name) && !besideShards.MatchString(name):
			shards = append(shards, path)
		}
		return nil
	})
	return shards, err
}

// kindsOf names the splits and formats among a folder's files, such as "test .parquet".
// Several may mean a test set among the training data, or the same rows twice.
func kindsOf(dir string, shards []string) []string {
	kinds := map[string]bool{}
	for _, shard := range shards {
		name, _ := filepath.Rel(dir, shard)
		kind := "." + shardName.FindStringSubmatch(name)[1]
		if split := splitName.FindStringSubmatch(name); split != nil {
			kind = split[1] + " " + kind
		}
		kinds[strings.ToLower(kind)] = true
	}
	return slices.Sorted(maps.Keys(kinds))
}

// Files returns what to hide from agents of the tasks at a path. A result that
// ends in "*" stands for all that begin with the rest.
func Files(path string) []string {
	if IsGlob(path) {
		matches, _ := expand(path) // reading gives the error
		// Every rollout stores this list, so a thousand shards should be one entry.
		prefix := path[:strings.IndexAny(path, `*?[\`)] + "*"
		if all, _ := filepath.Glob(prefix); slices.Equal(all, matches) && !strings.Contains(path[len(prefix):], "/") {
			return []string{prefix}
		}
		return matches
	}
	// In Hugging Face's cache, a folder holds only links to the data.
	shards, _ := findShards(path)
	links := slices.DeleteFunc(shards, func(shard string) bool {
		_, err := os.Readlink(shard)
		return err != nil
	})
	return append(links, path)
}
