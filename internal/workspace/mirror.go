package workspace

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Mirror keeps a file or folder on another machine equal to one here. Each [Mirror.Send] names
// every entry, and gives the content only of the files that have changed since the
// last. It can be used while the policy's processes run. The zero value is ready.
type Mirror struct {
	// Hidden lists paths to leave out.
	Hidden []string
	sent   *stamp
}

// stamp is what was last sent of a file, or of a folder and all in it.
type stamp struct {
	id          fileID
	ctime, size int64
	entries     map[string]*stamp
}

// piece is part of a file's content. One with no data ends the file.
type piece struct {
	Offset int64
	Data   []byte
}

// settle reports whether a file's next change is sure of a later time than its last, and waits for that if the
// change was before began. A file that is read too early has to be read again, which a watch on it would notice.
func settle(s *status, began time.Time) bool {
	tick := 12 * time.Millisecond // a little over the kernel's longest
	if s.Ctim.Nsec == 0 {
		tick += time.Second
	}
	changed := time.Unix(s.Ctim.Unix())
	if changed.Before(began) {
		time.Sleep(tick - time.Since(changed))
	}
	return time.Since(changed) >= tick
}

// Send writes what is at path for [Receive]. It follows path if that is a link, and no link
// below it. What is unreadable or special is left out.
func (m *Mirror) Send(w io.Writer, path string) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	source, err := openCursor(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer source.close()
	out, buffer := gob.NewEncoder(w), make([]byte, 1<<17)
	from, skip := reader{source, map[fileID]bool{}}, identify(m.Hidden)
	// Both lead from the top to the current folder. In before, one that is new is nil.
	before, now := []*stamp{m.sent}, []*stamp{{entries: map[string]*stamp{}}}
	m.sent = nil
	began := time.Now()
	err = source.walkEntries([]string{filepath.Base(path)}, visitor{
		lenient: true,
		visit: func(name string, s *status) (bool, error) {
			if !isCopied(s, skip) {
				return false, nil
			}
			old, folder := before[len(before)-1].entry(name), now[len(now)-1]
			if old.matches(s) {
				folder.entries[name] = old
				return false, out.Encode(entry{Name: name, Unchanged: true})
			}
			e, content, err := from.read(name, s)
			if err != nil {
				return false, nil //nolint:nilerr // it is left out
			}
			defer content.Close()
			if s.isDir() {
				folder.entries[name] = &stamp{entries: map[string]*stamp{}}
				before, now = append(before, old), append(now, folder.entries[name])
			} else if settle(s, began) {
				folder.entries[name] = &stamp{id: s.id(), ctime: s.Ctim.Nano(), size: s.Size}
			}
			if err := out.Encode(e); err != nil || content == nil {
				return true, err
			}
			return false, sendContent(out, content, e.Size, buffer)
		},
		leave: func(string) error {
			before, now = before[:len(before)-1], now[:len(now)-1]
			return out.Encode(entry{})
		},
	})
	if err != nil {
		return err
	}
	m.sent = now[0]
	return out.Encode(entry{})
}

func (s *stamp) entry(name string) *stamp {
	if s == nil {
		return nil
	}
	return s.entries[name]
}

func (s *stamp) matches(now *status) bool {
	return s != nil && s.id == now.id() && s.ctime == now.Ctim.Nano() && s.size == now.Size
}

func sendContent(out *gob.Encoder, file *os.File, size int64, buffer []byte) error {
	err := eachExtent(file, size, func(offset, length int64) error {
		for end := offset + length; offset < end; {
			n, _ := file.ReadAt(buffer[:min(end-offset, int64(len(buffer)))], offset)
			if n == 0 { // it has shrunk meanwhile
				return nil
			}
			if err := out.Encode(piece{offset, buffer[:n]}); err != nil {
				return err
			}
			offset += int64(n)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return out.Encode(piece{})
}

// Receive makes path what [Mirror.Send] describes. Whatever it is sent, it changes nothing else, and path becomes no link.
func Receive(r io.Reader, path string) error {
	if err := Enter(filepath.Dir(path)); err != nil {
		return err
	}
	target, err := newBuilder(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer target.close()
	target.dir = path // for its spare folder, since path may be a mount
	in := gob.NewDecoder(r)
	named := []map[string]bool{{}} // for each folder down to the current one
	for {
		var e entry
		if err := in.Decode(&e); err != nil {
			return err
		}
		if atTop := len(named) == 1; atTop {
			if e.Name == "" {
				return nil
			}
			if e.Kind == unix.S_IFLNK {
				return errors.New("a link was sent in place of a file or folder")
			}
			e.Name, e.Shared = filepath.Base(path), fileID{}
		}
		if e.Name == "" {
			if err := target.leave(named[len(named)-1]); err != nil {
				return err
			}
			named = named[:len(named)-1]
			continue
		}
		if e.Name == "." || e.Name == ".." || strings.Contains(e.Name, "/") {
			return fmt.Errorf("%q is not the name of a file", e.Name)
		}
		named[len(named)-1][e.Name] = true
		if e.Unchanged {
			continue
		}
		if err := target.add(e, func(out *os.File) error { return receiveContent(in, out, e.Size) }); err != nil {
			return err
		}
		if e.Kind == unix.S_IFDIR {
			named = append(named, map[string]bool{target.spareName: true})
		}
	}
}

// leave removes all but the wanted entries of the current folder, and goes up.
func (b *builder) leave(wanted map[string]bool) error {
	names, err := b.names()
	for _, name := range names {
		if err == nil && !wanted[name] {
			err = b.remove(name)
		}
	}
	if err == nil {
		_, err = b.up()
	}
	return err
}

func receiveContent(in *gob.Decoder, out *os.File, size int64) error {
	for {
		var p piece
		if err := in.Decode(&p); err != nil {
			return err
		}
		if len(p.Data) == 0 {
			return out.Truncate(size)
		}
		if _, err := out.WriteAt(p.Data, p.Offset); err != nil {
			return err
		}
	}
}
