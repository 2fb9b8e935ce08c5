// Package sandbox runs untrusted commands on a workspace: unconfined, under
// bubblewrap, or in a container.
//
// Both confining kinds work alike. The first process inside is a copy of this
// program (init_linux.go), which takes commands and files over a socket, and
// forwards two loopback ports to sockets of the host: the rollout's server and the
// proxy for allowed hosts. There is no other network, but for a [Network] of boxes.
package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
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

// LacksImage reports whether a box for this machine would be a container of no image.
func (p *Provider) LacksImage(m Machine) bool {
	return p.Kind == Container && cmp.Or(m.Image, m.Build, p.cfg.Image) == ""
}

// Prepare pulls or builds what a box of this spec needs, so that opening one later need not.
func (p *Provider) Prepare(ctx context.Context, spec Spec) error {
	if p.launcher == nil {
		return nil
	}
	_, err := p.launcher.resolve(ctx, spec)
	return err
}

// Open starts a box.
func (p *Provider) Open(ctx context.Context, spec Spec) (Box, error) {
	if open := standIn(ctx); open != nil {
		return open(spec)
	}
	if p.launcher == nil {
		return openUnconfined(spec)
	}
	spec.Mounts = slices.Concat(p.cfg.Mounts, spec.Mounts, spec.AgentMounts)
	spec.Hidden = slices.Concat(p.cfg.Hidden, spec.Hidden)
	plan, err := p.launcher.resolve(ctx, spec)
	if err != nil {
		return nil, err
	}
	plan.addVolumes()
	if p.Kind == Container {
		if err := p.seed(ctx, plan); err != nil {
			return nil, err
		}
	}
	return p.openConfined(ctx, plan)
}

// seed copies what the image has into the empty volumes that are about to cover it.
func (p *Provider) seed(ctx context.Context, from plan) error {
	staging := plan{Spec: Spec{Dir: from.Dir, Ordinary: from.Ordinary}, image: from.image, keepOwners: true}
	var covered []string
	for _, volume := range from.Volumes {
		if volume.Seed {
			covered = append(covered, volume.Target)
			staging.Volumes = append(staging.Volumes, Volume{Source: volume.Source, Target: fmt.Sprint(ownDir, "-seed/", len(covered))})
		}
	}
	if len(covered) == 0 {
		return nil
	}
	box, err := p.openConfined(ctx, staging)
	if err != nil {
		return err
	}
	defer box.Close()
	for i, path := range covered {
		copyOut := Command{Args: []string{"/bin/sh", "-c", `[ ! -d "$0" ] || cp -RPp "$0/." "$1"`, path, staging.Volumes[i].Target}, User: "0"}
		if err := Succeed(ctx, box, copyOut); err != nil {
			return fmt.Errorf("copy %s out of the image: %w", path, err)
		}
	}
	return nil
}
