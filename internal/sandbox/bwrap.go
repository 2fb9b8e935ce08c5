package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// systemPaths is what a bwrap box sees of the host. Of /etc, which also holds
// passwords and keys, it has only what programs need in order to run.
var systemPaths = []string{
	"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64",
	"/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/etc/os-release", "/etc/services", "/etc/protocols",
	"/etc/ssl/certs", "/etc/ssl/openssl.cnf", "/etc/ssl/cert.pem", "/etc/ca-certificates", "/etc/pki/tls/certs", "/etc/pki/ca-trust",
	"/etc/python3*", "/etc/java*", "/etc/fonts",
}

// IsSystemFolder reports whether a folder of the root is one that bwrap fills, and so cannot make writable.
func IsSystemFolder(folder string) bool {
	return slices.Contains(systemPaths, folder) || slices.Contains([]string{"/etc", "/proc", "/dev"}, folder)
}

type bwrap struct {
	program string
	system  []string // the systemPaths that exist, but for links to each other
	links   []string // bwrap's arguments for those
	// remapRoot makes commands an ordinary user inside, though they are root outside. Root
	// with no capabilities breaks programs, such as tar, that then try to set the owners of files.
	remapRoot bool
}

// agentID is the user and the group that root becomes.
const agentID = 1000

func findBwrap(ctx context.Context, cfg Config) (findings, error) {
	found := findings{Kind: Bwrap, RemapRoot: os.Getuid() == 0}
	if found.RemapRoot && found.try(ctx, cfg) == nil {
		return found, nil
	}
	found.RemapRoot = false // that takes a user namespace, which root can do without
	return found, found.try(ctx, cfg)
}

func newBwrap(remapRoot bool) (launcher, error) {
	program, err := exec.LookPath("bwrap")
	if err != nil {
		return nil, errors.New("bwrap is not on PATH: install bubblewrap (Linux only)")
	}
	b := &bwrap{program: program, remapRoot: remapRoot}
	for _, pattern := range systemPaths {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			if real, _ := filepath.EvalSymlinks(path); real != path && strings.HasPrefix(real, "/usr/") {
				b.links = append(b.links, "--symlink", real, path)
			} else {
				b.system = append(b.system, path)
			}
		}
	}
	return b, nil
}

func (b *bwrap) resolve(_ context.Context, spec Spec) (plan, error) {
	// A link is mounted by its real path: bwrap cannot mount on top of it.
	for i, path := range spec.Mounts {
		path, _ = filepath.Abs(path)
		if top := "/" + strings.Split(path, "/")[1]; slices.Contains(b.links, top) {
			spec.Mounts[i], _ = filepath.EvalSymlinks(path)
		}
	}
	spec.Mounts = append(spec.Mounts, b.system...)
	spec.Folders = append(slices.Clip(spec.Folders), "/dev/shm")
	spec.Ordinary = false
	return plan{Spec: spec, OwnUsers: b.remapRoot || os.Getuid() != 0}, nil
}

func (b *bwrap) launch(_ context.Context, spec plan, output io.Writer) (link, error) {
	list := mounts(spec)
	args := []string{
		"--unshare-all", "--as-pid-1", "--cap-drop", "ALL", "--hostname", hostname,
		"--proc", "/proc", "--dev", "/dev",
	}
	uid, gid := os.Getuid(), os.Getgid()
	if b.remapRoot {
		uid, gid = agentID, agentID
		args = append(args, "--unshare-user", "--uid", fmt.Sprint(uid), "--gid", fmt.Sprint(gid))
	}
	if spec.Secludes {
		for _, name := range secludingPowers {
			args = append(args, "--cap-add", "CAP_"+name)
		}
	}
	args = append(args, b.links...)
	sealed := []string{"--remount-ro", "/dev", "--remount-ro", "/"}
	for _, m := range list {
		switch {
		case m.source == "":
			args = append(args, "--tmpfs", m.target)
			sealed = append(sealed, "--remount-ro", m.target)
		case m.writable:
			args = append(args, "--bind", m.source, m.target)
		default:
			args = append(args, "--ro-bind", m.source, m.target)
		}
	}
	for name, text := range map[string]string{
		"passwd": fmt.Sprintf("agent:x:%d:%d::%s:/bin/bash\n", uid, gid, homeDir),
		"group":  fmt.Sprintf("agent:x:%d:\n", gid),
		"hosts":  hostsFile,
	} {
		path := filepath.Join(spec.Dir, name)
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			return link{}, err
		}
		args = append(args, "--ro-bind", path, "/etc/"+name)
	}
	cmd := exec.Command(b.program, slices.Concat(args, sealed, []string{"--chdir", "/", initPath})...)
	cmd.Env = []string{"PATH=" + visiblePath(list), "LANG=C.UTF-8", "USER=agent"}
	return startLinked(cmd, output, stopLimit)
}

// visiblePath is the part of the host's PATH that the box can see, and then the usual folders.
func visiblePath(list []mount) string {
	var dirs []string
	for _, dir := range append(filepath.SplitList(os.Getenv("PATH")), "/usr/local/bin", "/usr/bin", "/bin") {
		visible := slices.ContainsFunc(list, func(m mount) bool {
			_, inside := below(m.target, dir)
			return inside && !m.writable && m.source != ""
		})
		if visible && !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	return strings.Join(dirs, ":")
}
