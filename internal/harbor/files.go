package harbor

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/internal/textfile"
)

// folder is one of a task's own, which is trusted.
type folder struct {
	path string
	// ignoring leaves out what its .harborignore files name.
	ignoring bool
}

// upload adds what is in a folder to one in a box.
func upload(ctx context.Context, box sandbox.Box, to sandbox.Upload, from folder) error {
	err := sandbox.Send(ctx, box, to, func(w io.Writer) error {
		archive := tar.NewWriter(w)
		if err := from.pack(archive, ".", nil); err != nil {
			return err
		}
		return archive.Close()
	})
	if err != nil {
		return fmt.Errorf("copy %s: %w", from.path, err)
	}
	return nil
}

// pack adds what is in the folder's subfolder dir. rules are those of the folders above.
func (f folder) pack(archive *tar.Writer, dir string, rules ignoreRules) error {
	entries, err := os.ReadDir(filepath.Join(f.path, dir))
	if err != nil {
		return err
	}
	if f.ignoring {
		text, _ := textfile.Read(filepath.Join(f.path, dir, ignoreFile)) // most folders have none
		rules = slices.Concat(rules, parseIgnoreRules(dir, string(text)))
	}
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		header, err := f.header(name)
		if err != nil {
			return err
		}
		isDir := header.Typeflag == tar.TypeDir
		if f.ignoring && rules.ignore(name, isDir) {
			continue
		}
		if header.Typeflag == tar.TypeReg {
			err = f.packFile(archive, header)
		} else {
			err = archive.WriteHeader(header)
		}
		if err == nil && isDir {
			err = f.pack(archive, name, rules)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// header describes an entry. A relative link that leads out of the folder stands for what it leads
// to, as when tasks share a file. Any other link is meant for the sandbox, and stays a link.
func (f folder) header(name string) (*tar.Header, error) {
	file := filepath.Join(f.path, name)
	link, _ := os.Readlink(file)
	info, err := os.Stat(file)
	followed := err == nil && !path.IsAbs(link) && !filepath.IsLocal(path.Join(path.Dir(name), link))
	if link != "" && !followed {
		return &tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: link}, nil
	}
	if err != nil {
		return nil, err
	}
	// Whichever user the task names must be able to read it.
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm() | 0o444), ModTime: info.ModTime()}
	switch {
	case info.IsDir():
		header.Typeflag, header.Mode = tar.TypeDir, header.Mode|0o111
	case info.Mode().IsRegular():
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
	default:
		return nil, fmt.Errorf("%s is no file, folder or link", name)
	}
	return header, nil
}

// scripts are the files that Harbor itself runs.
var scripts = []string{"test.sh", "solve.sh", "setup.sh"}

func (f folder) packFile(archive *tar.Writer, header *tar.Header) error {
	file, err := os.Open(filepath.Join(f.path, header.Name))
	if err != nil {
		return err
	}
	defer file.Close()
	var content io.Reader = file
	if slices.Contains(scripts, header.Name) {
		text, err := io.ReadAll(file)
		if err != nil {
			return err
		}
		text = runnable(text)
		content, header.Size, header.Mode = bytes.NewReader(text), int64(len(text)), header.Mode|0o111
	}
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	_, err = io.Copy(archive, content)
	return err
}

// runnable undoes what an editor on Windows does to a script.
func runnable(script []byte) []byte {
	script = bytes.TrimPrefix(script, []byte("\ufeff"))
	if first, _, _ := bytes.Cut(script, []byte("\n")); bytes.HasSuffix(first, []byte("\r")) {
		return bytes.ReplaceAll(script, []byte("\r\n"), []byte("\n"))
	}
	return script
}

// emptyFolder writes the archive of a folder that every user can write to.
func emptyFolder(w io.Writer) error {
	archive := tar.NewWriter(w)
	return errors.Join(archive.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: ".", Mode: 0o777}), archive.Close())
}

// copyBetween copies a file or folder from one box to another, or within one. keep, if not
// nil, says whether to copy each entry, and may change its header.
func copyBetween(ctx context.Context, from sandbox.Box, source string, to sandbox.Box, target sandbox.Upload, keep func(*tar.Header) bool) error {
	return sandbox.Send(ctx, to, target, func(w io.Writer) error {
		return sandbox.Receive(ctx, from, sandbox.Place{Path: source}, func(r io.Reader) error {
			in, out := tar.NewReader(r), tar.NewWriter(w)
			for {
				header, err := in.Next()
				if errors.Is(err, io.EOF) {
					return out.Close()
				}
				if err != nil {
					return err
				}
				if keep != nil && !keep(header) {
					continue
				}
				if err := out.WriteHeader(header); err != nil {
					return err
				}
				if _, err := io.Copy(out, in); err != nil {
					return err
				}
			}
		})
	})
}

// copyArtifact gives a verifier what the policy has left at a path, in place of what its image has there.
func copyArtifact(ctx context.Context, artifact tasks.Artifact, from, to sandbox.Box) error {
	place := artifact.Path
	if !path.IsAbs(place) {
		place = path.Join(from.Inside().Dir, place)
	}
	excluded := excluding(artifact.Exclude)
	return copyBetween(ctx, from, place, to, sandbox.Upload{Place: sandbox.Place{Path: place}, Replace: true}, func(header *tar.Header) bool {
		switch {
		case header.Typeflag == tar.TypeSymlink && !staysInside(header.Name, header.Linkname):
			return false // it could lead the tests to their own answers
		case header.Typeflag == tar.TypeDir && header.Name == ".":
			header.Mode = int64(fs.ModePerm)
		case header.Typeflag == tar.TypeDir:
			header.Mode = 0o755
		default:
			header.Mode = header.Mode&0o755 | 0o600
		}
		return header.Name == "." || !excluded(header.Name)
	})
}

// staysInside reports whether the link at name cannot lead out of its archive. A ".." is taken only
// at the start: later on it could follow another link, and so mean another folder than it seems to.
func staysInside(name, link string) bool {
	rest := link
	for strings.HasPrefix(rest, "../") {
		rest = rest[len("../"):]
	}
	climbsLater := rest != ".." && slices.Contains(strings.Split(rest, "/"), "..")
	return !path.IsAbs(link) && !climbsLater && filepath.IsLocal(path.Join(path.Dir(name), link))
}

// artifactFolders returns the folders that a sandbox with a read-only root must add, for these artifacts to be written.
func (t *Trial) artifactFolders(tests tasks.Tests) []string {
	if t.Boxes.Kind == sandbox.Container {
		return nil
	}
	var folders []string
	for _, artifact := range tests.Artifacts {
		if path.IsAbs(artifact.Path) {
			folders = append(folders, topFolder(artifact.Path))
		}
	}
	return folders
}

// topFolder returns the folder of the root that an absolute path lies in, or is.
func topFolder(file string) string { return "/" + strings.Split(file, "/")[1] }
