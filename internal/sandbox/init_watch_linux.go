package sandbox

import (
	"cmp"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// watch holds a box to its limits. Few machines give a user quotas or control groups, so it
// measures what the box uses, and steps in. Where the kernel does enforce a limit, it only takes note.
type watch struct {
	limits
	children *children
	// inCgroup says that the box has a control group of its own.
	inCgroup bool

	mu     sync.Mutex
	begun  bool
	strain strain
	// latest is the limit that was met last, at the time latestAt.
	latest   string
	latestAt time.Time

	disk gauge
	// blockedAt is what the box had of the disk when its writes were blocked, or 0.
	blockedAt int64
	// crowded counts the looks in a row that found too many processes.
	crowded int
	// refusals holds how often the control group has refused each resource.
	refusals map[string]int64
	// peak is the most memory that the box has had. scarce says that the machine has been short of it.
	peak   int64
	scarce bool
}

// begin is called before each command. The watch starts at the first, so that what the box was given is free.
func (w *watch) begin(c Command) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.begun && c.Secluded { // tests must be able to write their verdict, whatever the policy left
		w.disk.reset()
		w.blockWrites(0)
	}
	if w.begun {
		return
	}
	w.begun, w.refusals = true, map[string]int64{}
	w.disk.unlinked = func() int64 { return unlinkedBytes(w.children.list()) }
	w.disk.reset()
	interval := lookInterval
	if w.children.bare { // each look goes through all the machine's processes
		interval = time.Second
	}
	go func() {
		for range time.Tick(interval) {
			w.look(false)
		}
	}()
}

func (w *watch) look(urgent bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	processes := w.children.list()
	w.lookAtProcesses(processes)
	w.lookAtMemory(processes)
	w.lookAtDisk(urgent)
	if w.inCgroup {
		w.lookAtCgroup()
	}
}

// glance looks at the disk alone. It is called as the agent reports each result, so that its next command finds what is due.
func (w *watch) glance() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.begun {
		w.lookAtDisk(w.blockedAt > 0)
	}
}

func (w *watch) meet(resource string) {
	w.latest, w.latestAt = resource, time.Now()
	if !slices.Contains(w.strain.Met, resource) {
		w.strain.Met = append(w.strain.Met, resource)
	}
}

// lookAtDisk blocks writes while the box is past its limit. A process can lift
// that, and can still make empty files, so if the box goes on growing it is stopped.
func (w *watch) lookAtDisk(urgent bool) {
	const leeway = 16 << 20
	w.disk.look(w.Disk, urgent)
	past := w.Disk != NoLimit && w.disk.used > w.Disk
	switch {
	case past && w.blockedAt == 0:
		w.meet(Disk)
		w.blockWrites(w.disk.used)
	case past && w.disk.used > w.blockedAt+max(w.Disk/10, leeway):
		w.meet(Disk)
		w.blockedAt = w.disk.used
		w.children.killAll()
	case !past:
		w.blockWrites(0)
	}
	switch {
	case !w.disk.last.full:
	case w.disk.filledByBox():
		w.meet(Disk)
	default:
		w.strain.Starved = cmp.Or(w.strain.Starved, Disk)
	}
}

// blockWrites makes each write to a file fail with "File too large", or with a use of 0 lets them through again.
func (w *watch) blockWrites(used int64) {
	if used == w.blockedAt {
		return
	}
	w.blockedAt = used
	var size unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_FSIZE, &size) // it fails only for an unknown resource
	if used > 0 {
		size.Cur = 0
	}
	for range 2 { // the second round is for what was forked during the first
		for _, p := range w.children.list() {
			_ = unix.Prlimit(p.pid, unix.RLIMIT_FSIZE, &size, nil) // it may be gone, or another user's
		}
	}
}

