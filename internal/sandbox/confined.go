package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/internal/program"
)

// launcher is what differs between the confining kinds.
type launcher interface {
	// resolve completes a spec with what the kind itself adds.
	resolve(context.Context, Spec) (plan, error)
	// launch starts initPath as process 1 among these mounts. The function end
	// kills what is left of it, and returns when it is gone.
	launch(spec plan, mounts []mount, output io.Writer) (exited <-chan struct{}, end func(), err error)
}

// The sockets in socketDir.
const (
	controlSocket = "control"
	serverSocket  = "server"
	proxySocket   = "proxy"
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
	server  *endpoint
	control *yamux.Session
	output  *proc.Output // of the launcher and the init
	undo    []func()
	closing sync.Once
}

func (p *Provider) openConfined(ctx context.Context, spec plan) (Box, error) {
	b := &confined{output: proc.NewOutput(messageLimit)}
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	err := b.start(ctx, p, spec)
	if err == nil {
		err = b.setUp(ctx, spec, p.online(spec))
	}
	if err != nil {
		b.Close()
		return nil, errors.New(withOutput(fmt.Sprintf("start %s sandbox: %v", p.Kind, err), b.output.String()))
	}
	return b, nil
}

func (p *Provider) online(spec plan) bool { return p.AllowsAny() && !spec.Offline }

// start launches the init, and returns once it has connected.
func (b *confined) start(ctx context.Context, p *Provider, spec plan) error {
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
	for _, volume := range spec.Volumes {
		_ = os.MkdirAll(volume.Source, 0o755) // it may be a file; if it is missing, the launch says so
	}
	if b.server, err = b.endpoint(sockets, serverSocket); err != nil {
		return err
	}
	if p.online(spec) {
		proxy, err := b.endpoint(sockets, proxySocket)
		if err != nil {
			return err
		}
		proxy.serve(p.allow.within(spec.Reach))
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
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	defer context.AfterFunc(alive, func() { listener.Close() })()
	conn, err := listener.Accept()
	if err != nil {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return errors.New("it exited at once")
	}
	context.AfterFunc(alive, func() { conn.Close() })
	b.undo = append(b.undo, func() {
		conn.Close() // at which the init exits, and the kernel kills the rest
		select {
		case <-exited:
		case <-time.After(stopLimit):
		}
	})
	b.control, err = yamux.Client(conn, multiplexing())
	return err
}

// setUp tells the init what holds for the whole box, and joins it to its network.
func (b *confined) setUp(ctx context.Context, spec plan, online bool) error {
	a, err := b.ask(ctx, order{Setup: spec.setup(online)}, nil)
	if err != nil {
		return err
	}
	config := spec.image.Config
	b.inside = Inside{
		URL: a.Server, Workspace: spec.Workdir, Dir: spec.startDir, Home: homeDir, Program: programPath,
		Image: Image{Entrypoint: config.Entrypoint, Command: config.Cmd, Healthcheck: spec.image.healthcheck()},
	}
	if spec.Ordinary {
		b.inside.AgentRoot = hostDir
	}
	if spec.Peer == nil {
		return nil
	}
	s, err := b.open(order{Join: netip.PrefixFrom(spec.Peer.Address, subnetBits)})
	if err != nil {
		return err
	}
	if err := s.receive(&a); err != nil {
		return err
	}
	if a.Error != "" {
		return fmt.Errorf("join the other services through %s: %s", tunDevice, a.Error)
	}
	go spec.Peer.connect(s)
	return nil
}

func (p plan) setup(online bool) *setup {
	s := &setup{
		Dir: p.startDir, Online: online, Home: homeDir, Ordinary: p.Ordinary,
		Secludes: p.Secludes, SecludedFolders: p.SecludedFolders,
	}
	s.LocalHosts = append(slices.Sorted(maps.Keys(p.Hosts)), cmp.Or(p.Hostname, hostname))
	s.LocalHosts = append(s.LocalHosts, slices.Sorted(maps.Values(p.Hosts))...)
	if !p.Ordinary {
		if p.Secludes { // the init is then root in a container
			s.User = p.hostUser
			s.HandBack, s.Owner = []string{secludedDir}, p.hostUser
		}
		return s
	}
	s.User, s.Home, s.Folders = p.image.Config.User, "", p.Folders
	for _, pair := range p.image.Config.Env {
		if home, ok := strings.CutPrefix(pair, "HOME="); ok {
			s.Home = home
		}
	}
	s.Owner = p.hostUser
	for _, volume := range p.Volumes {
		if !volume.ReadOnly && !p.keepOwners {
			s.HandBack = append(s.HandBack, volume.Target)
		}
	}
	return s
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

func (b *confined) open(o order) (stream, error) {
	conn, err := b.control.Open()
	if err != nil {
		return stream{}, err
	}
	s := newStream(conn)
	return s, s.send(o)
}

// ask gives the init an order, runs transfer on its stream unless that is nil, and returns the
// answer. When ctx ends, the order is taken back. An init that does not answer even then is cut off.
func (b *confined) ask(ctx context.Context, o order, transfer func(stream) error) (answer, error) {
	if ctx.Err() != nil {
		return answer{}, context.Cause(ctx)
	}
	s, err := b.open(o)
	if err != nil {
		return answer{}, b.died()
	}
	defer s.Close()
	over := make(chan struct{})
	defer close(over)
	defer context.AfterFunc(ctx, func() {
		s.Close()
		select {
		case <-over:
		case <-time.After(stopLimit):
			b.control.Close()
		}
	})()

	var a answer
	if transfer != nil {
		err = transfer(s)
	}
	if err == nil {
		err = s.receive(&a)
	}
	switch {
	case err != nil && b.control.IsClosed():
		return a, b.died()
	case ctx.Err() != nil:
		return a, context.Cause(ctx)
	case err != nil && transfer == nil:
		return a, b.died()
	case err != nil:
		return a, err
	case a.Error != "" && o.Run != nil:
		return a, StartError(a.Error)
	case a.Error != "":
		return a, errors.New(a.Error)
	}
	return a, nil
}

func (b *confined) died() error {
	b.Close()
	return errors.New(withOutput("the sandbox died", b.output.String()))
}

func (b *confined) Inside() Inside       { return b.inside }
func (b *confined) Serve(h http.Handler) { b.server.serve(h) }

func (b *confined) Run(ctx context.Context, c Command) (Result, error) {
	a, err := b.ask(ctx, order{Run: &c}, nil)
	return a.Result, err
}

func (b *confined) Kill() error {
	ctx, cancel := context.WithTimeout(context.Background(), stopLimit)
	defer cancel()
	_, err := b.ask(ctx, order{Kill: true}, nil)
	return err
}

func (b *confined) Put(ctx context.Context, to Upload, archive io.Reader) error {
	_, err := b.ask(ctx, order{Put: &to}, func(s stream) error {
		return s.sendArchive(func(w io.Writer) error {
			_, err := io.Copy(w, archive)
			return err
		})
	})
	return err
}

func (b *confined) Get(ctx context.Context, from Place, archive io.Writer) error {
	_, err := b.ask(ctx, order{Get: &from}, func(s stream) error {
		_, err := io.Copy(archive, s.archive())
		return err
	})
	return err
}

func (b *confined) Await(ctx context.Context, address string) error {
	_, err := b.ask(ctx, order{Await: address}, nil)
	return err
}

func (b *confined) Close() {
	b.closing.Do(func() {
		for _, undo := range slices.Backward(b.undo) {
			undo()
		}
	})
}
