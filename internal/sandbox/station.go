package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/hashicorp/yamux"

	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/internal/workspace"
)

// A station is the process on the far side of a remote sandbox (station_linux.go). It has a scratch folder that
// stands for the lease's, and launches inits there as the host would here. The stream to each init runs inside
// the station's own, so a station knows nothing of what an init can do. When its stream ends, it removes all.

// errand is an order to a station, and is sent like one. It has one field set.
type errand struct {
	// Greet comes first, and only once.
	Greet   *greeting `json:",omitempty"`
	Resolve *Spec     `json:",omitempty"`
	// After the receipt of a Launch, the stream is the init's. End names that launch by its Dir.
	Launch *plan  `json:",omitempty"`
	End    string `json:",omitempty"`
	// Push and Pull are paths. The content goes before the receipt.
	Push string    `json:",omitempty"`
	Pull string    `json:",omitempty"`
	Ship *shipment `json:",omitempty"`
}

// greeting is what holds for all of a station's errands.
type greeting struct {
	Config Config
	// Found is empty if the station is to survey its machine. It then checks its own Digest too.
	Found  findings
	Digest string
	// Name is that of the lease's folder.
	Name string
}

// shipment is files of the host that many rollouts need, such as the agent. The station first says
// whether it wants them. If so, they follow one by one.
type shipment struct {
	Paths, Fingerprints []string
}

type receipt struct {
	// Dir is the station's scratch folder, or what goes before the paths of a shipment.
	Dir    string   `json:",omitempty"`
	Found  findings `json:",omitzero"`
	Plan   *plan    `json:",omitempty"`
	Wanted bool     `json:",omitempty"`
	Output string   `json:",omitempty"`
	Error  string   `json:",omitempty"`
}

// station is the host's side of one. It is a [launcher].
type station struct {
	*remote
	// here is the lease's folder, and there the station's.
	here, there string
	found       findings

	pulse   *pulse
	session *yamux.Session
	output  *proc.Output // of the user's command
	close   func()

	// volumes holds the sources that the station has been given.
	volumes sync.Map
	// pulling lets one pull at a time write on the host.
	pulling sync.Mutex
}

// connect starts a station for the lease whose folder is dir.
func (r *remote) connect(ctx context.Context, dir string) (*station, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, startLimit, fmt.Errorf("no answer in %s", startLimit))
	defer cancel()
	s := &station{remote: r, here: dir, output: proc.NewOutput(messageLimit)}
	started, err := r.start(ctx, s.output)
	if err != nil {
		return nil, errors.New(withOutput("--sandbox-command: "+err.Error(), s.output.String()))
	}
	s.pulse = &pulse{ReadWriteCloser: started}
	s.close = sync.OnceFunc(started.end)
	s.session, _ = yamux.Client(s.pulse, multiplexing()) // fails only for bad settings
	go s.pulse.watch(s.session, r.cfg.RemoteTimeout)

	hello := greeting{Config: r.cfg, Found: r.found, Digest: r.digest, Name: filepath.Base(dir)}
	hello.Config.Command = "" // it may hold a password
	got, err := s.ask(ctx, errand{Greet: &hello}, nil)
	if err != nil {
		s.close()
		return nil, fmt.Errorf("on the other machine: %w", err)
	}
	s.there, s.found = got.Dir, got.Found
	return s, nil
}

// lost says why the stream has ended, or is nil.
func (s *station) lost() error {
	switch {
	case !s.session.IsClosed():
		return nil
	case s.pulse.stalled.Load():
		return fmt.Errorf("the stream to the remote sandbox stalled: it was silent for %s (--remote-timeout)", s.cfg.RemoteTimeout)
	}
	s.close() // so that the command has said all
	return errors.New(withOutput("the stream to the remote sandbox was cut", s.output.String()))
}

// begin sends an errand, runs transfer on its stream unless that is nil, and reads the receipt. The caller closes the stream.
func (s *station) begin(ctx context.Context, e errand, transfer func(stream) error) (stream, receipt, error) {
	var got receipt
	conn, err := s.session.Open()
	if err != nil {
		return stream{}, got, cmp.Or(s.lost(), err)
	}
	st := newStream(conn)
	defer context.AfterFunc(ctx, func() { _ = st.SetDeadline(longAgo) })()
	err = st.send(e)
	if err == nil && transfer != nil {
		err = transfer(st)
	}
	if err == nil {
		err = st.receive(&got)
	}
	if err != nil {
		err = cmp.Or(s.lost(), context.Cause(ctx), err)
	} else if got.Error != "" {
		err = errors.New(got.Error)
	}
	if err != nil {
		st.Close()
	}
	return st, got, err
}

func (s *station) ask(ctx context.Context, e errand, transfer func(stream) error) (receipt, error) {
	st, got, err := s.begin(ctx, e, transfer)
	if err == nil {
		st.Close()
	}
	return got, err
}

