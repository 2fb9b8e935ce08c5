// Package program keeps a program runnable after its file has been replaced or
// removed, as an upgrade does.
//
// The file is held open from the start. While anyone needs it by a path, it has a
// second name in a scratch folder: a hard link if that can be had, or else a copy.
package program

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/internal/workspace"
)

// Program is an executable file as it was when it was opened. It is safe for concurrent use.
type Program struct {
	origin string // where the file was
	file   *os.File

	mu      sync.Mutex
	holders int
	scratch *workspace.Scratch // while there are holders
	path    string
}

// Self returns the running program.
var Self = sync.OnceValues(func() (*Program, error) {
	origin, err := os.Executable()
	if err != nil {
		return nil, err
	}
	source := origin
	if runtime.GOOS == "linux" {
		source = "/proc/self/exe" // right even if the file has been replaced already
	}
	file, err := os.Open(source)
	return &Program{origin: origin, file: file}, err
})

// Open returns the program with this path, or with this name on PATH.
func Open(name string) (*Program, error) {
	self, err := Self()
	if err == nil && name == self.origin {
		return self, nil
	}
	origin, err := exec.LookPath(name)
	if err != nil {
		return nil, err
	}
	origin, err = filepath.Abs(origin)
	if err != nil {
		return nil, err
	}
	origin, err = filepath.EvalSymlinks(origin)
	if err != nil {
		return nil, err
	}
	file, err := os.Open(origin)
	return &Program{origin: origin, file: file}, err
}

// Content returns a reader of the program's bytes.
func (p *Program) Content() (*io.SectionReader, error) {
	info, err := p.file.Stat()
	if err != nil {
		return nil, err
	}
	return io.NewSectionReader(p.file, 0, info.Size()), nil
}

// Hold returns a path that runs the program until release is called.
func (p *Program) Hold() (path string, release func(), err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.holders == 0 {
		if err := p.place(); err != nil {
			return "", nil, fmt.Errorf("keep a copy of %s: %w", p.origin, err)
		}
	}
	p.holders++
	return p.path, sync.OnceFunc(p.release), nil
}

func (p *Program) release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.holders--
	if p.holders == 0 {
		_ = p.scratch.Close() // or else a later sweep removes it
	}
}

// place gives the program its second name.
func (p *Program) place() error {
	scratch, err := workspace.NewScratch(rand.Text())
	if err != nil {
		return err
	}
	path := filepath.Join(scratch.Dir, "interpose")
	if !p.linkTo(path) {
		err = p.copyTo(path)
	}
	if errors.Is(err, syscall.ENOSPC) || err == nil && unix.Access(path, unix.X_OK) != nil {
		// The temporary folder is too small or is mounted noexec, so only the file itself will do.
		_ = os.Remove(path) // or it would keep the room that it took
		path, err = p.origin, nil
		if !p.isAt(path) {
			err = errors.New("it was replaced, and the temporary folder cannot hold or run a copy: restart interpose, or set TMPDIR")
		}
	}
	if err != nil {
		_ = scratch.Close()
		return err
	}
	p.scratch, p.path = scratch, path
	return nil
}

func (p *Program) linkTo(path string) bool {
	if os.Link(p.origin, path) == nil && p.isAt(path) {
		return true
	}
	_ = os.Remove(path) // there may be a link to the file's successor
	return false
}

func (p *Program) copyTo(path string) error {
	// A child forked meanwhile would have the copy open for writing, and so keep it from running.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o755)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, io.NewSectionReader(p.file, 0, math.MaxInt64))
	return errors.Join(err, out.Close())
}

// isAt reports whether path is the file itself, and not a symbolic link to it or another file.
func (p *Program) isAt(path string) bool {
	ours, err := p.file.Stat()
	if err != nil {
		return false
	}
	found, err := os.Lstat(path)
	return err == nil && os.SameFile(ours, found)
}
