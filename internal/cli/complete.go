package cli

import (
	"github.com/spf13/cobra"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/export"
	"github.com/interpose/interpose/internal/sandbox"
)

// offerChoices makes the shell complete the values of the flags that have a
// fixed set, in cmd and the commands below it.
func offerChoices(cmd *cobra.Command) {
	for name, values := range map[string][]string{
		"approvals": {"terminal", "api"},
		"color":     {"auto", "always", "never"},
		"enforce":   texts(interception.Hook, interception.Withhold),
		"engine":    {"none", "auto", "vllm", "sglang", "llamacpp"},
		"format":    texts(export.Formats...),
		"harness":   {"bash", "chat", "claude", "codex", "command"},
		"log-level": {"debug", "info", "warn", "error"},
		"model-api": {"chat", "native"},
		"sandbox":   {sandbox.Auto, sandbox.None, sandbox.Bwrap, sandbox.Container, sandbox.Apptainer, sandbox.Remote},
		"sort":      listSortKeys,
		"status":    texts(allStatuses...),
	} {
		// This fails only for a flag that cmd lacks, or has from its parent.
		_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp))
	}
	for _, sub := range cmd.Commands() {
		offerChoices(sub)
	}
}

func texts[T ~string](values ...T) []string {
	all := make([]string, len(values))
	for i, value := range values {
		all[i] = string(value)
	}
	return all
}
