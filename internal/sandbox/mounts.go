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
	// secludedDir holds the secluded folders, each under its own path. Only the init sees it.
	secludedDir = ownDir + "/secluded"
	// hostDir is where an ordinary container has the agent's mounts once more. Their own
	// paths may lead through a folder, such as /root, that the image's user cannot enter.
	hostDir = ownDir + "/host"
)

// mount puts the host's file or folder at a path inside. One with no source is
// an empty, read-only folder.
type mount struct {
	source, target string
	writable       bool
}

// mounts lists what a box sees of the host, each folder before what lies in it.
func mounts(spec plan) []mount {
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

	if spec.Ordinary {
		list = append(list, relocated(list, spec.AgentMounts)...)
	}

	list = append(list, mount{source: spec.init, target: initPath})
	if spec.Program != "" {
		list = append(list, mount{source: spec.Program, target: programPath})
	}
	for _, volume := range spec.Volumes {
		target := Place{Path: volume.Target, Secluded: volume.Secluded}.real()
		list = append(list, mount{source: volume.Source, target: target, writable: !volume.ReadOnly})
	}
	// Of two mounts on one path the later wins: a mask, or a folder of the box.
	slices.Reverse(list)
	slices.SortStableFunc(list, func(a, b mount) int { return cmp.Compare(a.target, b.target) })
	return slices.CompactFunc(list, func(a, b mount) bool { return a.target == b.target })
}

// relocated returns the mounts that show these paths below hostDir, with the masks that list has in them.
func relocated(list []mount, paths []string) []mount {
	var copies []mount
	for _, path := range paths {
		source, _ := filepath.EvalSymlinks(path)
		copies = append(copies, mount{source: source, target: hostDir + path})
		for _, m := range list {
			if _, inside := below(path, m.target); inside {
				copies = append(copies, mount{source: m.source, target: hostDir + m.target})
			}
		}
	}
	return copies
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
