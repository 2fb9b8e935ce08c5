package proc

import (
	"bytes"
	"os"
	"strconv"
	"syscall"
)

const canAdopt = true

// executable still works after the file was replaced or removed.
func executable() (string, error) { return "/proc/self/exe", nil }

// adoptOrphans makes the reaper the parent of every orphan below it, and returns
// the command's attributes: a group of its own, so that "kill 0" spares the reaper.
func adoptOrphans() *syscall.SysProcAttr {
	const setChildSubreaper = 36
	_, _, _ = syscall.RawSyscall(syscall.SYS_PRCTL, setChildSubreaper, 1, 0)
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

// killChildren reads every process's parent, because not all kernels have
// /proc/PID/task/TID/children.
func killChildren() {
	self := strconv.Itoa(os.Getpid())
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		// The line reads "pid (name) state parent ...", and the name may hold anything.
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat")
		fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
		if len(fields) > 1 && string(fields[1]) == self {
			_ = syscall.Kill(-pid, syscall.SIGKILL)
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
}

// awaitStrays has nothing to do: with no child left there is no descendant.
func awaitStrays(<-chan os.Signal) {}
