package sandbox

import (
	"cmp"
	"time"
)

// The resources that a box has a limit on.
const (
	Disk   = "disk"
	Memory = "memory"
	Pids   = "pids"
)

// The limits of a box that is given none. They stop a runaway, and no build.
const (
	DefaultDiskLimit   = 32 << 30
	DefaultMemoryLimit = 16 << 30
	DefaultPidsLimit   = 4096
)

// NoLimit lifts a limit.
const NoLimit = -1

// NoLimitsNotice is for the user of a [Provider] that has no limits.
const NoLimitsNotice = "with sandbox none, nothing limits a rollout's disk, memory or processes; any other --sandbox does"

// lookInterval is how often a box's use of them is looked at.
const lookInterval = 200 * time.Millisecond

// Met is a limit that a command has met.
type Met struct {
	Resource string
	// Default says that neither the task nor the user chose it.
	Default bool
}

func (m Machine) met(resource string) Met {
	chosen := map[string]int64{Disk: m.DiskBytes, Memory: m.MemoryBytes, Pids: int64(m.Pids)}
	return Met{Resource: resource, Default: chosen[resource] == 0}
}

// limits is what an init holds its box to. Each is above 0, or NoLimit.
type limits struct {
	Disk, Memory int64
	Pids         int
}

func (m Machine) limits() limits {
	return limits{cmp.Or(m.DiskBytes, DefaultDiskLimit), cmp.Or(m.MemoryBytes, DefaultMemoryLimit), cmp.Or(m.Pids, DefaultPidsLimit)}
}

// strain is all that has been short in a box so far.
type strain struct {
	// Met lists the resources of which the box took too much.
	Met []string `json:",omitempty"`
	// Starved is a resource that the machine ran out of, though the box had taken little.
	Starved string `json:",omitempty"`
}
