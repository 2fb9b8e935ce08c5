// Package tracker runs in a sandbox's init, and reports what happens to its files. Package files is the host's side.
//
// It knows every file of the tracked folders (tree_linux.go), and keeps a copy of each
// (stash_linux.go), which is what an undo puts back (restore_linux.go). The kernel says which
// names to look at again, and where its word is not enough, all are looked at (events_linux.go). Watched files
// are followed by their inodes (watch_linux.go). What files do not hold is in leftovers_linux.go.
//
// The policy's processes run meanwhile, and the init may have more rights than they. So every
// path is opened a step at a time, and no link is followed.
package tracker
