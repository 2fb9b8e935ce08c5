package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
)

// Lease is one rollout's use of a [Provider]. Its boxes are all on one machine, and
// their files all lie in one folder. It is safe for concurrent use.
type Lease struct {
	*Provider
	launcher launcher // nil for None on this machine
	station  *station // nil on this machine

	mu      sync.Mutex
	met     []Met
	starved string
}

// Lease returns a Lease for boxes whose files lie in dir. Close it after them.
func (p *Provider) Lease(ctx context.Context, dir string) (*Lease, error) {
	if p.remote == nil {
		return &Lease{Provider: p, launcher: p.launcher}, nil
	}
	s, err := p.remote.connect(ctx, dir)
	if err != nil {
		return nil, err
	}
	return &Lease{Provider: p, launcher: s, station: s}, nil
}

// Close leaves nothing on the far side of a remote sandbox.
func (l *Lease) Close() {
	if l.station != nil {
		l.station.close()
	}
}

// Push gives the boxes a file or folder of the lease as the host has it. On this machine they have it already.
func (l *Lease) Push(ctx context.Context, path string) error {
	if l.station == nil {
		return nil
	}
	return l.station.push(ctx, path)
}

// Pull is the reverse of [Lease.Push].
func (l *Lease) Pull(ctx context.Context, path string) error {
	if l.station == nil {
		return nil
	}
	return l.station.pull(ctx, path)
}

// Path returns where a file of the lease is on the boxes' machine.
func (l *Lease) Path(path string) string {
	if l.station == nil {
		return path
	}
	return l.station.path(path)
}

// Lost says why the stream to a remote sandbox has ended, or is nil.
func (l *Lease) Lost() error {
	if l.station == nil {
		return nil
	}
	return l.station.lost()
}

// Prepare pulls or builds what a box of this spec needs, so that opening one later need not.
func (l *Lease) Prepare(ctx context.Context, spec Spec) error {
	if l.launcher == nil {
		return nil
	}
	_, err := l.launcher.resolve(ctx, spec)
	return err
}

// Open starts a box.
func (l *Lease) Open(ctx context.Context, spec Spec) (Box, error) {
	if open := standIn(ctx); open != nil {
		return open(spec)
	}
	if l.launcher == nil {
		return l.openUnconfined(spec)
	}
	spec.DiskBytes = cmp.Or(spec.DiskBytes, l.cfg.DiskLimit)
	spec.MemoryBytes = cmp.Or(spec.MemoryBytes, l.cfg.MemoryLimit)
	spec.Pids = cmp.Or(spec.Pids, l.cfg.PidsLimit)
	plan, err := l.launcher.resolve(ctx, spec)
	if err != nil {
		return nil, err
	}
	if l.HasImages() {
		if err := l.seed(ctx, plan); err != nil {
			return nil, err
		}
	}
	return l.openConfined(ctx, plan)
}

// seed copies what the image has into the empty volumes that are about to cover it.
func (l *Lease) seed(ctx context.Context, from plan) error {
	staging := plan{Spec: Spec{Dir: from.Dir, Ordinary: from.Ordinary}, Found: from.Found, HostUser: from.HostUser, KeepOwners: true}
	var covered []string
	for _, volume := range from.Volumes {
		if volume.Seed {
			covered = append(covered, volume.Target)
			staging.Volumes = append(staging.Volumes, Volume{Source: volume.Source, Target: fmt.Sprint(ownDir, "-seed/", len(covered))})
		}
	}
	if len(covered) == 0 {
		return nil
	}
	staging.Home, staging.DiskBytes = "/", NoLimit
	box, err := l.openConfined(ctx, staging)
	if err != nil {
		return err
	}
	defer box.Close()
	for i, path := range covered {
		copyOut := Command{Args: []string{"/bin/sh", "-c", `[ ! -d "$0" ] || cp -RPp "$0/." "$1"`, path, staging.Volumes[i].Target}, User: "0"}
		if err := Succeed(ctx, box, copyOut); err != nil {
			return fmt.Errorf("copy %s out of the image: %w", path, err)
		}
	}
	return nil
}

// note keeps what a box with these limits has reported.
func (l *Lease) note(s strain, limits Machine) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, resource := range s.Met {
		if !l.hasMet(resource) {
			l.met = append(l.met, limits.met(resource))
		}
	}
	// What an earlier box of this rollout has filled is no neighbour's doing.
	if l.starved == "" && !l.hasMet(s.Starved) {
		l.starved = s.Starved
	}
}

func (l *Lease) hasMet(resource string) bool {
	return slices.ContainsFunc(l.met, func(m Met) bool { return m.Resource == resource })
}

// Met lists the limits that the lease's commands have met.
func (l *Lease) Met() []Met {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.met)
}

// TakeStarved says what the machine ran out of while a command ran, through no doing
// of the lease's, since this was last asked. It is nil if nothing ran out.
func (l *Lease) TakeStarved() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.starved == "" {
		return nil
	}
	err := fmt.Errorf("the sandbox's machine ran out of %s, most of which others had taken", l.starved)
	l.starved = ""
	return err
}
