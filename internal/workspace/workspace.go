// Package workspace copies, reads and removes folders that a policy has had its
// hands on. Nothing here follows a link out of such a folder, blocks on a FIFO,
// or is stopped by permissions, and a deep folder or a sparse file costs only its real size.
// Unless a function says otherwise, call it only while no process of the policy runs.
package workspace

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Digest identifies what [Copy] would copy.
func Digest(dir string, hidden []string) (string, error) {
	c, err := openCursor(dir)
	if err != nil {
		return "", err
	}
	defer c.close()
	sum, skip, buffer := sha256.New(), identify(hidden), make([]byte, 1<<17)
	types := map[uint32]fs.FileMode{unix.S_IFDIR: fs.ModeDir, unix.S_IFLNK: fs.ModeSymlink}
	err = c.walk(visitor{visit: func(name string, s *status) (bool, error) {
		if !isCopied(s, skip) {
			return false, nil
		}
		e, content, err := reader{cursor: c}.read(name, s)
		fmt.Fprintf(sum, "%q %v %q\n", c.path(name), types[e.Kind]|fs.FileMode(e.Perm&0o100), e.Link)
		if content == nil {
			return true, err
		}
		defer content.Close()
		fmt.Fprintln(sum, e.Size)
		_, err = io.CopyBuffer(sum, io.LimitReader(content, e.Size), buffer)
		return false, err
	}})
	return fmt.Sprintf("%x", sum.Sum(nil)), err
}

// Write puts a file at the slash-separated path name below dir. Whatever stands
// at that path, or in place of a folder above it, is replaced.
func Write(dir, name string, data []byte, perm fs.FileMode) error {
	_ = os.Chmod(dir, 0o700) // if this matters, the next step says so
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	name = path.Clean(name)
	if err := makeDir(root, path.Dir(name)); err != nil {
		return err
	}
	if err := remove(root, name); err != nil {
		return err
	}
	return root.WriteFile(name, data, perm)
}

func makeDir(root *os.Root, name string) error {
	if name == "." || name == "/" {
		return nil
	}
	if err := makeDir(root, path.Dir(name)); err != nil {
		return err
	}
	if info, err := root.Lstat(name); err == nil && info.IsDir() {
		return root.Chmod(name, info.Mode().Perm()|0o700)
	}
	if err := remove(root, name); err != nil {
		return err
	}
	return root.Mkdir(name, 0o755)
}

// Defuse makes dir safe for a program that opens its files by name. It removes
// special files and the links that lead out of dir, and makes the rest readable.
// The policy knew dir as alias, so a link into alias is bent to match.
func Defuse(dir, alias string) error {
	_ = os.Chmod(dir, 0o700) // if this matters, the next step says so
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	c, err := openCursor(dir)
	if err != nil {
		return err
	}
	defer c.close()
	var links []string
	err = c.walk(visitor{visit: func(name string, s *status) (bool, error) {
		switch {
		case s.isDir() && s.mode()&0o7700 != 0o700:
			return true, c.chmod(name, s.perm()|0o700)
		case s.kind() == unix.S_IFREG && s.mode()&0o6400 != 0o400:
			return false, c.chmod(name, s.perm()|0o400)
		case s.isDir(), s.kind() == unix.S_IFREG:
			return true, nil
		case s.kind() == unix.S_IFLNK && len(c.trail) <= deepestLink:
			links = append(links, c.path(name))
			return false, bend(root, c.path(name), alias)
		}
		return false, c.remove(name)
	}})
	for _, name := range links {
		if _, broken := root.Stat(name); err == nil && broken != nil {
			err = root.Remove(name)
		}
	}
	return err
}

// deepestLink is how many folders down [Defuse] keeps a link. The cost of checking one grows with its depth.
const deepestLink = 100

// bend makes a link relative if it is an absolute one into alias.
func bend(root *os.Root, name, alias string) error {
	target, err := root.Readlink(name)
	if err != nil || alias == "" || !path.IsAbs(target) {
		return err
	}
	if inside, _ := filepath.Rel(alias, target); !filepath.IsLocal(inside) {
		return nil
	}
	relative, _ := filepath.Rel(filepath.Join(alias, path.Dir(name)), target)
	return errors.Join(root.Remove(name), root.Symlink(relative, name))
}

// Remove removes dir and all in it.
func Remove(dir string) error {
	parent, err := openCursor(filepath.Dir(dir))
	if err != nil {
		return err
	}
	defer parent.close()
	return parent.remove(filepath.Base(dir))
}

// remove is [Remove] for a path below root.
func remove(root *os.Root, name string) error {
	if err := root.Remove(name); err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	folder, err := root.OpenFile(path.Dir(name), folderFlags, 0)
	if err != nil {
		return err
	}
	defer folder.Close()
	fd, err := unix.Openat(int(folder.Fd()), ".", folderFlags, 0)
	if err != nil {
		return err
	}
	parent := &cursor{fd: fd}
	defer parent.close()
	return parent.remove(path.Base(name))
}
