package cli

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/pflag"

	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/rollout"
)

func registerSandbox(flags *pflag.FlagSet, s *rollout.Sandbox) {
	flags.StringVar(&s.Kind, "sandbox", sandbox.Auto, "the `KIND` of isolation: auto, none, bwrap, container, apptainer or remote")
	flags.StringArrayVar(&s.Mounts, "mount", nil, "show this `PATH` in the sandbox, read-only; may be repeated")
	flags.StringArrayVar(&s.Hidden, "hide", nil, "keep this `PATH` out of the sandbox and of copies of --workspace; may be repeated")
	flags.StringArrayVar(&s.AllowHosts, "allow-host", nil, "let the sandbox reach this `HOST`, HOST:PORT or *.DOMAIN through an HTTP proxy; may be repeated")
	flags.StringVar(&s.Image, "image", "", "the container `IMAGE` of tasks that name none; for apptainer, a folder or a SIF file")
	flags.StringVar(&s.Engine, "container-engine", "", "the docker, podman or apptainer `COMMAND` (default: the first that works)")
	flags.StringArrayVar(&s.EngineArgs, "container-arg", nil, "one more `ARGUMENT` for the engine's run or exec command; may be repeated")
	flags.StringVar(&s.Command, "sandbox-command", "", "for --sandbox remote: the `COMMAND` that runs a program on the other machine, such as 'ssh HOST'")
	flags.StringVar(&s.RemoteKind, "remote-sandbox", "", "for --sandbox remote: the `KIND` of isolation on the other machine (default auto)")
	flags.DurationVar(&s.RemoteTimeout, "remote-timeout", sandbox.DefaultRemoteTimeout, "fail a rollout whose remote sandbox is silent for this `DURATION`")
	flags.Var(limitFlag[int64]{&s.DiskLimit, parseSize}, "disk-limit",
		fmt.Sprintf("the `SIZE` of what a sandbox may write, or none (default %dG)", sandbox.DefaultDiskLimit>>30))
	flags.Var(limitFlag[int64]{&s.MemoryLimit, parseSize}, "memory-limit",
		fmt.Sprintf("the `SIZE` of a sandbox's memory, or none (default %dG)", sandbox.DefaultMemoryLimit>>30))
	flags.Var(limitFlag[int]{&s.PidsLimit, parseCount}, "pids-limit",
		fmt.Sprintf("a sandbox may have `N` processes and threads, or none for any number (default %d)", sandbox.DefaultPidsLimit))
}

// limitFlag is one of the limits of [rollout.Sandbox].
type limitFlag[N int | int64] struct {
	limit *N
	parse func(string) (N, error)
}

func (f limitFlag[N]) Type() string { return "string" }

func (f limitFlag[N]) Set(text string) (err error) {
	if text == "none" {
		*f.limit = sandbox.NoLimit
		return nil
	}
	*f.limit, err = f.parse(text)
	return err
}

// String gives what Set takes, since a run stores its flags by it.
func (f limitFlag[N]) String() string {
	_, isSize := any(f.limit).(*int64)
	switch {
	case f.limit == nil || *f.limit == 0:
		return ""
	case *f.limit < 0:
		return "none"
	case isSize:
		return strconv.FormatFloat(float64(*f.limit)/1024, 'f', -1, 64) + "K"
	}
	return fmt.Sprint(*f.limit)
}

func parseSize(text string) (int64, error) {
	if size := tasks.ParseSize(text); size > 0 {
		return size, nil
	}
	return 0, errors.New("give a size with its unit, such as 512M or 20G, or none")
}

func parseCount(text string) (int, error) {
	if n, err := strconv.Atoi(text); err == nil && n > 0 {
		return n, nil
	}
	return 0, errors.New("give a number above 0, or none")
}
