package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// topics sorts the flags of the commands that host rollouts. Those that it does not name come last.
var topics = []struct{ title, flags string }{
	{"Tasks", "prompt prompt-field prompt-template id-field system setup setup-timeout workspace only skip limit skip-unsupported"},
	{"The run", "turn rollouts concurrency resume retries stop-after json"},
	{"Serving", "listen public-url session-header allow-runs tls-cert tls-key idle-timeout drain-timeout drain-idle exit-with-stdin pprof"},
	{"The model", "model-url model model-script sampling engine splice models agent-model model-api model-stream model-retries model-timeout finish-reason overflow-text"},
	{"The agent", "harness environment context-window harness-bin harness-command harness-arg harness-env mcp-config"},
	{"Interceptors", "interceptor watch track-files enforce approvals approval-timeout judge-url judge-model"},
	{"Rewards", "check scorer weight failure-reward pass-reward score-timeout"},
	{"Limits of a rollout", "max-turns max-tokens-total timeout memory-limit disk-limit pids-limit"},
	{"The sandbox", "sandbox mount hide allow-host keep overlay image container-engine container-arg sandbox-command remote-sandbox remote-timeout"},
	{"The proxy", "sync keep-alive max-body max-rollouts max-in-flight"},
}

// helpByTopic gives each of these commands a help that opens with its examples, and has its flags by topic.
func helpByTopic(cmds []*cobra.Command) []*cobra.Command {
	for _, cmd := range cmds {
		cmd.SetHelpFunc(func(cmd *cobra.Command, _ []string) {
			fmt.Fprintf(cmd.OutOrStdout(), "Examples:\n%s\n\n%s\n\nUsage:\n  %s\n%s", cmd.Example, cmd.Long, cmd.UseLine(), flagsByTopic(cmd))
		})
	}
	return cmds
}

func flagsByTopic(cmd *cobra.Command) string {
	var b strings.Builder
	listed := map[string]bool{}
	list := func(title string, names []string) {
		set := pflag.NewFlagSet(title, pflag.ContinueOnError)
		set.SortFlags = false
		for _, name := range names {
			if flag := cmd.Flag(name); flag != nil && !listed[name] {
				set.AddFlag(flag)
				listed[name] = true
			}
		}
		if set.HasAvailableFlags() {
			fmt.Fprintf(&b, "\n%s:\n%s", title, set.FlagUsages())
		}
	}
	for _, topic := range topics {
		list(topic.title, strings.Fields(topic.flags))
	}
	var all []string
	add := func(flag *pflag.Flag) { all = append(all, flag.Name) }
	cmd.InheritedFlags().VisitAll(add)
	cmd.LocalFlags().VisitAll(add)
	list("General", all)
	return b.String()
}
