// Package files is the host's side of tracking files: what it asks of a sandbox's
// tracker, and what the recorded steps of a rollout come to. Package tracker is the other side.
package files

import (
	"context"

	"github.com/interpose/interpose/trace"
)

// The limits on contents, in bytes. Past them a change is still reported.
const (
	// MaxFile is the size of the largest file whose contents are kept.
	MaxFile = 32 << 20
	// MaxStored is what the store takes of one rollout's setup, and again of its agent.
	MaxStored = 256 << 20
)

// The names of the folders outside the workspace, wherever a sandbox has them.
const (
	Home = "/agent"
	Temp = "/tmp"
)

// InheritedMetric counts the turns that a rollout has from the one that it continues.
// It is set once that rollout's files are there too, and from then on the one stands for the other.
const InheritedMetric = "resumed_turns"

// Order is one request to a tracker. It has one field set.
type Order struct {
	// Start comes first. It takes the files as they are for the base.
	Start bool  `json:",omitempty"`
	Look  *Look `json:",omitempty"`
	// Read asks for the contents with these hashes, and Give hands over some for a Restore.
	Read []string `json:",omitempty"`
	Give [][]byte `json:",omitempty"`
	// Restore makes each path so. It changes nothing if it lacks any contents, and names those as Missing.
	Restore map[string]trace.File `json:",omitempty"`
}

// Look asks what has happened since the last one.
type Look struct {
	// Setup says that the agent has not begun. Watch, if set, starts the watch on these globs.
	Setup bool     `json:",omitempty"`
	Watch []string `json:",omitempty"`
	// Own holds the globs of the agent's own files, which are left out from now on.
	Own []string `json:",omitempty"`
	// First says that the agent has made its first request. What it has written outside
	// the workspace by then is its own, and is left out from now on.
	First bool `json:",omitempty"`
	// Last asks for the most thorough look.
	Last bool `json:",omitempty"`
	// Restored holds the paths that a Restore has just written, which is no touch.
	Restored []string `json:",omitempty"`
}

// Report answers an [Order].
type Report struct {
	// Step has what a tracker can know: the edits, the touches, the base and what files do not hold.
	Step trace.FileStep `json:",omitzero"`
	// Unmatched holds the globs to watch that match no file.
	Unmatched []string `json:",omitempty"`
	// Blind says why the tracker has lost sight of something, which the policy can bring about.
	Blind string `json:",omitempty"`

	// Contents answers a Read, in its order. Those named in Missing are empty.
	Contents [][]byte `json:",omitempty"`
	Missing  []string `json:",omitempty"`
}

// Tracker carries out an order in one rollout's sandbox. An error is the sandbox's fault.
type Tracker func(context.Context, Order) (Report, error)

type trackerKey struct{}

// WithTracker returns a context with which a session can be opened on tracked files. The tracker must have been started.
func WithTracker(ctx context.Context, t Tracker) context.Context {
	return context.WithValue(ctx, trackerKey{}, t)
}

// TrackerOf returns the tracker of [WithTracker], or nil.
func TrackerOf(ctx context.Context) Tracker {
	t, _ := ctx.Value(trackerKey{}).(Tracker)
	return t
}

// The types of file, as bits of a mode.
const (
	Folder  = 0o040000
	Regular = 0o100000
	Symlink = 0o120000
	Pipe    = 0o010000
)

// Type returns the type of a file, or 0 if there is none.
func Type(f trace.File) uint32 { return f.Mode & 0o170000 }

// Unread reports whether a file was too large to have a hash.
func Unread(f trace.File) bool { return Type(f) == Regular && f.Hash == "" }
