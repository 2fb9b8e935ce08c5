package workspace

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Files cross into and out of a sandbox as tar archives of one file or folder. Its
// own entry is called ".", and may be left out of a folder's archive. Unlike the rest
// of this package, Pack and Unpack can be used while the policy's processes run.
//
// Go cannot write tar's sparse files. So a file that is mostly holes is an empty entry with
// its size in a record, and then an entry of the same name for each part, with its offset.
const (
	sizeRecord   = "INTERPOSE.size"
	offsetRecord = "INTERPOSE.offset"
)

// Pack writes the file or folder at source as an archive. It follows source if that is
// a link, and no link below it. What is missing, unreadable or special is left out, so
// the archive may be empty.
func Pack(w io.Writer, source string) error {
	archive := tar.NewWriter(w)
	source, err := filepath.EvalSymlinks(source)
	if err != nil {
		return archive.Close()
	}
	parent, err := os.OpenRoot(filepath.Dir(source))
	if err != nil {
		return archive.Close()
	}
	defer parent.Close()
	if err := pack(archive, parent, filepath.Base(source), "."); err != nil {
		return err
	}
	return archive.Close()
}

// pack adds the entry of parent with this name, and all below it, under the name as.
func pack(archive *tar.Writer, parent *os.Root, name, as string) error {
	if link, err := parent.Readlink(name); err == nil {
		return archive.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: as, Linkname: link})
	}
	f, err := parent.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil //nolint:nilerr // it is left out
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	header := &tar.Header{Name: as, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: tar.FormatPAX}
	switch {
	case info.Mode().IsRegular() && isMostlyHoles(info):
		return packParts(archive, f, header, info.Size())
	case info.Mode().IsRegular():
		header.Size = info.Size()
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		_, err := io.CopyN(archive, io.MultiReader(f, zeros{}), header.Size) // it may shrink meanwhile
		return err
	case info.IsDir():
		header.Typeflag = tar.TypeDir
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		return packFolder(archive, parent, f, name, as)
	}
	return nil
}

func isMostlyHoles(info fs.FileInfo) bool {
	const small = 1 << 20
	return info.Size() > small+2*512*info.Sys().(*syscall.Stat_t).Blocks
}

func packParts(archive *tar.Writer, f *os.File, header *tar.Header, size int64) error {
	header.PAXRecords = map[string]string{sizeRecord: fmt.Sprint(size)}
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	return eachExtent(f, size, func(offset, length int64) error {
		header.Size, header.PAXRecords[offsetRecord] = length, fmt.Sprint(offset)
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		_, err := io.CopyN(archive, io.MultiReader(io.NewSectionReader(f, offset, length), zeros{}), length)
		return err
	})
}

