// Package cli is the interpose command line. Each command has a file of its own.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/storage"
)

// Main runs the command line and returns the exit code: 0, 1 if the work
// failed, or 2 if it was asked for wrongly.
func Main(args []string) int {
	// The first signal asks for an orderly end; after it, a second one kills.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop)

	started := false
	root := rootCommand(&started)
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if code, ok := errors.AsType[exitCode](err); ok {
		return int(code)
	}
	fmt.Fprintln(os.Stderr, "interpose:", err)
	if !started {
		fmt.Fprintf(os.Stderr, "See '%s --help'.\n", cmd.CommandPath())
	}
	_, misused := errors.AsType[usageError](err)
	_, refused := errors.AsType[*run.Refusal](err)
	if misused || refused || !started || errors.Is(err, storage.ErrInvalidQuery) {
		return 2
	}
	return 1
}

func rootCommand(started *bool) *cobra.Command {
	root := &cobra.Command{
		Use:   "interpose",
		Short: "An interception proxy for RL rollouts",
		Long: `interpose sits between an agent and its model. Interceptors block, answer,
rewrite or end what crosses, and every turn is recorded for scoring and training.

Every flag is also a key of interpose.toml, and the flag wins.`,
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			err := errors.Join(applySettings(cmd), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
			*started = err == nil
			return err
		},
	}
	addGlobalFlags(root)
	addVersion(root)
	group := func(title string, cmds ...[]*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, cmd := range slices.Concat(cmds...) {
			cmd.GroupID = title
			root.AddCommand(cmd)
		}
	}
	group("Make rollouts", helpByTopic(slices.Concat(runCommands(), serveCommands(), forkCommands())))
	group("Work with recorded ones", storeCommands(), exportCommands(), creditCommands(), viewCommands(), checkCommands())
	root.AddCommand(slices.Concat(doctorCommands(), agentCommands())...)
	offerChoices(root)
	return root
}

// usageError is a fault in how the command was asked for: its flags, settings
// or input files. It exits with 2.
type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// exitCode ends the command with this code and no further message.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprintf("exit code %d", int(c)) }