// lookAtProcesses kills the newest processes while there are too many, and all if they come back as fast.
func (w *watch) lookAtProcesses(processes []process) {
	const patience = 3
	count := 0
	for _, p := range processes {
		count += p.threads
	}
	self, _ := readProcess(os.Getpid()) // the kernel's own limit takes in the init
	if w.Pids != NoLimit && count+self.threads >= w.Pids {
		w.meet(Pids)
	}
	if w.Pids == NoLimit || count <= w.Pids {
		w.crowded = 0
		return
	}
	w.crowded++
	if w.crowded > patience || count > w.Pids+DefaultPidsLimit {
		w.children.killAll()
		return
	}
	newestFirst := func(a, b process) int { return cmp.Or(cmp.Compare(b.started, a.started), b.pid-a.pid) }
	for _, p := range slices.SortedFunc(slices.Values(processes), newestFirst) {
		if count > w.Pids {
			_ = syscall.Kill(p.pid, syscall.SIGKILL)
			count -= p.threads
		}
	}
}

// lookAtMemory kills the largest processes while the box has too much, as the kernel would.
func (w *watch) lookAtMemory(processes []process) {
	if total, available := machineMemory(); available < total/20 {
		w.scarce = true
	}
	total := func() (sum int64) {
		for _, p := range processes {
			sum += p.memory
		}
		return sum
	}
	w.peak = max(w.peak, total())
	if w.Memory == NoLimit || total() <= w.Memory {
		return
	}
	for i := range processes { // the first count takes files in, and shared pages more than once
		processes[i].memory = processes[i].ownMemory()
	}
	used := total()
	slices.SortFunc(processes, func(a, b process) int { return cmp.Compare(b.memory, a.memory) })
	for _, p := range processes {
		if used > w.Memory {
			w.meet(Memory)
			_ = syscall.Kill(p.pid, syscall.SIGKILL)
			used -= p.memory
		}
	}
}

// lookAtCgroup reads each count by its names in both versions of control groups.
func (w *watch) lookAtCgroup() {
	const group = "/sys/fs/cgroup/"
	for resource, count := range map[string]int64{
		Memory: readCount(group+"memory.events", "oom_kill") + readCount(group+"memory/memory.oom_control", "oom_kill"),
		Pids:   readCount(group+"pids.events", "max") + readCount(group+"pids/pids.events", "max"),
	} {
		if count > w.refusals[resource] {
			w.refusals[resource] = count
			w.meet(resource)
		}
	}
}

// adopt applies to a new command what the kernel can do by itself.
func (w *watch) adopt(pid int, ownUsers bool) {
	// When the machine is out of memory, the kernel is to kill commands, and not interpose or the trainer.
	_ = os.WriteFile(procFile(pid, "oom_score_adj"), []byte("500"), 0)
	if ownUsers && w.Pids != NoLimit && countsProcessesByNamespace() {
		_ = unix.Prlimit(pid, unix.RLIMIT_NPROC, &unix.Rlimit{Cur: uint64(w.Pids), Max: uint64(w.Pids)}, nil) // it may be lower already
	}
}

// end is called when a command has exited with code. kills is what oomKills gave at its start.
// It returns the limit that may have ended the command, if any.
func (w *watch) end(code int, kills int64) string {
	const justNow = 5 * time.Second
	w.look(true)
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case code == 128+int(syscall.SIGXFSZ) && slices.Contains(w.strain.Met, Disk):
		return Disk
	case code != 0 && time.Since(w.latestAt) < justNow:
		return w.latest
	}
	// The count of kills takes in those at other containers' own limits, so alone it shows nothing.
	killed := code == 128+int(syscall.SIGKILL) && !w.inCgroup
	suspect := w.scarce || killed
	if !suspect || oomKills() == kills {
		return ""
	}
	if total, _ := machineMemory(); w.peak > total/2 {
		w.meet(Memory)
	} else {
		w.strain.Starved = cmp.Or(w.strain.Starved, Memory)
	}
	return ""
}

func (w *watch) report() strain {
	w.mu.Lock()
	defer w.mu.Unlock()
	return strain{Met: slices.Clone(w.strain.Met), Starved: w.strain.Starved}
}
