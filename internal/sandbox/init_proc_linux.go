package sandbox

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// process is what /proc says of one.
type process struct {
	pid, parent, threads int
	started, memory      int64
}

func procFile(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }

// list returns the processes of the box, but for the init.
func (c *children) list() []process {
	folder, err := os.Open("/proc")
	if err != nil {
		return nil
	}
	defer folder.Close()
	names, _ := folder.Readdirnames(-1)
	var all []process
	self := os.Getpid()
	for _, name := range names {
		pid, err := strconv.Atoi(name)
		if err != nil || pid == self {
			continue
		}
		if p, ok := readProcess(pid); ok {
			all = append(all, p)
		}
	}
	if c.bare {
		return descendants(all, self)
	}
	return all
}

func descendants(all []process, of int) []process {
	children := map[int][]process{}
	for _, p := range all {
		children[p.parent] = append(children[p.parent], p)
	}
	found := slices.Clone(children[of])
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i].pid]...)
	}
	return found
}

func readProcess(pid int) (process, bool) {
	// The line reads "pid (name) state parent ...", and the name may hold anything. These count from the state.
	const parent, threads, started, pages = 1, 17, 19, 21
	line, _ := os.ReadFile(procFile(pid, "stat"))
	fields := bytes.Fields(line[bytes.LastIndexByte(line, ')')+1:])
	if len(fields) <= pages {
		return process{}, false
	}
	number := func(i int) int64 {
		n, _ := strconv.ParseInt(string(fields[i]), 10, 64)
		return n
	}
	return process{
		pid: pid, parent: int(number(parent)), threads: int(number(threads)),
		started: number(started), memory: number(pages) * int64(os.Getpagesize()),
	}, true
}

// ownMemory leaves out the files that a process has mapped, and gives it only its share of shared pages.
func (p process) ownMemory() int64 {
	if text, _ := os.ReadFile(procFile(p.pid, "smaps_rollup")); bytes.Contains(text, []byte("Pss_Anon:")) {
		return (countIn(text, "Pss_Anon:") + countIn(text, "Pss_Shmem:")) << 10
	}
	text, _ := os.ReadFile(procFile(p.pid, "status")) // which is there for another user's process too
	return (countIn(text, "RssAnon:") + countIn(text, "RssShmem:")) << 10
}

// unlinkedBytes returns the room taken by the files that these processes hold open, and that have no name.
func unlinkedBytes(processes []process) (total int64) {
	counted := map[[2]uint64]bool{}
	for _, p := range processes {
		descriptors, _ := os.ReadDir(procFile(p.pid, "fd"))
		for _, fd := range descriptors {
			var s syscall.Stat_t
			if syscall.Stat(procFile(p.pid, "fd/"+fd.Name()), &s) != nil || s.Nlink > 0 {
				continue
			}
			if id := [2]uint64{s.Dev, s.Ino}; !counted[id] {
				counted[id] = true
				total += s.Blocks * 512
			}
		}
	}
	return total
}

func machineMemory() (total, available int64) {
	text, _ := os.ReadFile("/proc/meminfo")
	return countIn(text, "MemTotal:") << 10, countIn(text, "MemAvailable:") << 10
}

// oomKills returns how many processes the kernel has killed for want of memory, on the whole machine.
func oomKills() int64 { return readCount("/proc/vmstat", "oom_kill") }

func readCount(path, name string) int64 {
	text, _ := os.ReadFile(path)
	return countIn(text, name)
}

// countIn returns the number on the line that begins with name, or 0.
func countIn(text []byte, name string) int64 {
	for line := range bytes.Lines(text) {
		if !bytes.HasPrefix(line, []byte(name)) {
			continue
		}
		if fields := bytes.Fields(line); len(fields) > 1 && string(fields[0]) == name {
			n, _ := strconv.ParseInt(string(fields[1]), 10, 64)
			return n
		}
	}
	return 0
}

// countsProcessesByNamespace reports whether RLIMIT_NPROC applies to each user namespace by
// itself. Before Linux 5.14 it took in all of the user's processes, and so the neighbours'.
func countsProcessesByNamespace() bool {
	var system unix.Utsname
	var major, minor int
	_ = unix.Uname(&system)
	_, _ = fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor)
	return major > 5 || major == 5 && minor >= 14
}
