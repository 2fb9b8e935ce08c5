package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/interpose/interpose/internal/export"
)

// writeTables gives write a file in dir for each table. None appears until write has succeeded.
func writeTables(dir, store string, write func(files map[string]io.Writer) error) error {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return usagef("-o must name a folder for the tables: %w", err)
	}
	files := map[string]io.Writer{}
	var withOpen func(names []string) error
	withOpen = func(names []string) error {
		if len(names) == 0 {
			return write(files)
		}
		return writeExport(filepath.Join(dir, names[0]+".parquet"), store, func(w io.Writer) error {
			files[names[0]] = w
			return withOpen(names[1:])
		})
	}
	return withOpen(export.TableNames)
}

// writeExport gives path all that write produces, or leaves it as it was.
func writeExport(path, store string, write func(io.Writer) error) error {
	old, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return usageError{err}
	case old.IsDir():
		return usagef("-o: %s is a folder; name a file", path)
	case isOpenAs(old, os.Stdout):
		return write(os.Stdout)
	case !old.Mode().IsRegular():
		// A pipe or a device cannot be replaced.
		f, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		return errors.Join(write(f), f.Close())
	}
	target, err := filepath.EvalSymlinks(path)
	if old == nil {
		target, err = filepath.EvalSymlinks(filepath.Dir(path))
		target = filepath.Join(target, filepath.Base(path))
	}
	if err == nil {
		target, err = filepath.Abs(target)
	}
	if err != nil {
		return usagef("-o %s: %w", path, err)
	}
	if partOfStore(target, store) {
		return usagef("-o: %s is a database or a part of one, and would be lost; name another file", path)
	}
	return replaceFile(target, old, write)
}

func isOpenAs(info fs.FileInfo, f *os.File) bool {
	other, err := f.Stat()
	return err == nil && os.SameFile(info, other)
}

// partOfStore reports whether path is the open store, a file that goes with it, or another SQLite file.
func partOfStore(path, store string) bool {
	if rest, ok := strings.CutPrefix(path, store); ok {
		if slices.Contains([]string{"", "-wal", "-shm", "-journal"}, rest) || strings.HasPrefix(rest, "-owner-") {
			return true
		}
	}
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	const magic = "SQLite format 3\x00"
	head, _ := io.ReadAll(io.LimitReader(f, int64(len(magic))))
	return string(head) == magic
}

func replaceFile(path string, old fs.FileInfo, write func(io.Writer) error) (err error) {
	f, err := os.OpenFile(filepath.Join(filepath.Dir(path), ".export-"+uuid.NewString()), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return fmt.Errorf("write %s: %w", path, errors.Unwrap(err))
	}
	defer os.Remove(f.Name())
	if old != nil {
		err = f.Chmod(old.Mode().Perm())
	}
	if err == nil {
		err = write(f)
	}
	if err == nil {
		err = f.Sync()
	}
	if err := errors.Join(err, f.Close()); err != nil {
		return fmt.Errorf("%w; %s is unchanged", err, path)
	}
	return os.Rename(f.Name(), path)
}
