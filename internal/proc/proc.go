// Package proc runs commands that cannot leave anything behind.
//
// Each command runs under a reaper: a second copy of this program, which adopts
// every orphan of the command and holds one end of a socket, the lifeline. When
// the other end closes, on request or because this process died, the reaper
// kills the whole tree. It signals only its own unreaped children and their
// groups, whose IDs the kernel cannot have given to anyone else.
//
// Only Linux lets a process adopt orphans. Elsewhere the tree is the command's
// process group, which a process can leave. On any system a command of the same
// user can kill its reaper; only a sandbox prevents that.
package proc

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// ErrLost means that the reaper was killed, so the command's fate is unknown.
var ErrLost = errors.New("the process's supervisor was killed")

// ErrEnded means that [Process.End] stopped the command before it exited.
var ErrEnded = errors.New("the process was ended")

// Process is a command and all its descendants.
type Process struct {
	lifeline *os.File
	exited   chan struct{}
	gone     chan struct{}
	code     int
	err      error
}

// Start starts cmd in a session of its own, out of reach of the terminal's
// Ctrl-C. It takes cmd over: make it with [exec.Command], and afterwards use
// only the Process, whose End must be called. A nil cmd.Env stands for [Env],
// not for all of this process's variables.
//
// The pipes of cmd.StdoutPipe and its kin close when the tree is gone, read or
// not. To read to the very end, pass a writer or an [os.Pipe].
func Start(cmd *exec.Cmd) (*Process, error) {
	if cmd.Err != nil {
		return nil, cmd.Err
	}
	self, err := executable()
	if err != nil {
		return nil, err
	}
	ours, theirs, err := SocketPair()
	if err != nil {
		return nil, err
	}
	path := cmd.Path
	cmd.Args = append([]string{reaperName, strconv.Itoa(3 + len(cmd.ExtraFiles)), path}, cmd.Args...)
	cmd.Path = self
	cmd.ExtraFiles = append(slices.Clip(cmd.ExtraFiles), theirs)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.WaitDelay = 5 * time.Second // for a pipe that was handed out of the tree
	if cmd.Env == nil {
		cmd.Env = Env()
	}
	err = cmd.Start()
	theirs.Close()
	if err != nil {
		ours.Close()
		if cause, ok := errors.AsType[*os.PathError](err); ok && cause.Path == self {
			cause.Path = path
		}
		return nil, err
	}

	p := &Process{lifeline: ours, exited: make(chan struct{}), gone: make(chan struct{})}
	reports := bufio.NewReader(ours)
	errno, err := readReport(reports)
	if err == nil && errno != 0 {
		err = syscall.Errno(errno)
	}
	go func() {
		p.code, p.err = readReport(reports)
		close(p.exited)
		_ = cmd.Wait() // the reaper's own status adds nothing to its reports
		close(p.gone)
	}()
	if err != nil {
		p.End()
		return nil, fmt.Errorf("start %s: %w", path, err)
	}
	return p, nil
}

// readReport reads one of the reaper's two numbers: the errno of the start,
// and then the exit code.
func readReport(r *bufio.Reader) (int, error) {
	line, err := r.ReadString('\n')
	switch {
	case errors.Is(err, os.ErrClosed):
		return -1, ErrEnded
	case err != nil:
		return -1, ErrLost
	}
	return strconv.Atoi(strings.TrimSpace(line))
}

// Exited is closed when the command itself has exited. What it started in the
// background lives on until End.
func (p *Process) Exited() <-chan struct{} { return p.exited }

// Wait waits for Exited and returns the exit code, which is 128 plus the
// signal's number after a signal. The error is [ErrEnded] or [ErrLost].
func (p *Process) Wait() (int, error) {
	<-p.exited
	return p.code, p.err
}

// End kills what is left of the tree, and returns when all of it is dead and
// its output is copied. It may be called repeatedly and concurrently.
func (p *Process) End() {
	p.lifeline.Close()
	<-p.gone
}

// Stop kills the command and its process group, and spares what has left that group.
func (p *Process) Stop() {
	_, _ = p.lifeline.Write([]byte{stopRequest}) // fails if nothing is left to stop
	<-p.exited
}

// Release is End for a command that has exited, but it spares what the command left
// running. That passes to whoever would adopt this process's orphans: an outer reaper,
// or a sandbox's init. Where nobody can, it lives as long as this process.
func (p *Process) Release() {
	if !canAdopt {
		unadopted.Store(p, true)
		return
	}
	_, _ = p.lifeline.Write([]byte{releaseRequest}) // fails if nothing is left to spare
	p.End()
}

// unadopted keeps the lifelines of released processes from being collected.
var unadopted sync.Map

// Run runs cmd until it exits or ctx is done, ends its tree, and returns its
// exit code. An exit code other than 0 is not an error.
func Run(ctx context.Context, cmd *exec.Cmd) (int, error) {
	if ctx.Err() != nil {
		return -1, context.Cause(ctx)
	}
	p, err := Start(cmd)
	if err != nil {
		return -1, err
	}
	defer p.End()
	select {
	case <-p.Exited():
		return p.Wait()
	case <-ctx.Done():
		return -1, context.Cause(ctx)
	}
}

// SocketPair returns two connected sockets that no child inherits by accident.
// Closing the first interrupts a read of it.
func SocketPair() (ours, theirs *os.File, err error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	syscall.CloseOnExec(fds[0])
	syscall.CloseOnExec(fds[1])
	_ = syscall.SetNonblock(fds[0], true) // cannot fail on a new socket
	return os.NewFile(uintptr(fds[0]), "lifeline"), os.NewFile(uintptr(fds[1]), "lifeline"), nil
}
