package workspace

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

// Template is a folder of the user's that workspaces start from. It is safe for concurrent use.
//
// A workspace is an overlay on the folder where that looks the same as a copy. If the folder has
// what a copy would leave out or change, the workspaces that are in use share one copy, and are
// overlays on that. Where no overlay can be mounted, each is a copy.
type Template struct {
	Dir string
	// Loose allows an overlay in which renaming one of the template's folders fails.
	Loose bool
	// Changed is called if the folder changes under workspaces that are overlays on it.
	Changed func()

	mu sync.Mutex
	// bases has one base for each set of hidden paths that lie in the folder.
	bases map[string]*base
	// noOverlays is set once a mount has failed, and restless once the folder has changed under one.
	noOverlays, restless bool
}

// base is one state of a template, and the folder that overlays have beneath them.
type base struct {
	survey
	// fresh is how long the survey is taken on trust.
	fresh time.Time
	users int
	// copied is nil while the overlays lie on the template itself.
	copied *Scratch
}

// TryOverlay says why no loose overlay can be mounted here, or returns nil if one can.
func TryOverlay() error {
	s, err := NewScratch(rand.Text())
	if err != nil {
		return err
	}
	defer s.Close()
	lower := filepath.Join(s.Dir, "lower")
	return errors.Join(os.Mkdir(lower, 0o755), os.Mkdir(s.Workspace(), 0o755), overlay(lower, s.Workspace(), true))
}

// fewEntries is how many are quicker to copy than to mount.
const fewEntries = 100

// Fill makes the empty workspace of s look like a copy of the template without the hidden paths.
// Call release after s is closed.
func (t *Template) Fill(s *Scratch, hidden []string) (release func(), err error) {
	b, err := t.mount(s.Workspace(), hidden)
	if err != nil {
		return func() {}, err
	}
	if b == nil {
		return func() {}, Copy(t.Dir, s.Workspace(), hidden)
	}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		b.users--
		b.tidy()
	}, nil
}

// mount makes dir an overlay and returns its base, or returns nil if dir is to be a copy.
func (t *Template) mount(dir string, hidden []string) (*base, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.noOverlays || os.Geteuid() != 0 {
		return nil, nil
	}
	lower, err := realPath(t.Dir)
	if err != nil {
		return nil, err
	}
	inside := lyingIn(lower, hidden)
	b, err := t.current(inside)
	if err != nil || b.entries <= fewEntries || b.hasLinkTo(hidden) {
		return nil, err
	}
	// A hidden file may yet be made, so that the folder lacks it now is not enough.
	needsCopy := !b.likeACopy || len(inside) > 0 || t.restless
	if needsCopy && b.copied == nil {
		if err := b.copy(lower, hidden); err != nil {
			return nil, err
		}
	}
	if b.copied != nil {
		lower = b.copied.Workspace()
	}
	defer b.tidy()
	if overlay(lower, dir, t.Loose) != nil {
		t.noOverlays = true
		return nil, nil //nolint:nilerr // a copy will do
	}
	b.users++
	return b, nil
}

// current returns the base for the folder as it is now.
func (t *Template) current(hidden []string) (*base, error) {
	key := fmt.Sprintf("%q", hidden)
	b := t.bases[key]
	if b != nil && time.Now().Before(b.fresh) {
		return b, nil
	}
	began := time.Now()
	found, err := surveyOf(t.Dir, hidden)
	if err != nil {
		return nil, err
	}
	changed := b != nil && b.fingerprint != found.fingerprint
	if changed && b.users > 0 && b.copied == nil {
		t.restless = true
		t.Changed()
	}
	if b == nil || changed {
		b = &base{}
	}
	const restPerSurvey = 30 // so surveys take little of the time
	b.survey, b.fresh = found, time.Now().Add(restPerSurvey*time.Since(began))
	if t.bases == nil {
		t.bases = map[string]*base{}
	}
	t.bases[key] = b
	return b, nil
}

// hasLinkTo reports whether the folder has another name for one of the hidden files.
func (b *base) hasLinkTo(hidden []string) bool {
	return len(b.linked) > 0 && slices.ContainsFunc(identify(hidden), func(id fileID) bool { return b.linked[id] })
}

func (b *base) copy(from string, hidden []string) error {
	s, err := NewScratch(rand.Text())
	if err != nil {
		return err
	}
	err = os.Mkdir(s.Workspace(), 0o755)
	if err == nil {
		err = Copy(from, s.Workspace(), hidden)
	}
	if err != nil {
		_ = s.Close() // or else a later sweep removes it
		return err
	}
	b.copied = s
	return nil
}

// tidy removes the base's copy if nobody uses it.
func (b *base) tidy() {
	if b.users == 0 && b.copied != nil {
		_ = b.copied.Close() // or else a later sweep removes it
		b.copied = nil
	}
}

// lyingIn returns those of the hidden paths that are in dir, or would be if they were made.
func lyingIn(dir string, hidden []string) (inside []string) {
	for _, path := range hidden {
		if real, err := realPath(path); path != "" && err == nil && strings.HasPrefix(real, strings.TrimSuffix(dir, "/")+"/") {
			inside = append(inside, path)
		}
	}
	return inside
}

// realPath follows the links in as much of path as exists.
func realPath(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	if real, err := filepath.EvalSymlinks(path); err == nil {
		return real, nil
	}
	parent, err := realPath(filepath.Dir(path))
	return filepath.Join(parent, filepath.Base(path)), err
}
