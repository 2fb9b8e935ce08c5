package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/internal/program"
)

// launcher is what differs between the confining kinds.
type launcher interface {
	// resolve completes a spec with what the kind itself adds.
	resolve(context.Context, *Spec) error
	// launch starts initPath as process 1 among these mounts. The function end
	// kills what is left of it, and returns when it is gone.
	launch(spec Spec, mounts []mount, output io.Writer) (exited <-chan struct{}, end func(), err error)
}

// The sockets in socketDir.
const (
	controlSocket = "control"
	serverSocket  = "server"
	proxySocket   = "proxy"
)

// What crosses the control socket, as JSON. The init sends a hello, and then an
// answer to each order that has a command. An order without one stops the last.
type (
	hello struct{ Server, Proxy string }
	order struct {
		Command *Command
		Dir     string
	}
	answer struct {
		Result
		StartError StartError
	}
)

const (
	// startLimit is long because hundreds of containers may start at once.
	startLimit = 5 * time.Minute
	// stopLimit is how long the init has to obey before the box is killed from outside.
	stopLimit = 30 * time.Second
)

// confined is the host's side of a box that has an init.
type confined struct {
	inside  Inside
	env     []string
	server  *endpoint
	control net.Conn
	answers *json.Decoder
	output  *proc.Output // of the launcher and the init
	undo    []func()
}

func (p *Provider) openConfined(ctx context.Context, spec Spec) (Box, error) {
	b := &confined{output: proc.NewOutput(outputLimit)}
	if err := b.start(ctx, p, spec); err != nil {
		b.Close()
		return nil, errors.New(withOutput(fmt.Sprintf("start %s sandbox: %v", p.Kind, err), b.output.String()))
	}
	return b, nil
}

func (b *confined) start(ctx context.Context, p *Provider, spec Spec) error {
	running, err := program.Self()
	if err != nil {
		return err
	}
	self, release, err := running.Hold()
	if err != nil {
		return err
	}
	b.undo = append(b.undo, release)
	sockets := filepath.Join(spec.Dir, "sockets")
	if err := os.MkdirAll(sockets, 0o700); err != nil {
		return err
	}
	if b.server, err = b.endpoint(sockets, serverSocket); err != nil {
		return err
	}
	online := len(p.allow) > 0 && !spec.Offline
	if online {
		proxy, err := b.endpoint(sockets, proxySocket)
		if err != nil {
			return err
		}
		proxy.serve(p.allow)
	}

	// Only the first connection is accepted, and the init makes it before any
	// command runs, so a command cannot speak for the init.
	listener, err := listenUnix(sockets, controlSocket)
	if err != nil {
		return err
	}
	defer listener.Close()
	exited, end, err := p.launcher.launch(spec, mounts(spec, self), b.output)
	if err != nil {
		return err
	}
	b.undo = append(b.undo, end)
	alive, died := context.WithCancel(context.Background())
	go func() {
		<-exited
		died()
	}()
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	defer context.AfterFunc(alive, func() { listener.Close() })()
	if b.control, err = listener.Accept(); err != nil {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return errors.New("it exited at once")
	}
	context.AfterFunc(alive, func() { b.control.Close() })
	b.undo = append(b.undo, func() {
		b.control.Close() // at which the init exits, and the kernel kills the rest
		select {
		case <-exited:
		case <-time.After(stopLimit):
		}
	})

	var h hello
	b.answers = json.NewDecoder(b.control)
	if err := b.answers.Decode(&h); err != nil {
		return err
	}
	b.inside = Inside{URL: h.Server, Workspace: spec.Workdir, Home: homeDir, Program: programPath}
	b.env = []string{"HOME=" + homeDir, "TMPDIR=/tmp"}
	if online {
		for _, name := range []string{"http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"} {
			b.env = append(b.env, name+"="+h.Proxy)
		}
		b.env = append(b.env, "no_proxy=localhost,127.0.0.1", "NO_PROXY=localhost,127.0.0.1")
	}
	return nil
}

func (b *confined) endpoint(dir, name string) (*endpoint, error) {
	listener, err := listenUnix(dir, name)
	if err != nil {
		return nil, err
	}
	e := newEndpoint(listener)
	b.undo = append(b.undo, e.close)
	return e, nil
}

func (b *confined) Inside() Inside       { return b.inside }
func (b *confined) Serve(h http.Handler) { b.server.serve(h) }

func (b *confined) Run(ctx context.Context, c Command) (Result, error) {
	if ctx.Err() != nil {
		return Result{}, context.Cause(ctx)
	}
	c.Env = append(b.env[:len(b.env):len(b.env)], c.Env...)
	orders := json.NewEncoder(b.control)
	var a answer
	answered := make(chan error, 1)
	err := orders.Encode(order{Command: &c, Dir: b.inside.Workspace})
	if err == nil {
		go func() { answered <- b.answers.Decode(&a) }()
		select {
		case err = <-answered:
		case <-ctx.Done():
			_ = orders.Encode(order{}) // a broken socket shows in the answer
			overdue := time.AfterFunc(stopLimit, func() { b.control.Close() })
			err = <-answered
			overdue.Stop()
		}
	}
	switch {
	case err != nil:
		b.Close()
		return Result{}, errors.New(withOutput("the sandbox died", b.output.String()))
	case ctx.Err() != nil:
		return a.Result, context.Cause(ctx)
	case a.StartError != "":
		return a.Result, a.StartError
	}
	return a.Result, nil
}

func (b *confined) Close() {
	for ; len(b.undo) > 0; b.undo = b.undo[:len(b.undo)-1] {
		b.undo[len(b.undo)-1]()
	}
}
