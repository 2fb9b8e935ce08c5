// Package sandbox runs untrusted commands on a workspace: unconfined, under
// bubblewrap, in a container, or on another machine.
//
// All but the first work alike. The first process inside is a copy of this program, the init
// (init_linux.go), whose standard input and output are one byte stream to the host. Over that go
// commands, files, and the connections to two loopback ports: the rollout's server and the proxy for
// allowed hosts (protocol.go). So a kind of sandbox is only a way to start the init (launch.go).
package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/program"
	"github.com/interpose/interpose/internal/workspace"
)

// The kinds of sandbox.
const (
	Auto      = "auto"
	None      = "none"
	Bwrap     = "bwrap"
	Container = "container"
	Apptainer = "apptainer"
	Remote    = "remote"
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

	Command       string
	RemoteKind    string
	RemoteTimeout time.Duration

	DiskLimit, MemoryLimit int64
	PidsLimit              int
}

// Provider gives each rollout a [Lease], to open boxes of one kind. It is safe for concurrent use.
type Provider struct {
	// Kind is what confines commands, here or on the far side: never Auto or Remote.
	// Fallback says why Auto came to None, if it did.
	Kind     string
	Fallback error

	cfg   Config
	allow allowList
	// One of these is set, or neither for None on this machine.
	launcher launcher
	remote   *remote
}

// New checks cfg and that its kind works. A remote sandbox is sent binary, or if that is nil this program.
func New(ctx context.Context, cfg Config, binary *program.Program) (*Provider, error) {
	allow, err := parseAllowList(cfg.AllowHosts)
	if err != nil {
		return nil, err
	}
	p := &Provider{cfg: cfg, allow: allow}
	switch {
	case cfg.Kind == Remote:
		return p, p.useRemote(ctx, binary)
	case cfg.Command != "" || cfg.RemoteKind != "":
		return nil, errors.New("--sandbox-command and --remote-sandbox are for another machine: add --sandbox remote")
	case cfg.Kind == None && len(allow) > 0:
		return nil, errors.New("sandbox none cannot limit the network to the allowed hosts: use bwrap or container")
	}
	found, err := survey(ctx, cfg)
	if err != nil {
		return nil, err
	}
	p.adopt(found)
	if found.Kind != None {
		p.launcher, err = found.launcher(cfg, "")
	}
	return p, err
}

func (p *Provider) adopt(found findings) {
	p.Kind = found.Kind
	if found.Fallback != "" {
		p.Fallback = errors.New(found.Fallback)
	}
}

// findings is what trials have shown of a machine. With it, a launcher is made without any.
type findings struct {
	Kind, Fallback string
	// RemapRoot is that of [bwrap]. Engine and EngineUser are the program and the user of an [engine].
	RemapRoot          bool
	Engine, EngineUser string
}

// survey finds out whether and how the kind of cfg works on this machine.
func survey(ctx context.Context, cfg Config) (findings, error) {
	for _, path := range cfg.Mounts {
		if _, err := os.Stat(path); err != nil {
			return findings{}, fmt.Errorf("mount: %w", err)
		}
	}
	switch cfg.Kind {
	case None:
		return findings{Kind: None}, nil
	case Bwrap:
		return findBwrap(ctx, cfg)
	case Auto, "":
		found, err := findBwrap(ctx, cfg)
		if err != nil {
			return findings{Kind: None, Fallback: err.Error()}, ctx.Err()
		}
		return found, nil
	case Container:
		return findEngine(ctx, cfg)
	case Apptainer:
		found := findings{Kind: Apptainer}
		if cfg.Image == "" { // each task has its own
			_, err := newApptainer(cfg)
			return found, err
		}
		return found, found.try(ctx, cfg)
	}
	return findings{}, fmt.Errorf("unknown sandbox %q: use auto, none, bwrap, container, apptainer or remote", cfg.Kind)
}

// launcher returns what starts boxes on this machine. init is that of [local].
func (f findings) launcher(cfg Config, init string) (_ launcher, err error) {
	home, _ := os.UserHomeDir()
	l := local{kind: bare{}, mounts: cfg.Mounts, hidden: append(slices.Clip(cfg.Hidden), home, os.TempDir()), init: init}
	switch f.Kind {
	case Bwrap:
		l.kind, err = newBwrap(f.RemapRoot)
	case Container:
		l.kind = &engine{program: f.Engine, cfg: cfg, user: f.EngineUser}
	case Apptainer:
		l.kind, err = newApptainer(cfg)
	}
	return l, err
}

// try runs a command in a box: a sandbox is often installed where user namespaces are forbidden.
func (f findings) try(ctx context.Context, cfg Config) error {
	l, err := f.launcher(cfg, "")
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "interpose-probe-")
	if err != nil {
		return err
	}
	defer workspace.Remove(dir) //nolint:errcheck // it holds next to nothing
	lease := &Lease{Provider: &Provider{Kind: f.Kind}, launcher: l}
	box, err := lease.Open(ctx, Spec{Dir: dir})
	if err != nil {
		return err
	}
	defer box.Close()
	return Succeed(ctx, box, Shell(":"))
}

// Allows reports whether the allowed hosts include this name, or all that *.DOMAIN stands for.
func (p *Provider) Allows(host string) bool {
	return slices.ContainsFunc(p.allow, func(a allowed) bool { return a.matches(host) })
}

// AllowsAny reports whether there are allowed hosts.
func (p *Provider) AllowsAny() bool { return len(p.allow) > 0 }

// HasDevices reports whether the engine's arguments give containers a GPU, or any other device.
func (p *Provider) HasDevices() bool {
	givesDevice := func(arg string) bool { return strings.HasPrefix(arg, "--gpus") || strings.HasPrefix(arg, "--device") }
	return p.Kind == Container && slices.ContainsFunc(p.cfg.EngineArgs, givesDevice)
}

// HasImages reports whether boxes run an image's programs, and not their machine's.
func (p *Provider) HasImages() bool { return p.Kind == Container || p.Kind == Apptainer }

// LacksImage reports whether a box for this machine would be a container of no image.
func (p *Provider) LacksImage(m Machine) bool {
	return p.HasImages() && cmp.Or(m.Image, m.Build, p.cfg.Image) == ""
}

// IsRemote reports whether boxes are on another machine.
func (p *Provider) IsRemote() bool { return p.remote != nil }

// HasLimits reports whether boxes have limits on disk, memory and processes. That takes an init.
func (p *Provider) HasLimits() bool { return p.launcher != nil || p.remote != nil }
