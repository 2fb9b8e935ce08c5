package cli

import (
	"crypto/sha256"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/internal/run"
)

// neutralFlags have no bearing on a reward, or are accounted for by a [run.Spec], as the specFlags are.
var neutralFlags = []string{
	"harness", "enforce", "model", "hide", "keep", "concurrency", "retries", "model-retries", "model-stream",
	"sync", "keep-alive", "max-rollouts", "max-in-flight",
}

// hostConditions returns a digest of how cmd runs and scores rollouts with the model
// of this name: of its flags, and of what is in the files of its interceptors and scorers.
func hostConditions(cmd *cobra.Command, model string) string {
	digest := sha256.New()
	fmt.Fprintf(digest, "%q", model)
	var shared pflag.FlagSet // those that run, fork and serve all have
	new(runnerFlags).register(&shared)
	new(serverFlags).register(&shared)
	shared.SortFlags = true
	shared.VisitAll(func(unset *pflag.Flag) {
		flag := cmd.Flag(unset.Name)
		if flag == nil || flag.Value.String() == unset.Value.String() {
			return
		}
		if !slices.Contains(neutralFlags, flag.Name) && !slices.Contains(specFlags, flag.Name) {
			fmt.Fprintf(digest, "%s%q", flag.Name, storedValues(flag))
		}
	})
	for _, name := range []string{"interceptor", "environment", "scorer", "model-script"} {
		if flag := cmd.Flag(name); flag != nil {
			for _, file := range run.ScriptFiles(storedValues(flag)) {
				if info, err := os.Stat(file); err == nil && info.Mode().IsRegular() { // a pipe can be read only once
					content, _ := os.ReadFile(file) // whatever needs the file reports its faults
					digest.Write(content)
				}
			}
		}
	}
	return fmt.Sprintf("%x", digest.Sum(nil))
}
