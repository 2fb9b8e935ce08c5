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
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/proc"
)

const (
	// startLimit is long because hundreds of containers may start at once.
	startLimit = 5 * time.Minute
	// stopLimit is how long the init has to obey before the box is killed from outside.
	stopLimit = 30 * time.Second
)

// confined is the host's side of a box that has an init.
type confined struct {
	lease   *Lease
	machine Machine
	inside  Inside
	server  *endpoint
	control *yamux.Session
	output  *proc.Output // of the launcher and the init
	undo    []func()
	closing sync.Once
}

func (l *Lease) openConfined(ctx context.Context, spec plan) (Box, error) {
	b := &confined{lease: l, machine: spec.Machine, output: proc.NewOutput(messageLimit)}
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	online := l.AllowsAny() && !spec.Offline
	err := b.start(ctx, spec, online)
	if err == nil {
		err = b.setUp(ctx, spec, online)
	}
	if err != nil {
		b.Close()
		return nil, fmt.Errorf("start %s sandbox: %w", l.Kind, err)
	}
	return b, nil
}

// start launches the init, and serves its ports.
func (b *confined) start(ctx context.Context, spec plan, online bool) error {
	started, err := b.lease.launcher.launch(ctx, spec, b.output)
	if err != nil {
		return err
	}
	b.control, _ = yamux.Client(started, multiplexing()) // fails only for bad settings
	ports := map[byte]*port{serverPort: newPort()}
	b.server = newEndpoint(ports[serverPort])
	b.undo = append(b.undo, b.server.close)
	if online {
		ports[proxyPort] = newPort()
		proxy := newEndpoint(ports[proxyPort])
		proxy.serve(b.lease.allow.within(spec.Reach))
		b.undo = append(b.undo, proxy.close)
	}
	b.undo = append(b.undo, started.end) // at which the init exits, and the kernel kills the rest
	go dispatch(b.control, ports)
	return nil
}

// setUp tells the init what holds for the whole box, and joins it to its network.
func (b *confined) setUp(ctx context.Context, spec plan, online bool) error {
	a, err := b.ask(ctx, order{Setup: spec.setup(online)}, nil)
	if err != nil {
		return err
	}
	config := spec.Found.Config
	b.inside = Inside{
		URL: a.Server, Workspace: spec.Workdir, Dir: spec.StartDir, Home: spec.Home, Program: programPath, AgentRoot: spec.shippedTo,
		Image: Image{Entrypoint: config.Entrypoint, Command: config.Cmd, Healthcheck: spec.Found.healthcheck()},
	}
	if spec.Ordinary {
		b.inside.AgentRoot = hostDir + spec.shippedTo
	}
	if spec.Bare {
		b.inside.Program = spec.Program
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
		Dir: p.StartDir, Online: online, Home: p.Home, Temp: p.Temp, Ordinary: p.Ordinary,
		Limits: p.limits(), OwnUsers: p.OwnUsers, InCgroup: p.InCgroup,
		Secludes: p.Secludes, SecludedFolders: p.SecludedFolders,
	}
	for _, volume := range p.Volumes {
		if !volume.ReadOnly {
			s.Writable = append(s.Writable, volume.Target)
		}
	}
	s.LocalHosts = append(slices.Sorted(maps.Keys(p.Hosts)), cmp.Or(p.Hostname, hostname))
	s.LocalHosts = append(s.LocalHosts, slices.Sorted(maps.Values(p.Hosts))...)
	if !p.Ordinary {
		if p.Secludes && p.HostUser != "" { // the init is then root in a container
			s.User = p.HostUser
			s.HandBack, s.Owner = []string{secludedDir}, p.HostUser
		}
		return s
	}
	s.User, s.Home, s.Folders = p.Found.Config.User, "", p.Folders
	for _, pair := range p.Found.Config.Env {
		if home, ok := strings.CutPrefix(pair, "HOME="); ok {
			s.Home = home
		}
	}
	s.Owner = p.HostUser
	if !p.KeepOwners {
		s.HandBack = s.Writable
	}
	return s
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
	b.lease.note(a.Strain, b.machine)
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
	if err := b.lease.Lost(); err != nil {
		return err
	}
	said := b.output.String()
	if unloadable(said) {
		said += "\nThis interpose binary needs a C library that the image lacks: build it with 'make build' or 'pip install'."
	}
	return errors.New(withOutput("the sandbox died", said))
}

// unloadable recognises the loader's complaints about the init.
func unloadable(output string) bool {
	return strings.Contains(output, initPath) && (strings.Contains(output, "GLIBC_") || strings.Contains(strings.ToLower(output), "no such file"))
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

// TrackerOf returns the tracker in a box's init, or nil if the box has none.
func TrackerOf(box Box) files.Tracker {
	b, ok := box.(*confined)
	if !ok {
		return nil
	}
	return func(ctx context.Context, o files.Order) (files.Report, error) {
		a, err := b.ask(ctx, order{Track: &o}, nil)
		return a.Files, err
	}
}

func (b *confined) Close() {
	b.closing.Do(func() {
		for _, undo := range slices.Backward(b.undo) {
			undo()
		}
	})
}
