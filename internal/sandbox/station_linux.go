package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/hashicorp/yamux"

	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/internal/program"
	"github.com/interpose/interpose/internal/workspace"
)

// farSide is the process that station.go speaks to.
type farSide struct {
	// self is this program's path, in the folder where shipments are kept too.
	self     string
	scratch  *workspace.Scratch
	launcher launcher

	// launched holds a function for each init's Dir, which ends it and returns its output.
	launched sync.Map
	// mirrors holds a *workspace.Mirror for each path that has been pulled.
	mirrors sync.Map
}

// serveStation runs errands until the stream ends or stalls, and then leaves nothing behind.
func serveStation() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	fmt.Print("\n", saysPrefix, stationGreeting, "\n")
	conn, err := takeStandardStreams()
	if err != nil {
		return err
	}
	heart := &pulse{ReadWriteCloser: conn}
	session, _ := yamux.Server(heart, multiplexing()) // fails only for bad settings
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGHUP, syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	context.AfterFunc(ctx, func() { session.Close() })

	f := &farSide{self: self}
	var errands sync.WaitGroup
	for {
		conn, err := session.Accept()
		if err != nil {
			break
		}
		errands.Go(func() {
			s := newStream(conn)
			defer s.Close()
			var e errand
			if s.receive(&e) != nil {
				return
			}
			if e.Greet != nil {
				go heart.watch(session, e.Greet.Config.RemoteTimeout)
			}
			f.serve(ctx, e, s)
		})
	}
	stop()
	errands.Wait()
	for dir := range f.launched.Range {
		f.end(dir.(string))
	}
	if f.scratch == nil {
		return nil
	}
	return f.scratch.Close()
}

func (f *farSide) serve(ctx context.Context, e errand, s stream) {
	var r receipt
	var err error
	switch {
	case e.Greet != nil:
		r, err = f.greet(ctx, *e.Greet)
	case e.Resolve != nil:
		r.Plan, err = f.resolve(ctx, *e.Resolve)
	case e.Launch != nil:
		if err = f.launch(ctx, *e.Launch, s); err == nil {
			return
		}
	case e.End != "":
		r.Output = f.end(e.End)
	case e.Push != "":
		err = s.receiveMirror(e.Push)
	case e.Pull != "":
		_ = workspace.Enter(e.Pull) // the policy may have removed or locked it
		mirror, _ := f.mirrors.LoadOrStore(e.Pull, new(workspace.Mirror))
		if s.sendArchive(func(w io.Writer) error { return mirror.(*workspace.Mirror).Send(w, e.Pull) }) != nil {
			return // the host finds it cut short
		}
	case e.Ship != nil:
		r.Dir, err = f.unload(*e.Ship, s)
	}
	if err != nil {
		r.Error = err.Error()
	}
	_ = s.send(r) // nobody may be listening
}

func (f *farSide) greet(ctx context.Context, g greeting) (_ receipt, err error) {
	if g.Found.Kind == "" {
		if err := f.verify(g.Digest); err != nil {
			return receipt{}, err
		}
		if g.Found, err = survey(ctx, g.Config); err != nil {
			return receipt{}, err
		}
	}
	workspace.Sweep()
	if f.launcher, err = g.Found.launcher(g.Config, f.self); err != nil {
		return receipt{}, err
	}
	// Paths differ between rollouts by the ID alone, which a replay relies on. The host may be this machine too.
	id, named := strings.CutPrefix(g.Name, "interpose-")
	if !named {
		id = rand.Text()
	}
	if f.scratch, err = workspace.NewScratch("remote-" + id); err != nil {
		return receipt{}, err
	}
	return receipt{Dir: f.scratch.Dir, Found: g.Found}, nil
}

// verify checks that this program is the one that the host has.
func (f *farSide) verify(want string) error {
	self, err := program.Self()
	if err != nil {
		return err
	}
	got, err := digestOf(self)
	if err == nil && got != want {
		return fmt.Errorf("%s is not the program that was sent: remove it", f.self)
	}
	return err
}

func (f *farSide) resolve(ctx context.Context, spec Spec) (*plan, error) {
	if spec.Program != "" {
		spec.Program = f.self
	}
	if spec.Workspace != "" {
		_ = workspace.Enter(spec.Workspace) // a policy must not get out of a 0 by locking or removing it
	}
	resolved, err := f.launcher.resolve(ctx, spec)
	return &resolved, err
}

// launch starts an init, answers, and then carries the init's stream for as long as that lasts.
func (f *farSide) launch(ctx context.Context, spec plan, s stream) error {
	output := proc.NewOutput(messageLimit)
	started, err := f.launcher.launch(ctx, spec, output)
	if err != nil {
		return err
	}
	f.launched.Store(spec.Dir, func() string {
		started.end()
		return output.String()
	})
	_ = s.send(receipt{}) // a broken stream shows below
	go func() {
		_, _ = io.Copy(s, started)
		s.Close()
	}()
	defer context.AfterFunc(ctx, func() { started.Close() })()
	_, _ = io.Copy(started, s)
	started.Close()
	return nil
}

func (f *farSide) end(dir string) (output string) {
	if end, ok := f.launched.LoadAndDelete(dir); ok {
		return end.(func() string)()
	}
	return ""
}

// unload returns what goes before the paths of a shipment on this machine. It asks for the files
// unless they are at their own paths, as on a shared file system, or an earlier station has kept them.
func (f *farSide) unload(load shipment, s stream) (root string, err error) {
	inPlace := slices.EqualFunc(load.Paths, load.Fingerprints, func(path, want string) bool {
		got, err := workspace.Fingerprint(path, nil)
		return err == nil && got == want
	})
	if inPlace {
		return "", s.send(receipt{})
	}
	root = filepath.Join(filepath.Dir(f.self), fmt.Sprintf("files-%.16x", sha256.Sum256(fmt.Appendf(nil, "%q", load))))
	// Of many stations that start at once, one gets the files and the others wait.
	if lock, err := os.Create(root + ".lock"); err == nil {
		defer lock.Close()
		_ = syscall.Flock(int(lock.Fd()), syscall.LOCK_EX) // without it, each gets its own
	}
	if _, err := os.Stat(root); err == nil {
		return root, s.send(receipt{})
	}
	part := root + "." + rand.Text()
	defer workspace.Remove(part) //nolint:errcheck // it is gone if all went well
	err = s.send(receipt{Wanted: true})
	for _, path := range load.Paths {
		err = cmp.Or(err, s.receiveMirror(part+path)) // all are read, whatever fails
	}
	if err == nil {
		err = os.Rename(part, root)
	}
	if errors.Is(err, os.ErrExist) {
		return root, nil
	}
	return root, err
}
