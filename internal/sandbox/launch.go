package sandbox

import (
	"context"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/internal/program"
)

// launcher is a way to start an init, which is all that differs between the kinds of sandbox.
type launcher interface {
	// resolve completes a spec with what the kind itself adds.
	resolve(context.Context, Spec) (plan, error)
	// launch starts the init of a plan. What it prints, other than its stream, goes to output.
	launch(ctx context.Context, spec plan, output io.Writer) (link, error)
}

// link is the byte stream to a process, which is that one's standard input and output.
type link struct {
	net.Conn
	// end closes the stream, at which the process is to exit, and returns when it is gone.
	end func()
}

// local launches boxes on this machine: it does what all kinds need, and then calls the kind's own launcher.
type local struct {
	kind           launcher
	mounts, hidden []string
	// init is the path of the program to run as the init, if not this one.
	init string
}

func (l local) resolve(ctx context.Context, spec Spec) (plan, error) {
	spec.Mounts = slices.Concat(l.mounts, spec.Mounts, spec.AgentMounts)
	spec.Hidden = slices.Concat(l.hidden, spec.Hidden)
	resolved, err := l.kind.resolve(ctx, spec)
	if err == nil && !resolved.Bare {
		resolved.addVolumes()
	}
	return resolved, err
}

func (l local) launch(ctx context.Context, spec plan, output io.Writer) (link, error) {
	if err := os.MkdirAll(spec.Dir, 0o700); err != nil {
		return link{}, err
	}
	for _, volume := range spec.Volumes {
		_ = os.MkdirAll(volume.Source, 0o755) // it may be a file; if it is missing, the launch says so
	}
	if l.init != "" {
		spec.init = l.init
		return l.kind.launch(ctx, spec, output)
	}
	self, err := program.Self()
	if err != nil {
		return link{}, err
	}
	var release func()
	spec.init, release, err = self.Hold()
	if err != nil {
		return link{}, err
	}
	started, err := l.kind.launch(ctx, spec, output)
	if err != nil {
		release()
		return link{}, err
	}
	return started.then(release), nil
}

// then returns a link that also calls f when it has ended.
func (l link) then(f func()) link {
	return link{l.Conn, func() {
		l.end()
		f()
	}}
}

// startLinked starts cmd in a session of its own, which is killed if it outlasts its stream by
// patience. It needs no other supervisor: if this process dies, the stream ends too.
func startLinked(cmd *exec.Cmd, output io.Writer, patience time.Duration) (link, error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return link{}, err
	}
	defer theirs.Close()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = theirs, theirs, output
	cmd.SysProcAttr, cmd.WaitDelay = &syscall.SysProcAttr{Setsid: true}, time.Second
	if err := cmd.Start(); err != nil {
		ours.Close()
		return link{}, err
	}
	exited := make(chan struct{})
	go func() {
		_ = cmd.Wait() // what it printed says more
		close(exited)
		ours.Close() // a helper that it left may hold the other end
	}()
	return link{ours, func() {
		ours.Close()
		select {
		case <-exited:
		case <-time.After(patience):
			_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
			<-exited
		}
	}}, nil
}

func socketPair() (ours net.Conn, theirs *os.File, err error) {
	file, theirs, err := proc.SocketPair()
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	ours, err = net.FileConn(file)
	if err != nil {
		theirs.Close()
	}
	return ours, theirs, err
}
