package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/interpose/interpose/internal/proc"
)

// engine drives the docker or podman command. That is not run under package
// proc: its helpers outlive it in order to remove the container.
type engine struct {
	program string
	cfg     Config
	user    string   // who inside is this process's user outside
	images  sync.Map // name -> *fetched
}

func findEngine(ctx context.Context, cfg Config) (findings, error) {
	if runtime.GOOS != "linux" {
		return findings{}, errors.New("the container sandbox needs a Linux host")
	}
	programs := []string{"docker", "podman"}
	if cfg.Engine != "" {
		programs = []string{cfg.Engine}
	}
	var errs []error
	for _, program := range programs {
		e := &engine{program: program, cfg: cfg, user: fmt.Sprintf("%d:%d", os.Getuid(), os.Getgid())}
		info, err := e.output(ctx, "info")
		if err != nil {
			errs = append(errs, err)
			continue
		}
		for line := range strings.Lines(info) {
			if line = strings.TrimSpace(line); line == "rootless" || line == "rootless: true" {
				e.user = "0:0"
			}
		}
		return findings{Kind: Container, Engine: program, EngineUser: e.user}, nil
	}
	return findings{}, fmt.Errorf("no container engine works: %w", errors.Join(errs...))
}

func (e *engine) output(ctx context.Context, args ...string) (string, error) {
	cmd, stderr := exec.CommandContext(ctx, e.program, args...), proc.NewOutput(messageLimit)
	cmd.Stderr, cmd.WaitDelay = stderr, stopLimit
	out, err := cmd.Output()
	if err != nil {
		return "", errors.New(withOutput(fmt.Sprintf("%s %s: %v", e.program, args[0], err), stderr.String()))
	}
	return strings.TrimSpace(string(out)), nil
}

func (e *engine) resolve(ctx context.Context, spec Spec) (plan, error) {
	img, err := e.image(ctx, spec)
	if err != nil {
		return plan{}, err
	}
	resolved := plan{Spec: spec, Found: img, HostUser: e.user, InCgroup: true}
	// The engine would start a command in the root if the image names no folder.
	ownImage := spec.Image != "" || spec.Build != ""
	switch dir := cmp.Or(img.Config.WorkingDir, "/"); {
	case dir == "/" && spec.Ordinary && ownImage:
		resolved.Workdir = cmp.Or(spec.Workdir, "/")
	case dir != "/" && spec.Seed, dir != "/" && spec.Ordinary:
		resolved.Workdir = cmp.Or(spec.Workdir, dir)
	}
	return resolved, nil
}

// rights returns the arguments that say what the container's init may do. It
// passes on to commands only what [setup] says.
func (e *engine) rights(spec plan) []string {
	args := []string{"--cap-drop", "ALL", "--security-opt", "label=disable"}
	if !spec.Ordinary {
		args = append(args, "--read-only", "--security-opt", "no-new-privileges")
	}
	if !spec.Ordinary && !spec.Secludes {
		return append(args, "--user", e.user)
	}
	powers := slices.Clone(rootPowers)
	if spec.Secludes {
		powers = append(powers, secludingPowers...)
		args = append(args, "--security-opt", "apparmor=unconfined") // the engines' profiles forbid every mount
	}
	if spec.Peer != nil {
		powers = append(powers, "NET_ADMIN")
		args = append(args, "--device", tunDevice)
	}
	slices.Sort(powers)
	for _, name := range slices.Compact(powers) {
		args = append(args, "--cap-add", name)
	}
	return append(args, "--user", "0:0")
}

func limitOptions(spec plan) []string {
	args := []string{"--pids-limit", strconv.Itoa(spec.limits().Pids)}
	if bytes := strconv.FormatInt(spec.MemoryBytes, 10); spec.MemoryBytes > 0 {
		args = append(args, "--memory", bytes, "--memory-swap", bytes)
	}
	if spec.CPUs > 0 {
		args = append(args, "--cpus", fmt.Sprint(min(spec.CPUs, float64(runtime.NumCPU()))))
	}
	if spec.SharedMemoryBytes > 0 {
		args = append(args, "--shm-size", fmt.Sprint(spec.SharedMemoryBytes))
	}
	return args
}

func (e *engine) launch(_ context.Context, spec plan, output io.Writer) (link, error) {
	name := "interpose-" + strings.ToLower(rand.Text())
	host := cmp.Or(spec.Hostname, hostname)
	args := []string{"run", "--rm", "--name", name, "--network", "none", "--hostname", host, "--entrypoint", initPath, "--workdir", "/"}
	args = append(args, "--interactive", "--log-driver", "none") // a log would be a copy of the stream
	args = slices.Concat(args, e.rights(spec), limitOptions(spec))
	hosts := map[string]string{host: "127.0.0.1"}
	maps.Copy(hosts, spec.Hosts)
	for _, name := range slices.Sorted(maps.Keys(hosts)) {
		args = append(args, "--add-host", name+":"+hosts[name])
	}
	if spec.Found.healthcheck() != nil {
		args = append(args, "--no-healthcheck") // the engine would run it with the init's powers
	}
	binds, err := bindOptions(mounts(spec), spec.Dir)
	if err != nil {
		return link{}, err
	}
	cmd := exec.Command(e.program, slices.Concat(args, binds, e.cfg.EngineArgs, []string{spec.Found.ID})...)
	started, err := startLinked(cmd, output, stopLimit)
	if err != nil {
		return link{}, err
	}
	return started.then(func() {
		if cmd.ProcessState.Success() {
			return
		}
		ctx, cancel := context.WithTimeout(context.Background(), stopLimit)
		defer cancel()
		_, _ = e.output(ctx, "rm", "--force", name) // fails if it is gone already
	}), nil
}

// bindOptions returns the arguments for these mounts. The empty folders among them are made in dir.
func bindOptions(list []mount, dir string) (args []string, err error) {
	empty := filepath.Join(dir, "empty")
	for _, m := range list {
		if m.source == "" {
			m.source = empty
			// An engine cannot make mount points in a read-only folder.
			for _, inner := range list {
				if rest, ok := below(m.target, inner.target); ok {
					err = cmp.Or(err, makeMountPoint(filepath.Join(empty, rest), inner.source))
				}
			}
		}
		args = append(args, "--mount", bindOption(m))
	}
	return args, err
}

func makeMountPoint(path, source string) error {
	if info, err := os.Stat(source); err != nil || info.IsDir() {
		return os.MkdirAll(path, 0o755)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, nil, 0o644)
}

// bindOption writes the value of --mount, which is a CSV record.
func bindOption(m mount) string {
	fields := []string{"type=bind", "source=" + m.source, "target=" + m.target}
	if !m.writable {
		fields = append(fields, "readonly")
	}
	var b strings.Builder
	_ = csv.NewWriter(&b).WriteAll([][]string{fields})
	return strings.TrimSuffix(b.String(), "\n")
}
