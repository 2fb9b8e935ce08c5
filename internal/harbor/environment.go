package harbor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/interpose/interpose/internal/compose"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/internal/workspace"
)

// environment is the open containers of a [tasks.Environment].
type environment struct {
	// services begins with the main one.
	services []*service
	// network is what the task lets itself reach at present.
	network atomic.Pointer[tasks.Network]

	// stop ends the restarts of the services' own commands, which running waits for.
	stop    context.CancelFunc
	running sync.WaitGroup
}

func (e *environment) main() *service { return e.services[0] }

func (e *environment) service(name string) *service {
	return e.services[slices.IndexFunc(e.services, func(s *service) bool { return s.Name == name })]
}

// open makes a box for each service, and runs nothing in them. mainSpec is what the main one
// starts from. networks lists all that will hold in turn, beginning with the first.
func (e *environment) open(ctx context.Context, t *Trial, described tasks.Environment, mainSpec sandbox.Spec, networks []tasks.Network) error {
	e.network.Store(&networks[0])
	online := slices.ContainsFunc(networks, func(n tasks.Network) bool { return n.Mode != tasks.NoNetwork })
	peers := join(described.Services)
	volumes := volumes{dir: filepath.Join(mainSpec.Dir, "volumes"), places: map[compose.Volume]string{}}
	for i, s := range described.Services {
		spec := sandbox.Spec{Hidden: mainSpec.Hidden}
		if i == 0 {
			spec = mainSpec
		}
		spec.Dir = filepath.Join(mainSpec.Dir, fmt.Sprint("service-", i))
		spec.Machine, spec.Ordinary, spec.Workdir = s.Machine, true, s.Workdir
		spec.Folders = slices.Concat(spec.Folders, s.Folders)
		spec.Offline = s.Offline || !online
		spec.Reach = func(host string) bool { return e.network.Load().Allows(host) }
		spec.Hostname, spec.Peer, spec.Hosts = s.Hostname, peers[s.Name], hostsOf(s, described.Services, peers)
		var err error
		if spec.Volumes, err = volumes.of(s); err != nil {
			return err
		}
		box, err := t.Boxes.Open(ctx, spec)
		if err != nil {
			return about(s, err)
		}
		e.services = append(e.services, &service{Service: s, box: box})
	}
	return nil
}

// about says which service an error is of, unless it is the main one.
func about(s compose.Service, err error) error {
	if err == nil || s.Name == tasks.MainService {
		return err
	}
	return fmt.Errorf("service %s: %w", s.Name, err)
}

// join returns each service's place in a new network. A single service needs none.
func join(services []compose.Service) map[string]*sandbox.Peer {
	peers := map[string]*sandbox.Peer{}
	if len(services) == 1 {
		return peers
	}
	var network sandbox.Network
	for _, s := range services {
		peers[s.Name] = network.Add(s.Networks)
	}
	return peers
}

// hostsOf returns the address of each name that a service knows.
func hostsOf(s compose.Service, all []compose.Service, peers map[string]*sandbox.Peer) map[string]string {
	hosts := map[string]string{}
	for _, other := range all {
		if peer := peers[other.Name]; peer != nil && peer.Reaches(peers[s.Name]) {
			for _, name := range append([]string{other.Name}, other.Aliases...) {
				hosts[name] = peer.Address.String()
			}
		}
	}
	maps.Copy(hosts, s.Hosts)
	return hosts
}

// volumes gives each of a compose file's volumes a place in dir, so that the task's own folder never changes.
type volumes struct {
	dir    string
	places map[compose.Volume]string
}

func (v volumes) of(s compose.Service) ([]sandbox.Volume, error) {
	var list []sandbox.Volume
	for _, volume := range s.Volumes {
		source := compose.Volume{Name: volume.Name, Path: volume.Path}
		place, made := v.places[source]
		if !made {
			place = filepath.Join(v.dir, fmt.Sprint(len(v.places)))
			v.places[source] = place
		}
		if !made && volume.Path != "" {
			if err := copyOnHost(volume.Path, place); err != nil {
				return nil, err
			}
		}
		// As with an engine, a named volume that is still empty gets what the image has there.
		entries, _ := os.ReadDir(place)
		seed := volume.Name != "" && len(entries) == 0
		list = append(list, sandbox.Volume{Source: place, Target: volume.Target, ReadOnly: volume.ReadOnly, Seed: seed})
	}
	return list, nil
}

func copyOnHost(from, to string) error {
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(workspace.Pack(w, from)) }()
	return workspace.Unpack(r, to, workspace.Unpacking{})
}

// start runs each service's own command, in the order of their needs, and returns when all are ready.
func (e *environment) start(ctx context.Context, described tasks.Environment) error {
	alive, stop := context.WithCancel(context.WithoutCancel(ctx))
	e.stop = stop
	for _, s := range e.services {
		if err := e.launch(ctx, alive, s); err != nil {
			return err
		}
	}
	unsure := false
	for _, s := range e.services {
		sure, err := s.ready(ctx)
		if err != nil {
			return e.giveUpOn(s, err)
		}
		unsure = unsure || !sure
	}
	if unsure {
		settle(ctx)
	}
	for _, s := range e.services {
		if err := s.failure(); err != nil {
			return about(s.Service, err)
		}
	}
	if described.Files == "" {
		return nil
	}
	box := e.main().box
	return upload(ctx, box, sandbox.Upload{Place: sandbox.Place{Path: box.Inside().Dir}}, folder{path: described.Files})
}

// launch starts a service, unless that has been done, after those that it needs. It runs until alive ends.
func (e *environment) launch(ctx, alive context.Context, s *service) error {
	if s.exited != nil {
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(s.Needs)) {
		needed := e.service(name)
		if err := e.launch(ctx, alive, needed); err != nil {
			return err
		}
		if err := needed.reach(ctx, s.Needs[name]); err != nil {
			return e.giveUpOn(needed, err)
		}
	}
	s.exited = make(chan struct{})
	e.running.Go(func() { s.keepRunning(alive) })
	return nil
}

// giveUpOn stops all services, and adds to the error of the one that is not ready what that has printed.
func (e *environment) giveUpOn(s *service, err error) error {
	wasRunning := s.failure() == nil
	e.stop()
	e.running.Wait()
	if printed := strings.TrimSpace(s.printed); wasRunning && printed != "" {
		err = fmt.Errorf("%w; its own command printed: %s", err, printed)
	}
	return about(s.Service, err)
}

// check returns the fault of a service whose sandbox has died. Tests would blame the agent for that.
func (e *environment) check(ctx context.Context) error {
	for _, s := range e.services[1:] {
		if err := s.box.Put(ctx, sandbox.Upload{}, bytes.NewReader(nil)); err != nil {
			return about(s.Service, err)
		}
	}
	return nil
}

func (e *environment) kill() error {
	if e.stop != nil {
		e.stop()
	}
	e.running.Wait()
	var errs []error
	for _, s := range e.services {
		errs = append(errs, s.box.Kill())
	}
	return errors.Join(errs...)
}

func (e *environment) close() {
	_ = e.kill() // a box that has died needs only closing
	var closing sync.WaitGroup
	for _, s := range e.services {
		closing.Go(s.box.Close)
	}
	closing.Wait()
	e.services = nil
}
