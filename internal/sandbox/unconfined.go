package sandbox

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"

	"github.com/interpose/interpose/internal/proc"
)

// unconfined runs commands as they are, with a private home and few variables.
type unconfined struct {
	spec   Spec
	server *endpoint
}

func openUnconfined(spec Spec) (Box, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	return &unconfined{spec, newEndpoint(listener)}, nil
}

func (b *unconfined) Inside() Inside {
	url := "http://" + b.server.listener.Addr().String()
	return Inside{URL: url, Workspace: b.spec.Workspace, Home: Home(b.spec.Dir), Program: b.spec.Program}
}

func (b *unconfined) Serve(h http.Handler) { b.server.serve(h) }
func (b *unconfined) Close()               { b.server.close() }

func (b *unconfined) Run(ctx context.Context, c Command) (Result, error) {
	output := proc.NewOutput(outputLimit)
	cmd := exec.Command(c.Args[0], c.Args[1:]...)
	cmd.Dir = b.spec.Workspace
	cmd.Env = append(proc.Env("HOME="+Home(b.spec.Dir), "TMPDIR="+filepath.Join(b.spec.Dir, "tmp")), c.Env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(c.Stdin), output, output
	code, err := proc.Run(ctx, cmd)
	if err != nil && ctx.Err() == nil && !errors.Is(err, proc.ErrLost) {
		err = StartError(err.Error())
	}
	return Result{code, output.String()}, err
}
