package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/internal/proc"
)

// apptainer runs a folder or a SIF file in a user namespace, so it needs neither root nor a set-user-ID helper.
type apptainer struct {
	program string
	cfg     Config
}

func newApptainer(cfg Config) (launcher, error) {
	program, err := exec.LookPath(cmp.Or(cfg.Engine, "apptainer"))
	if err != nil {
		return nil, errors.New("apptainer is not on PATH: install it, or name it with --container-engine")
	}
	return &apptainer{program, cfg}, nil
}

func (a *apptainer) resolve(_ context.Context, spec Spec) (plan, error) {
	name := cmp.Or(spec.Image, a.cfg.Image)
	path, _ := filepath.Abs(name)
	if _, err := os.Stat(path); err != nil || name == "" {
		return plan{}, fmt.Errorf("the image %q is neither a folder nor a SIF file: make one with 'apptainer pull', and give its path", name)
	}
	spec.Folders = append(slices.Clip(spec.Folders), "/dev/shm")
	spec.Ordinary = false
	return plan{Spec: spec, Found: image{ID: path}, OwnUsers: true}, nil
}

func (a *apptainer) launch(_ context.Context, spec plan, output io.Writer) (link, error) {
	args := []string{
		"--silent", "exec", "--userns", "--containall", "--no-init", "--no-home", "--no-eval", "--pwd", "/",
		"--net", "--network", "none", "--hostname", hostname, "--no-mount", "bind-paths,cwd,hostfs,sys,tmp",
	}
	switch {
	case !spec.Secludes:
		args = append(args, "--no-privs")
	case os.Getuid() == 0:
		args = append(args, "--keep-privs")
	default:
		args = append(args, "--add-caps", strings.Join(secludingPowers, ","))
	}
	if unix.Access("/dev/fuse", unix.W_OK) != nil { // a SIF file then cannot be mounted
		args = append(args, "--unsquash")
	}
	hosts := filepath.Join(spec.Dir, "hosts")
	if err := os.WriteFile(hosts, []byte(hostsFile), 0o644); err != nil {
		return link{}, err
	}
	list := append(mounts(spec), mount{source: hosts, target: "/etc/hosts"})
	if os.Getuid() == 0 { // root needs no capability to write these
		for _, path := range []string{"/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"} {
			if _, err := os.Stat(path); err == nil {
				list = append(list, mount{source: path, target: path})
			}
		}
	}
	binds, err := bindOptions(list, spec.Dir)
	if err != nil {
		return link{}, err
	}
	cmd := exec.Command(a.program, slices.Concat(args, binds, a.cfg.EngineArgs, []string{spec.Found.ID, initPath})...)
	// Variables such as APPTAINER_BIND would show more of the host. What it unpacks goes with the box.
	cmd.Env = proc.Env("APPTAINER_TMPDIR="+spec.Dir, "APPTAINER_CONFIGDIR="+filepath.Join(spec.Dir, "apptainer"))
	cmd.Dir = spec.Dir
	return startLinked(cmd, output, stopLimit)
}