// path returns the station's name for a file of the lease.
func (s *station) path(here string) string {
	if rest, ok := below(s.here, here); ok {
		return s.there + rest
	}
	return here
}

func (s *station) push(ctx context.Context, path string) error {
	_, err := s.ask(ctx, errand{Push: s.path(path)}, func(st stream) error {
		return st.sendArchive(func(w io.Writer) error { return new(workspace.Mirror).Send(w, path) })
	})
	return err
}

func (s *station) pull(ctx context.Context, path string) error {
	s.pulling.Lock()
	defer s.pulling.Unlock()
	// The station takes what it has sent to be here, so a pull is never given up halfway.
	_, err := s.ask(context.WithoutCancel(ctx), errand{Pull: s.path(path)}, func(st stream) error { return st.receiveMirror(path) })
	if err != nil {
		return fmt.Errorf("copy the workspace back: %w", err)
	}
	return nil
}

// ship makes sure that the station's machine has these files, and returns what goes before their paths there.
func (s *station) ship(ctx context.Context, paths, hidden []string) (root string, err error) {
	if len(paths) == 0 {
		return "", nil
	}
	hidden = slices.Concat(s.cfg.Hidden, hidden)
	load := shipment{Paths: paths}
	for _, path := range paths {
		once, _ := s.fingerprints.LoadOrStore(path, sync.OnceValues(func() (string, error) { return workspace.Fingerprint(path, nil) }))
		fingerprint, err := once.(func() (string, error))()
		if err != nil {
			return "", err
		}
		load.Fingerprints = append(load.Fingerprints, fingerprint)
	}
	got, err := s.ask(ctx, errand{Ship: &load}, func(st stream) error {
		var first receipt
		if err := st.receive(&first); err != nil || !first.Wanted {
			return err
		}
		for _, path := range paths {
			// What is shipped was asked for by name, so only what lies in it can be hidden.
			mirror := workspace.Mirror{Hidden: slices.DeleteFunc(slices.Clone(hidden), func(h string) bool { return h == path })}
			if err := st.sendArchive(func(w io.Writer) error { return mirror.Send(w, path) }); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return "", fmt.Errorf("send %s to the other machine: %w", paths[0], err)
	}
	return got.Dir, nil
}

// resolve gives the station the files that a spec names, and the spec in the station's own paths.
func (s *station) resolve(ctx context.Context, spec Spec) (plan, error) {
	spec.Dir, spec.Workspace, spec.Hidden = s.path(spec.Dir), s.path(spec.Workspace), absolute(spec.Hidden)
	spec.Volumes = slices.Clone(spec.Volumes)
	for i, volume := range spec.Volumes {
		_, given := s.volumes.LoadOrStore(volume.Source, true)
		if _, err := os.Stat(volume.Source); err == nil && !given {
			if err := s.push(ctx, volume.Source); err != nil {
				return plan{}, err
			}
		}
		spec.Volumes[i].Source, spec.Volumes[i].Seed = s.path(volume.Source), volume.Seed && !given
	}
	if err := s.shipBuild(ctx, &spec.Machine); err != nil {
		return plan{}, err
	}
	root, err := s.ship(ctx, spec.AgentMounts, spec.Hidden)
	if err != nil {
		return plan{}, err
	}
	spec.AgentMounts = slices.Clone(spec.AgentMounts)
	for i := range spec.AgentMounts {
		spec.AgentMounts[i] = root + spec.AgentMounts[i]
	}
	got, err := s.ask(ctx, errand{Resolve: &spec}, nil)
	if err != nil || got.Plan == nil {
		return plan{}, cmp.Or(err, io.ErrUnexpectedEOF)
	}
	got.Plan.Reach, got.Plan.Peer, got.Plan.shippedTo = spec.Reach, spec.Peer, root
	return *got.Plan, nil
}

// shipBuild sends what an image is to be built from, and changes m to match.
func (s *station) shipBuild(ctx context.Context, m *Machine) error {
	if m.Image != "" || m.Build == "" || s.found.Kind != Container {
		return nil
	}
	paths, recipe := []string{m.Build}, *cmp.Or(m.Recipe, &Recipe{})
	if recipe.Dockerfile != "" {
		paths = append(paths, recipe.Dockerfile)
	}
	root, err := s.ship(ctx, paths, nil)
	if recipe.Dockerfile != "" {
		recipe.Dockerfile = root + recipe.Dockerfile
	}
	m.Build, m.Recipe = root+m.Build, &recipe
	return err
}

func (s *station) launch(ctx context.Context, spec plan, output io.Writer) (link, error) {
	st, _, err := s.begin(ctx, errand{Launch: &spec}, nil)
	if err != nil {
		return link{}, err
	}
	conn := closesWhole{st}
	return link{conn, func() {
		conn.Close()
		got, _ := s.ask(context.Background(), errand{End: spec.Dir}, nil) // a station that is lost ends it by itself
		_, _ = io.WriteString(output, got.Output)
	}}, nil
}