func packFolder(archive *tar.Writer, parent *os.Root, f *os.File, name, as string) error {
	folder, err := parent.OpenRoot(name)
	if err != nil {
		return nil //nolint:nilerr // its content is left out
	}
	defer folder.Close()
	names, _ := f.Readdirnames(-1) // what could be read
	for _, inner := range names {
		if err := pack(archive, folder, inner, path.Join(as, inner)); err != nil {
			return err
		}
	}
	return nil
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// Unpacking says how [Unpack] treats what it finds and what it makes.
type Unpacking struct {
	// Replace first removes what is at the target. Otherwise a folder's content is added to what is there.
	Replace bool
	// Owner, if not nil, is given all that is made.
	Owner *Owner
}

// Owner is a user and a group, by their numbers.
type Owner struct{ UID, GID int }

// Unpack puts an archive's file or folder at target. Below target it follows no link:
// whatever stands at an entry's path, or in place of a folder above it, is replaced.
// An empty archive changes nothing.
func Unpack(r io.Reader, target string, how Unpacking) error {
	archive := tar.NewReader(r)
	header, err := archive.Next()
	if errors.Is(err, io.EOF) {
		return nil
	}
	if err != nil {
		return err
	}
	if how.Replace {
		_ = Remove(target) // a mount point is only emptied
	}
	folder, top := target, "."
	if header.Name == "." && header.Typeflag != tar.TypeDir {
		folder, top = filepath.Dir(target), filepath.Base(target)
	}
	if err := Enter(folder); err != nil {
		return err
	}
	root, err := os.OpenRoot(folder)
	if err != nil {
		return err
	}
	open := &openFolders{roots: []*os.Root{root}}
	defer open.closeFrom(0)
	for ; err == nil; header, err = archive.Next() {
		name := path.Clean(header.Name)
		if name == "." {
			name = top
		}
		parent, err := open.enter(path.Dir(name))
		if err != nil {
			return err
		}
		if err := unpack(parent, path.Base(name), header, archive, how.Owner); err != nil {
			return err
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// openFolders holds the folders down to the latest entry, so that the next needs no walk from the top.
type openFolders struct {
	roots []*os.Root
	// names has that of each root but the first.
	names []string
}

// enter returns the folder at this path from the top, which it makes if need be.
func (o *openFolders) enter(dir string) (*os.Root, error) {
	if !filepath.IsLocal(dir) {
		return nil, fmt.Errorf("%q lies outside its archive", dir)
	}
	var names []string
	if dir != "." {
		names = strings.Split(dir, "/")
	}
	shared := 0
	for shared < min(len(names), len(o.names)) && names[shared] == o.names[shared] {
		shared++
	}
	o.closeFrom(shared + 1)
	o.names = o.names[:shared]
	for _, name := range names[shared:] {
		parent := o.roots[len(o.roots)-1]
		if err := makeDir(parent, name); err != nil {
			return nil, err
		}
		inner, err := parent.OpenRoot(name)
		if err != nil {
			return nil, err
		}
		o.roots, o.names = append(o.roots, inner), append(o.names, name)
	}
	return o.roots[len(o.roots)-1], nil
}

func (o *openFolders) closeFrom(depth int) {
	for _, root := range o.roots[depth:] {
		root.Close()
	}
	o.roots = o.roots[:depth]
}

// Enter makes dir a folder that its owner can work in, though the policy has removed or locked it.
func Enter(dir string) error {
	info, err := os.Stat(dir)
	if err != nil {
		return os.MkdirAll(dir, 0o755)
	}
	if info.Mode()&0o700 != 0o700 {
		_ = os.Chmod(dir, info.Mode()|0o700) // if this matters, the next step says so
	}
	return nil
}

// unpack makes the entry of root with this name.
func unpack(root *os.Root, name string, header *tar.Header, content io.Reader, owner *Owner) error {
	var err error
	switch {
	case header.Typeflag == tar.TypeDir:
		err = errors.Join(makeDir(root, name), root.Chmod(name, fs.FileMode(header.Mode).Perm()|0o700))
	case header.PAXRecords[offsetRecord] == "":
		err = remove(root, name)
	}
	if err != nil {
		return err
	}
	switch header.Typeflag {
	case tar.TypeSymlink:
		err = root.Symlink(header.Linkname, name)
	case tar.TypeReg:
		err = unpackFile(root, name, header, content)
	}
	if err != nil || owner == nil {
		return err
	}
	return root.Lchown(name, owner.UID, owner.GID)
}

func unpackFile(root *os.Root, name string, header *tar.Header, content io.Reader) error {
	flags, size, offset := os.O_CREATE|os.O_EXCL, header.Size, int64(0)
	_, _ = fmt.Sscan(header.PAXRecords[sizeRecord], &size) // most entries have neither
	if _, err := fmt.Sscan(header.PAXRecords[offsetRecord], &offset); err == nil {
		flags = syscall.O_NONBLOCK
		_ = root.Chmod(name, 0o600) // if this matters, the next step says so
	}
	f, err := root.OpenFile(name, os.O_WRONLY|flags, 0o600)
	if err != nil {
		return err
	}
	if _, err = f.Seek(offset, io.SeekStart); err == nil {
		_, err = io.Copy(sparseWriter{f}, content)
	}
	return errors.Join(err, f.Truncate(size), f.Chmod(fs.FileMode(header.Mode).Perm()), f.Close(),
		root.Chtimes(name, header.ModTime, header.ModTime))
}

// sparseWriter passes over blocks of zeros, so that a file with holes takes no more room than it did.
type sparseWriter struct{ file *os.File }

func (w sparseWriter) Write(p []byte) (int, error) {
	if len(bytes.TrimLeft(p, "\x00")) > 0 {
		return w.file.Write(p)
	}
	_, err := w.file.Seek(int64(len(p)), io.SeekCurrent)
	return len(p), err
}

// Chown gives a file, or a folder and all in it, to owner. That also takes away
// set-user-ID bits and file capabilities.
func Chown(target string, owner Owner) error {
	if err := os.Lchown(target, owner.UID, owner.GID); err != nil {
		return err
	}
	if info, err := os.Lstat(target); err != nil || !info.IsDir() {
		return err
	}
	c, err := openCursor(target)
	if err != nil {
		return err
	}
	defer c.close()
	return c.walk(visitor{visit: func(name string, _ *status) (bool, error) {
		err := unix.Fchownat(c.fd, name, owner.UID, owner.GID, unix.AT_SYMLINK_NOFOLLOW)
		if errors.Is(err, syscall.EROFS) { // a mount that nobody has changed
			return false, nil
		}
		return true, c.fault("chown", name, err)
	}})
}
