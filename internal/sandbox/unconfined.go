package sandbox

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"

	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/internal/workspace"
)

// unconfined runs commands as they are, with a private home and few variables.
type unconfined struct {
	inside Inside
	temp   string
	server *endpoint

	mu      sync.Mutex
	started []*proc.Process

	// No limit holds here, but a neighbour that fills the disk is still noticed.
	lease   *Lease
	looking sync.Mutex
	disk    gauge
}

func (l *Lease) openUnconfined(spec Spec) (Box, error) {
	home, temp := filepath.Join(spec.Dir, "home"), filepath.Join(spec.Dir, "tmp")
	if err := errors.Join(os.MkdirAll(home, 0o700), os.MkdirAll(temp, 0o700)); err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	inside := Inside{URL: "http://" + listener.Addr().String(), Workspace: spec.Workspace, Dir: spec.Workspace, Home: home, Program: spec.Program}
	b := &unconfined{inside: inside, temp: temp, server: newEndpoint(listener), lease: l}
	b.disk = gauge{folders: []string{spec.Dir, spec.Workspace}, disks: []string{spec.Dir}}
	b.disk.reset()
	return b, nil
}

func (b *unconfined) Inside() Inside { return b.inside }

func (b *unconfined) Serve(h http.Handler) {
	b.server.serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		b.lookAtDisk()
		h.ServeHTTP(w, r)
	}))
}

func (b *unconfined) lookAtDisk() {
	b.looking.Lock()
	defer b.looking.Unlock()
	b.disk.look(NoLimit, false)
	switch {
	case !b.disk.last.full:
	case b.disk.filledByBox():
		b.lease.note(strain{Met: []string{Disk}}, Machine{DiskBytes: NoLimit})
	default:
		b.lease.note(strain{Starved: Disk}, Machine{})
	}
}

func (b *unconfined) Run(ctx context.Context, c Command) (Result, error) {
	if ctx.Err() != nil {
		return Result{}, context.Cause(ctx)
	}
	printed, err := proc.NewCapture(OutputLimit)
	if err != nil {
		return Result{}, err
	}
	code, err := b.run(ctx, c, printed.Writer)
	if !c.Linger {
		_ = b.Kill() // it cannot fail
	}
	return Result{Code: code, Output: printed.Finish(proc.Discard)}, err
}

func (b *unconfined) run(ctx context.Context, c Command, output *os.File) (int, error) {
	_ = workspace.Enter(b.inside.Dir) // if this matters, the start says so
	cmd := exec.Command(c.Args[0], c.Args[1:]...)
	cmd.Dir = b.inside.Dir
	cmd.Env = append(proc.Env("HOME="+b.inside.Home, "TMPDIR="+b.temp), c.Env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(c.Stdin), output, output
	p, err := proc.Start(cmd)
	output.Close()
	if errors.Is(err, proc.ErrLost) {
		return -1, err
	}
	if err != nil {
		return -1, StartError(err.Error())
	}
	b.mu.Lock()
	b.started = append(b.started, p)
	b.mu.Unlock()
	defer b.lookAtDisk()
	for looks := time.Tick(lookInterval); ; {
		select {
		case <-looks:
			b.lookAtDisk()
		case <-p.Exited():
			return p.Wait()
		case <-ctx.Done():
			p.Stop()
			return -1, context.Cause(ctx)
		}
	}
}

func (b *unconfined) Kill() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, p := range b.started {
		p.End()
	}
	b.started = nil
	return nil
}

func (b *unconfined) Put(_ context.Context, to Upload, archive io.Reader) error {
	return workspace.Unpack(archive, to.Path, workspace.Unpacking{Replace: to.Replace})
}

func (b *unconfined) Get(_ context.Context, from Place, archive io.Writer) error {
	return workspace.Pack(archive, from.Path)
}

func (b *unconfined) Await(ctx context.Context, address string) error { return await(ctx, address) }

func (b *unconfined) Close() {
	_ = b.Kill() // it cannot fail
	b.server.close()
}
