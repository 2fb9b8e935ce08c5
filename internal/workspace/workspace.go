// Package workspace copies, reads and removes folders that a policy has had its
// hands on. Nothing here follows a link out of such a folder, blocks on a FIFO,
// or is stopped by permissions. Call it only while no process of the policy runs.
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
	"slices"
)

// walk visits the folders, files and links below dir, but for the hidden ones.
// Those are known by identity, so another name or a hard link does not show them.
func walk(dir string, hidden []string, visit func(from *os.Root, name string, info fs.FileInfo) error) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	skip := Locate(hidden)
	return walkRoot(root, ".", func(name string, info fs.FileInfo) (bool, error) {
		special := info.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) != 0
		if special || slices.ContainsFunc(skip, func(f File) bool { return os.SameFile(f.FileInfo, info) }) {
			return false, nil
		}
		return true, visit(root, name, info)
	})
}

// walkRoot visits what is below dir in order of name, and enters a folder if
// visit says so. Unlike [fs.WalkDir] it takes names that are not UTF-8.
func walkRoot(root *os.Root, dir string, visit func(name string, info fs.FileInfo) (enter bool, err error)) error {
	folder, err := root.Open(dir)
	if err != nil {
		return err
	}
	names, err := folder.Readdirnames(-1)
	folder.Close()
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		name = path.Join(dir, name)
		info, err := root.Lstat(name)
		if err != nil {
			return err
		}
		enter, err := visit(name, info)
		if err == nil && enter && info.IsDir() {
			err = walkRoot(root, name, visit)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Copy copies what is in the folder from into the folder to, over what is there.
// Links stay links, and the hidden paths and special files are left out.
func Copy(from, to string, hidden []string) error {
	target, err := os.OpenRoot(to)
	if err != nil {
		return err
	}
	defer target.Close()
	return walk(from, append(slices.Clip(hidden), to), func(source *os.Root, name string, info fs.FileInfo) error {
		if old, err := target.Lstat(name); err == nil {
			if old.IsDir() && info.IsDir() {
				return nil
			}
			if err := target.RemoveAll(name); err != nil {
				return err
			}
		}
		switch {
		case info.IsDir():
			return target.Mkdir(name, info.Mode().Perm()|0o700)
		case info.Mode().IsRegular():
			return copyFile(source, target, name, info)
		}
		link, err := source.Readlink(name)
		if err != nil {
			return err
		}
		return target.Symlink(link, name)
	})
}

func copyFile(source, target *os.Root, name string, info fs.FileInfo) error {
	in, err := source.Open(name)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := target.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, info.Mode().Perm())
	if err != nil {
		return err
	}
	_, err = io.Copy(out, in)
	// Build tools go by the times.
	return errors.Join(err, out.Close(), target.Chtimes(name, info.ModTime(), info.ModTime()))
}

// Digest identifies what [Copy] would copy.
func Digest(dir string, hidden []string) (string, error) {
	sum := sha256.New()
	err := walk(dir, hidden, func(root *os.Root, name string, info fs.FileInfo) error {
		link, _ := root.Readlink(name)
		fmt.Fprintf(sum, "%q %v %q\n", name, info.Mode()&(fs.ModeType|0o100), link)
		if !info.Mode().IsRegular() {
			return nil
		}
		f, err := root.Open(name)
		if err != nil {
			return err
		}
		defer f.Close()
		fmt.Fprintln(sum, info.Size())
		_, err = io.Copy(sum, f)
		return err
	})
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
	var links []string
	err = walkRoot(root, ".", func(name string, info fs.FileInfo) (bool, error) {
		switch mode := info.Mode(); {
		case mode.IsDir():
			return true, root.Chmod(name, mode.Perm()|0o700)
		case mode.IsRegular():
			if mode&0o400 == 0 || mode&(fs.ModeSetuid|fs.ModeSetgid) != 0 {
				return false, root.Chmod(name, mode.Perm()|0o400)
			}
			return false, nil
		case mode&fs.ModeSymlink != 0:
			links = append(links, name)
			return false, bend(root, name, alias)
		}
		return false, root.Remove(name)
	})
	for _, name := range links {
		if _, broken := root.Stat(name); err == nil && broken != nil {
			err = root.Remove(name)
		}
	}
	return err
}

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
	parent, err := os.OpenRoot(filepath.Dir(dir))
	if err != nil {
		return err
	}
	defer parent.Close()
	return remove(parent, filepath.Base(dir))
}

// empty removes all that is in dir, if that is a folder and no link to one.
func empty(dir string) error {
	if info, err := os.Lstat(dir); err != nil || !info.IsDir() {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return walkRoot(root, ".", func(name string, _ fs.FileInfo) (bool, error) { return false, remove(root, name) })
}

func remove(root *os.Root, name string) error {
	if root.RemoveAll(name) == nil {
		return nil
	}
	// Go's module cache, for one, is made of read-only folders.
	unlock := func(name string, info fs.FileInfo) (bool, error) {
		return info.IsDir() && root.Chmod(name, 0o700) == nil, nil
	}
	if info, err := root.Lstat(name); err == nil {
		if enter, _ := unlock(name, info); enter {
			_ = walkRoot(root, name, unlock) // what is left shows below
		}
	}
	return root.RemoveAll(name)
}

// Move makes from the new folder to, also on another file system.
func Move(from, to string) error {
	if os.Rename(from, to) == nil {
		return nil
	}
	return Clone(from, to)
}

// Clone makes the new folder to a [Copy] of from.
func Clone(from, to string) error {
	if err := os.Mkdir(to, 0o700); err != nil {
		return err
	}
	return Copy(from, to, nil)
}
