package sandbox

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/workspace"
)

// DefaultWorkdir is where a confined box has the workspace, unless told otherwise.
const DefaultWorkdir = "/workspace"

// Where other things are inside a confined box.
const (
	homeDir     = "/agent"
	ownDir      = "/.interpose"
	initPath    = ownDir + "/init"
	programPath = ownDir + "/interpose"
	socketDir   = ownDir + "/sockets"
)

// mount puts the host's file or folder at a path inside. One with no source is
// an empty, read-only folder.
type mount struct {
	source, target string
	writable       bool
}

// mounts lists what a box sees of the host, each folder before what lies in it.
func mounts(spec Spec, self string) []mount {
	var list []mount
	hidden := workspace.Locate(spec.Hidden)
	shown := slices.Clone(spec.Mounts)
	for i, path := range shown {
		shown[i], _ = filepath.Abs(path)
	}
	slices.Sort(shown)
	for _, target := range slices.Compact(shown) {
		source, err := filepath.EvalSymlinks(target)
		if err != nil || covered(list, source, target, hidden) {
			continue
		}
		list = append(list, mount{source: source, target: target})
	}
	list = append(list, masks(list, hidden)...)

	list = append(list,
		mount{source: self, target: initPath},
		mount{source: filepath.Join(spec.Dir, "sockets"), target: socketDir},
		mount{source: Home(spec.Dir), target: homeDir, writable: true},
		mount{source: filepath.Join(spec.Dir, "tmp"), target: "/tmp", writable: true},
		mount{source: spec.Workspace, target: spec.Workdir, writable: true},
	)
	if spec.Program != "" {
		list = append(list, mount{source: spec.Program, target: programPath})
	}
	for target, source := range spec.Shared {
		list = append(list, mount{source: source, target: target, writable: true})
	}
	for target, source := range spec.ReadOnly {
		list = append(list, mount{source: source, target: target})
	}
	// Of two mounts on one path the later wins: a mask, or a folder of the box.
	slices.Reverse(list)
	slices.SortStableFunc(list, func(a, b mount) int { return cmp.Compare(a.target, b.target) })
	return slices.CompactFunc(list, func(a, b mount) bool { return a.target == b.target })
}

// covered reports whether a mount in list already shows source at target.
func covered(list []mount, source, target string, hidden []workspace.File) bool {
	return slices.ContainsFunc(list, func(m mount) bool {
		_, insideTarget := below(m.target, target)
		_, insideSource := below(m.source, source)
		return insideTarget && insideSource && !slices.ContainsFunc(masks([]mount{m}, hidden), func(mask mount) bool {
			_, masked := below(mask.target, target)
			return masked
		})
	})
}

// masks covers each hidden path wherever one of the mounts would show it. What is
// mounted from inside a hidden folder was asked for by name, and stays in sight.
func masks(shown []mount, hidden []workspace.File) []mount {
	var list []mount
	for _, file := range hidden {
		for _, m := range shown {
			if rest, ok := below(m.source, file.Path); ok {
				mask := mount{target: filepath.Join(m.target, rest)}
				if !file.IsDir() {
					mask.source = os.DevNull
				}
				list = append(list, mask)
			}
		}
	}
	return list
}

// below returns the rest of path if it is dir or lies in it. Both are clean and absolute.
func below(dir, path string) (string, bool) {
	rest, ok := strings.CutPrefix(path, strings.TrimSuffix(dir, "/"))
	return rest, ok && (rest == "" || rest[0] == '/')
}
