package trace

import "time"

// Change is one file that a call added, modified or deleted.
type Change struct {
	// Path is relative if the file is in the workspace, and otherwise absolute.
	Path string `json:"path"`
	// Kind is "added", "modified" or "deleted".
	Kind string `json:"kind"`
}

// File is the state of a file, folder or link at one moment. The zero value is that of a path with nothing at it.
type File struct {
	// Mode holds the type and the permissions, as Linux writes them: 0o100644 is an ordinary file.
	Mode uint32 `json:"mode"`
	// Owner is UID:GID, if that is not the sandbox's own user.
	Owner string `json:"owner,omitempty"`
	Size  int64  `json:"size,omitempty"`
	// Hash is the SHA-256 of a file's contents, in hexadecimal. It is empty for one that was too large to read.
	Hash string `json:"hash,omitempty"`
	// Modified is a file's time stamp, in nanoseconds since 1970.
	Modified int64 `json:"modified,omitempty"`
	// Target is that of a symbolic link.
	Target string `json:"target,omitempty"`
	// SameAs is another path of this file, if it is a further hard link.
	SameAs string `json:"same_as,omitempty"`
}

// FileEdit says what became of one path.
type FileEdit struct {
	Path   string `json:"path"`
	Before File   `json:"before,omitzero"`
	After  File   `json:"after,omitzero"`
}

// FileStep is what was found in one look at the files of a tracked rollout.
type FileStep struct {
	// Kind is one of:
	//
	//	setup   before the model was first called
	//	work    after calls, or of a background process alone
	//	undo    the reverse of earlier steps
	//	end     after the agent had gone
	//	judged  no look: every result up to the node Prompt has been judged
	Kind string `json:"kind"`
	// Turn counts the replies that the harness had been given.
	Turn int       `json:"turn"`
	Time time.Time `json:"time"`
	// Calls holds the IDs of the calls that were under way. In an undo it is the call whose result asked for it.
	Calls   []string   `json:"calls,omitempty"`
	Edits   []FileEdit `json:"edits,omitempty"`
	Touched []string   `json:"touched,omitempty"`
	// Contents holds the hashes of those contents that the store keeps, and that no earlier step lists.
	Contents []string `json:"contents,omitempty"`

	// Watch and Base are set on the first step: the watched globs, and a digest of the files before the setup.
	Watch []string `json:"watch,omitempty"`
	Base  string   `json:"base,omitempty"`

	// The rest is what files do not hold. Running says that a process which a call has left is alive, and
	// Stirred that one has started, run or ended. Lasting says that a container's root has changed, or that a
	// process of the setup has run. Dir is the agent's working folder, if that has changed.
	Running bool   `json:"running,omitempty"`
	Stirred bool   `json:"stirred,omitempty"`
	Lasting bool   `json:"lasting,omitempty"`
	Dir     string `json:"dir,omitempty"`

	// Prompt is for the kind judged. Elapsed is how much of its time the rollout had used.
	Prompt  *int          `json:"prompt,omitempty"`
	Elapsed time.Duration `json:"elapsed_ns,omitempty"`
}
