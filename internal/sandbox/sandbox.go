// Package sandbox runs untrusted commands on a workspace: unconfined, under
// bubblewrap, or in a container.
//
// Both confining kinds work alike. The first process inside is a copy of this
// program (init_linux.go), which takes commands over a socket, kills everything
// else after each, and forwards two loopback ports to sockets of the host: the
// rollout's server and the proxy for allowed hosts. There is no other network.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The kinds of sandbox.
const (
	Auto      = "auto"
	None      = "none"
	Bwrap     = "bwrap"
	Container = "container"
)

// Config is what all boxes of a [Provider] share. rollout.Sandbox describes the fields.
type Config struct {
	Kind       string
	Mounts     []string
	Hidden     []string
	AllowHosts []string
	Engine     string
	EngineArgs []string
	Image      string
}

// Spec describes one box.
type Spec struct {
	// Dir is an empty folder for the box's own files. The caller removes it.
	Dir string
	// Workspace is the host's folder, and Workdir is where it appears if not at
	// /workspace. With Seed it must be empty, and gets what the image has there.
	Workspace, Workdir string
	Seed               bool
	// Mounts and Hidden add to those of the Config.
	Mounts, Hidden []string
	// Program, if set, is the host's path of the interpose program, for commands to run.
	Program string
	// Shared maps further writable folders inside to the host's, and ReadOnly those that are not.
	Shared, ReadOnly map[string]string
	// Offline withholds the allowed hosts.
	Offline bool
	Machine
}

// Machine is the part of a [Spec] that only a container honours.
type Machine struct {
	// Image is used if set, else the Dockerfile in the folder Build, else the Config's image.
	Image, Build string
	// WritableRoot lets commands change the container's own copy of the image.
	WritableRoot bool
	MemoryBytes  int64
	CPUs         float64
	Pids         int
}

// Box is one sandbox. Its files last until Close, and its processes only as
// long as the command that started them. Run one command at a time.
type Box interface {
	// Inside says where things are for a command.
	Inside() Inside
	// Serve answers the requests to Inside().URL. Call it at most once.
	Serve(http.Handler)
	// Run runs a command in the workspace. When it returns, for whatever reason,
	// no process of the command is left. The error is ctx's cause, a [StartError],
	// or a fault of the sandbox.
	Run(context.Context, Command) (Result, error)
	Close()
}

// Inside holds a box's addresses as its commands see them.
type Inside struct{ URL, Workspace, Home, Program string }

// Command is a program to run. Env adds to the box's few variables.
type Command struct {
	Args  []string
	Env   []string
	Stdin []byte
}

// Shell returns the command that runs script with bash, or with sh if the box has
// no bash. The script goes through stdin: an argument is limited in size, and the
// policy's code that a check runs could read it in /proc.
func Shell(script string, env ...string) Command {
	const pick = `if command -v bash >/dev/null; then exec bash -c "$0"; else exec sh -c "$0"; fi`
	return Command{Args: []string{"/bin/sh", "-c", pick, `script=$(cat) && eval "unset script; $script"`}, Env: env, Stdin: []byte(script)}
}

// Result is how a command exited. Output is the head and tail of what it printed.
type Result struct {
	Code   int
	Output string
}

// outputLimit leaves a tail as long as a score's note.
const outputLimit = 8192

// StartError says why a working sandbox could not start a command.
type StartError string

func (e StartError) Error() string { return string(e) }

// Home returns the host's path of the private home of the box whose Dir is dir.
func Home(dir string) string { return filepath.Join(dir, "home") }

// Provider opens boxes of one kind. It is safe for concurrent use.
type Provider struct {
	// Kind is never Auto. Fallback says why Auto came to None, if it did.
	Kind     string
	Fallback error

	cfg      Config
	allow    allowList
	launcher launcher // nil for None
}

// New checks cfg and that its kind works here.
func New(ctx context.Context, cfg Config) (*Provider, error) {
	allow, err := parseAllowList(cfg.AllowHosts)
	if err != nil {
		return nil, err
	}
	for _, path := range cfg.Mounts {
		if _, err := os.Stat(path); err != nil {
			return nil, fmt.Errorf("mount: %w", err)
		}
	}
	home, _ := os.UserHomeDir()
	cfg.Hidden = append(slices.Clip(cfg.Hidden), home, os.TempDir())
	p := &Provider{Kind: cfg.Kind, cfg: cfg, allow: allow}
	switch cfg.Kind {
	case None:
		if len(allow) > 0 {
			return nil, errors.New("sandbox none cannot limit the network to the allowed hosts: use bwrap or container")
		}
	case Bwrap:
		err = p.useBwrap(ctx)
	case Auto, "":
		if p.Fallback = p.useBwrap(ctx); p.Fallback != nil {
			p.Kind, p.launcher, err = None, nil, ctx.Err()
		}
	case Container:
		p.launcher, err = newEngine(ctx, cfg)
	default:
		err = fmt.Errorf("unknown sandbox %q: use auto, none, bwrap or container", cfg.Kind)
	}
	return p, err
}

// Probe says why a kind does not work here, or returns nil if it does.
func Probe(ctx context.Context, kind string) error {
	_, err := New(ctx, Config{Kind: kind})
	return err
}

// Open starts a box.
func (p *Provider) Open(ctx context.Context, spec Spec) (Box, error) {
	if open := standIn(ctx); open != nil {
		return open(spec)
	}
	for _, dir := range append(slices.Collect(maps.Values(spec.Shared)), Home(spec.Dir), filepath.Join(spec.Dir, "tmp")) {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
	}
	if p.launcher == nil {
		return openUnconfined(spec)
	}
	spec.Mounts = slices.Concat(p.cfg.Mounts, spec.Mounts)
	spec.Hidden = slices.Concat(p.cfg.Hidden, spec.Hidden)
	if err := p.launcher.resolve(ctx, &spec); err != nil {
		return nil, err
	}
	if spec.Workdir == "" {
		spec.Workdir = DefaultWorkdir
	}
	if spec.Seed && p.Kind == Container {
		if err := p.seed(ctx, spec); err != nil {
			return nil, fmt.Errorf("copy %s out of the image: %w", spec.Workdir, err)
		}
	}
	return p.openConfined(ctx, spec)
}

// seed copies what the image has at the workdir into the empty workspace, which
// is about to cover it.
func (p *Provider) seed(ctx context.Context, spec Spec) error {
	from := spec.Workdir
	spec.Workdir = ownDir + "-seed"
	box, err := p.openConfined(ctx, spec)
	if err != nil {
		return err
	}
	defer box.Close()
	return Succeed(ctx, box, Command{Args: []string{"/bin/sh", "-c", `[ ! -d "$0" ] || cp -RPp "$0/." .`, from}})
}

// Succeed runs a command for which any exit code but 0 is an error.
func Succeed(ctx context.Context, box Box, c Command) error {
	result, err := box.Run(ctx, c)
	if err == nil && result.Code != 0 {
		return errors.New(result.String())
	}
	return err
}

// String tells the result in a form that fits an error message.
func (r Result) String() string {
	return withOutput(fmt.Sprintf("exit code %d", r.Code), r.Output)
}

func withOutput(what, output string) string {
	if output = strings.TrimSpace(output); output != "" {
		return what + ": " + output
	}
	return what
}
