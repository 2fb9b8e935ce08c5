package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/upstream"
	"github.com/interpose/interpose/rollout"
)

func doctorCommands() []*cobra.Command {
	var flags modelFlags
	var boxes rollout.Sandbox
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the model server, agents, sandboxes and Python, and say how to mend each",
		Long: `Check the model server, agents, sandboxes and Python, and say how to mend each.

Each line is "ok", "warn", "no" (absent, and needed only if you use it) or "FAIL"
(the given flags cannot work). The exit code is 1 if anything failed. The model
is asked for a few short samples.`,
		Example: "  interpose doctor --model-url http://localhost:8000 --engine auto --splice",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			model, err := flags.model(cmd)
			if err != nil {
				return err
			}
			named, err := namedModels(cmd)
			if err != nil {
				return err
			}
			if chosen, ok := named[model.Name]; ok {
				model = chosen
			}
			ctx, failed := cmd.Context(), false
			report := func(f upstream.Finding) {
				failed = failed || f.Verdict == upstream.Failure
				fmt.Fprintf(cmd.OutOrStdout(), "%-4s  %-10s  %s\n", f.Verdict, f.Subject, strings.Join(strings.Fields(f.Text), " "))
				if f.Cure != "" {
					fmt.Fprintf(cmd.OutOrStdout(), "%18s%s\n", "", f.Cure)
				}
			}
			if len(model.URLs) == 0 {
				report(upstream.Finding{Subject: "model", Verdict: upstream.Absent, Text: "not checked", Cure: "Give --model-url."})
			}
			if err := upstream.Diagnose(ctx, upstream.Config(model), report); err != nil {
				return err
			}
			report(diagnoseAgent(ctx, "claude"))
			report(diagnoseAgent(ctx, "codex"))
			diagnoseSandboxes(ctx, boxes, report)
			report(diagnosePython(ctx))
			if failed {
				return exitCode(1)
			}
			return ctx.Err()
		},
	}
	flags.register(cmd.Flags())
	registerModels(cmd.Flags())
	registerSandbox(cmd.Flags(), &boxes)
	return []*cobra.Command{cmd}
}

func diagnoseAgent(ctx context.Context, name string) upstream.Finding {
	h, err := harnesses.New(ctx, name, harnesses.Options{})
	switch {
	case err != nil:
		return upstream.Finding{Subject: name, Verdict: upstream.Absent, Text: err.Error()}
	case h.Info().Warning != "":
		return upstream.Finding{Subject: name, Verdict: upstream.Warning, Text: h.Info().Warning}
	}
	return upstream.Finding{Subject: name, Verdict: upstream.OK, Text: "found, in a tested version"}
}

// diagnoseSandboxes tries the sandbox that the flags name, or for auto each kind on this machine.
func diagnoseSandboxes(ctx context.Context, flags rollout.Sandbox, report func(upstream.Finding)) {
	cures := map[string]string{
		sandbox.Bwrap:     "For --sandbox bwrap, install bubblewrap and allow user namespaces.",
		sandbox.Container: "For --sandbox container, install and start Podman or Docker.",
		sandbox.Apptainer: "For --sandbox apptainer, install Apptainer and allow user namespaces.",
	}
	kinds, verdict := []string{flags.Kind}, upstream.Failure
	if flags.Kind == sandbox.Auto {
		kinds, verdict = []string{sandbox.Bwrap, sandbox.Container, sandbox.Apptainer}, upstream.Absent
	}
	unlimited := flags.Kind == sandbox.None
	for _, kind := range kinds {
		flags.Kind = kind
		boxes, err := sandbox.New(ctx, sandbox.Config(flags), nil)
		if err != nil {
			report(upstream.Finding{Subject: kind, Verdict: verdict, Text: err.Error(), Cure: cures[kind]})
			unlimited = unlimited || kind == sandbox.Bwrap && len(kinds) > 1 // auto is then none
			continue
		}
		finding := upstream.Finding{Subject: kind, Verdict: upstream.OK, Text: "works"}
		switch {
		case boxes.IsRemote() && boxes.Kind == sandbox.None:
			finding.Verdict, finding.Text = upstream.Warning, "works, and nothing confines commands on the other machine"
		case boxes.IsRemote():
			finding.Text = "works, with " + boxes.Kind + " on the other machine"
		case kind == sandbox.Apptainer && flags.Image == "":
			finding.Text = "found; give --image to try it"
		}
		report(finding)
	}
	if unlimited {
		report(upstream.Finding{Subject: "limits", Verdict: upstream.Warning, Text: sandbox.NoLimitsNotice})
	}
}

func diagnosePython(ctx context.Context) upstream.Finding {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	const script = "import sys; print('Python', sys.version.split()[0], 'at', sys.executable); sys.exit(sys.version_info < (3, 9))"
	out, err := exec.CommandContext(ctx, cmp.Or(os.Getenv("INTERPOSE_PYTHON"), "python3"), "-I", "-c", script).Output()
	if err != nil {
		return upstream.Finding{
			Subject: "python3", Verdict: upstream.Absent, Text: cmp.Or(string(out), err.Error()),
			Cure: "For .py interceptors and rewards, install Python 3.9 or later, or name one in INTERPOSE_PYTHON.",
		}
	}
	return upstream.Finding{Subject: "python3", Verdict: upstream.OK, Text: string(out)}
}
