package sandbox

import (
	"context"
	"io"
	"os/exec"
	"path/filepath"

	"github.com/interpose/interpose/internal/proc"
)

// bareArgument tells an init that it has no namespaces of its own.
const bareArgument = "bare"

// bare starts an init as an ordinary process. It is the kind None on the far side of a remote sandbox.
type bare struct{}

func (bare) resolve(_ context.Context, spec Spec) (plan, error) {
	home, temp := filepath.Join(spec.Dir, "home"), filepath.Join(spec.Dir, "tmp")
	spec.Ordinary, spec.Secludes, spec.SecludedFolders = false, false, nil
	spec.Workdir, spec.Volumes = spec.Workspace, nil
	for _, folder := range []string{home, temp, spec.Workspace} {
		spec.Volumes = append(spec.Volumes, Volume{Source: folder, Target: folder})
	}
	return plan{Spec: spec, Bare: true, StartDir: spec.Workspace, Home: home, Temp: temp}, nil
}

// launch gives the init a reaper, since its own death would not end what it has started.
func (bare) launch(_ context.Context, spec plan, output io.Writer) (link, error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return link{}, err
	}
	defer theirs.Close()
	cmd := &exec.Cmd{Path: spec.init, Args: []string{initPath, bareArgument}, Stdin: theirs, Stdout: theirs, Stderr: output}
	process, err := proc.Start(cmd)
	if err != nil {
		ours.Close()
		return link{}, err
	}
	return link{ours, func() {
		ours.Close()
		process.End()
	}}, nil
}
