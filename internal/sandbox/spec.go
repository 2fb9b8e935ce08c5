package sandbox

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
)

// Spec describes one box.
type Spec struct {
	// Dir is an empty folder for the box's own files. The caller removes it.
	Dir string
	// Workspace is the host's folder, and Workdir is where it appears if not at
	// /workspace. With Seed it must be empty, and gets what the image has there.
	// A confined box can do without, and then its Workdir is only its own.
	Workspace, Workdir string
	Seed               bool
	// Mounts and Hidden add to those of the Config. AgentMounts are the mounts that the agent is run from.
	Mounts, Hidden, AgentMounts []string
	// Program, if set, is the host's path of the interpose program, for commands to run.
	Program string
	// Folders are further folders inside that every user can write to.
	Folders []string
	Volumes []Volume

	// Secludes allows [Command.Secluded]. At each of SecludedFolders, such commands see one
	// folder and all others see another. No command can remove or rename either.
	Secludes        bool
	SecludedFolders []string

	// Offline withholds the allowed hosts. Otherwise Reach, if not nil, is asked about each request to one.
	Offline bool
	Reach   func(host string) bool `json:"-"`

	Machine
	// Ordinary makes a container what its engine would make of the image. Commands run as
	// the image's user, with that user's home; root has its usual powers; and all of the
	// container's copy of the image can be changed. The fields below need it.
	Ordinary bool
	// Hostname is the container's own, and Hosts gives further names their addresses.
	Hostname string
	Hosts    map[string]string
	// Peer, if not nil, is the container's place in a [Network].
	Peer *Peer
}

// Machine is what a task says of its box. All kinds with an init honour DiskBytes, MemoryBytes and Pids.
type Machine struct {
	// Image is used if set, else the Dockerfile in the folder Build, else the Config's image.
	Image, Build string
	// Recipe, if not nil, says more about how to build.
	Recipe *Recipe

	DiskBytes, MemoryBytes, SharedMemoryBytes int64
	CPUs                                      float64
	Pids                                      int
}

// Recipe holds the options of a build. Each may be empty.
type Recipe struct {
	// Dockerfile is the file's path, Target the stage to build, and Args holds NAME=VALUE pairs.
	Dockerfile, Target string
	Args               []string
}

// Volume shows a file or folder of the host's scratch space at Target. Several boxes may share it.
type Volume struct {
	// Source is made as a folder if it is missing.
	Source, Target string
	ReadOnly       bool
	// Seed first fills it with what the image has at Target.
	Seed bool
	// Secluded makes it what secluded commands see at Target, which must be among the SecludedFolders.
	Secluded bool
}

// hostname is what a box calls itself, unless told otherwise.
const hostname = "sandbox"

const hostsFile = "127.0.0.1 localhost " + hostname + "\n::1 localhost\n"

// plan is a Spec that its launcher has completed.
type plan struct {
	Spec
	Found image
	// HostUser is UID:GID: who in a container is this process's user outside.
	HostUser string
	// StartDir is where commands start, if not in the workspace.
	StartDir string
	// KeepOwners leaves the files in the volumes to whoever owns them when the box closes.
	KeepOwners bool
	// Home and Temp are the agent's home and temporary folder, as commands know them.
	Home, Temp string
	// Bare says that the box has no namespaces, OwnUsers that it has one of users, and
	// InCgroup that it has a control group.
	Bare, OwnUsers, InCgroup bool

	// init is the program to run as the init, on the box's machine.
	init string
	// shippedTo goes before the host's paths of AgentMounts, on that machine.
	shippedTo string
}

// addVolumes gives the plan a volume for each folder that commands can write. An ordinary
// container needs few, since it can write its own root.
func (p *plan) addVolumes() {
	if p.Workdir == "/" { // no volume can cover the root
		p.Workdir, p.StartDir = "", "/"
	}
	p.Workdir = cmp.Or(p.Workdir, DefaultWorkdir)
	p.StartDir = cmp.Or(p.StartDir, p.Workdir)
	p.Home, p.Temp = homeDir, "/tmp"
	own := []string{homeDir}
	if p.Secludes {
		own = append(own, secludedDir)
	}
	if !p.Ordinary {
		own = slices.Concat(own, []string{"/tmp", "/var/tmp", p.Workdir}, p.Folders, p.SecludedFolders)
	}
	var volumes []Volume
	for i, target := range own {
		volumes = append(volumes, Volume{Source: filepath.Join(p.Dir, fmt.Sprint("folder-", i)), Target: target})
	}
	if p.Workspace != "" {
		volumes = append(volumes, Volume{Source: p.Workspace, Target: p.Workdir, Seed: p.Seed})
	}
	p.Volumes = append(volumes, p.Volumes...)
}
