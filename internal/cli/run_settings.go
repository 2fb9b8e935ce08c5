package cli

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/internal/adapter"
	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/storage"
)

// unstoredFlags belong to one call of a command, not to the run.
var unstoredFlags = []string{"config", "db", "log-level", "log-json", "json", "resume", "listen", "tls-cert", "tls-key"}

// pathFlags may name a file, which the run has to find again from any folder.
var pathFlags = []string{"workspace", "mount", "hide", "interceptor", "environment", "scorer", "harness-bin", "mcp-config", "model-script", "container-engine"}

// specFlags only fill in a [run.Spec]. They are not restored, since a Spec inherits by itself.
var specFlags = []string{
	"rollouts", "turn", "agent-model", "stop-after", "sampling", "max-turns", "max-tokens-total", "timeout",
	"prompt-field", "prompt-template", "id-field", "system", "setup", "check", "only", "skip", "limit", "skip-unsupported",
}

// recordFlags returns the flags that cmd was given, on the command line or in the settings file, as a run stores them.
func recordFlags(cmd *cobra.Command) run.Record {
	record := run.Record{Command: cmd.Name(), Version: version, Flags: map[string][]string{}}
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if !flag.Changed || slices.Contains(unstoredFlags, flag.Name) {
			return
		}
		for _, value := range flagValues(flag) {
			if mayBeSecret(flag.Name, value) {
				record.Withheld = append(record.Withheld, flag.Name)
				return
			}
		}
		record.Flags[flag.Name] = storedValues(flag)
	})
	return record
}

// storedValues returns a flag's values in a form that holds from any folder.
func storedValues(flag *pflag.Flag) []string {
	values := flagValues(flag)
	for i, value := range values {
		if flag.Name == "harness" {
			values[i] = agent.FullName(value)
		}
		if slices.Contains(pathFlags, flag.Name) {
			values[i] = run.Absolute(value)
			for _, file := range adapter.Files([]string{value}) { // it stands after the spec's options
				values[i] = strings.TrimSuffix(strings.TrimSpace(value), file) + run.Absolute(file)
			}
		}
	}
	return values
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func mayBeSecret(flag, value string) bool {
	switch flag {
	case "prompt", "prompt-template", "system", "setup", "check", "sampling": // the trace holds them
		return false
	case "harness-env":
		return strings.Contains(value, "=")
	}
	if _, address, isURL := strings.Cut(value, "://"); isURL && strings.Contains(address, "?") {
		return true
	}
	return redact.Secrets(value, os.Getenv("INTERPOSE_MODEL_KEY"), os.Getenv("INTERPOSE_ADMIN_KEY")) != value
}

// restoreFlags gives each flag of cmd that is not set, and not named in skip, the
// value that it had in a stored run. What the run hid stays hidden.
func restoreFlags(cmd *cobra.Command, store *storage.Store, record run.Record, skip ...string) error {
	if cmd.Flags().Changed("model-url") || cmd.Flags().Changed("model-script") {
		skip = append(slices.Clip(skip), "model-url", "model-script") // either takes the place of both
	}
	wanted := func(name string) bool {
		return cmd.Flag(name) != nil && !cmd.Flag(name).Changed && !slices.Contains(skip, name)
	}
	for _, name := range record.Withheld {
		if wanted(name) {
			return usagef("the run was given --%s, which was not stored because it may hold a secret: give it again", name)
		}
	}
	sameWorkspace := wanted("workspace")
	for _, name := range slices.Sorted(maps.Keys(record.Flags)) {
		if !wanted(name) || slices.Contains(specFlags, name) {
			continue
		}
		for _, value := range record.Flags[name] {
			if err := cmd.Flags().Set(name, value); err != nil {
				return fmt.Errorf("the run's stored settings: %w", err)
			}
		}
	}
	for _, path := range record.Hidden {
		_ = cmd.Flags().Set("hide", path) // a list of strings takes any
	}
	if !sameWorkspace {
		return nil
	}
	dir := flagText(cmd, "workspace")
	digest, err := run.WorkspaceDigest(store, dir, hiddenFiles(cmd))
	if err == nil && digest != record.WorkspaceDigest {
		return usagef("%s has changed since the run started from it: undo that, or give --workspace to use a folder as it is now", dir)
	}
	return err
}
