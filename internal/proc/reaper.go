package proc

import (
	"os"
	"os/signal"
	"strconv"
	"syscall"
)

// reaperName is the argv[0] that turns any program that imports this package
// into a reaper. Its arguments are the lifeline's descriptor, the command's
// path and the command's argv.
const reaperName = "interpose-reaper"

// What can be sent down the lifeline, besides its end.
const (
	stopRequest    = 's'
	releaseRequest = 'r'
)

// Taking over before main spares every importer, tests included, a call that
// would be easy to forget, and skips most of the program's own start-up.
func init() {
	if len(os.Args) > 3 && os.Args[0] == reaperName {
		fd, _ := strconv.Atoi(os.Args[1])
		reap(fd, os.Args[2], os.Args[3:])
		syscall.Exit(0)
	}
}

// reap runs the command and returns when it has no descendant left.
func reap(fd int, path string, argv []string) {
	syscall.CloseOnExec(fd)
	lifeline := os.NewFile(uintptr(fd), "lifeline")
	report := func(n int) { _, _ = lifeline.WriteString(strconv.Itoa(n) + "\n") }

	died, stop := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(died, syscall.SIGCHLD)
	signal.Notify(stop, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)

	files := make([]uintptr, fd)
	for i := range files {
		files[i] = uintptr(i)
	}
	command, err := syscall.ForkExec(path, argv, &syscall.ProcAttr{Env: os.Environ(), Files: files, Sys: adoptOrphans()})
	if err != nil {
		errno := syscall.EINVAL
		if e, ok := err.(syscall.Errno); ok { //nolint:errorlint // ForkExec wraps nothing
			errno = e
		}
		report(int(errno))
		return
	}
	for i := range files {
		syscall.Close(i) // so that the command alone holds its pipes open
	}
	report(0)
	stopCommand := make(chan struct{}, 1)
	go func() {
		obey(lifeline, stopCommand)
		stop <- syscall.SIGHUP
	}()

	for ending := false; ; {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		switch {
		case err == syscall.ECHILD: //nolint:errorlint // nor does Wait4
			awaitStrays(stop)
			return
		case pid == command:
			report(ExitCode(status))
			command = -2 // its ID may be used again
		case pid == 0:
			// Each death hands the next generation to the reaper.
			if ending {
				killChildren()
			}
			select {
			case <-died:
			case <-stopCommand:
				if command > 0 {
					_ = syscall.Kill(-command, syscall.SIGKILL)
					_ = syscall.Kill(command, syscall.SIGKILL)
				}
			case <-stop:
				ending = true
			}
		}
	}
}

// obey reads the lifeline's requests until it closes.
func obey(lifeline *os.File, stopCommand chan<- struct{}) {
	request := make([]byte, 1)
	for {
		if _, err := lifeline.Read(request); err != nil {
			return
		}
		if request[0] == releaseRequest {
			syscall.Exit(0)
		}
		select {
		case stopCommand <- struct{}{}:
		default: // it has been asked already
		}
	}
}

// ExitCode reads a status as a shell does.
func ExitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}
