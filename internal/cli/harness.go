package cli

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/harnesses"
)

// harnessFlags chooses the agent.
type harnessFlags struct {
	name      string
	opts      harnesses.Options
	env       []string
	mcpConfig string
}

func (f *harnessFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.name, "harness", "bash", "the `AGENT`: bash, claude, codex, gemini, mini, opencode, pi, qwen, a profile FILE.toml, command, or chat for none")
	flags.StringVar(&f.opts.Bin, "harness-bin", "", "the agent's program, a `PATH` (otherwise it is looked for on PATH)")
	flags.StringVar(&f.opts.Command, "harness-command", "", "for the command harness: `SHELL` text to run, with the prompt on stdin and in $INTERPOSE_PROMPT")
	flags.StringArrayVar(&f.opts.Args, "harness-arg", nil, "one more `ARGUMENT` for the agent; may be repeated")
	flags.StringArrayVar(&f.env, "harness-env", nil, "`NAME=VALUE` for the agent and its tools, or NAME to pass on your own; may be repeated")
	flags.StringVar(&f.mcpConfig, "mcp-config", "", "for claude and codex: a JSON `FILE` with an \"mcpServers\" object")
	flags.IntVar(&f.opts.ContextWindow, "context-window", 0, "how many `TOKENS` the model holds, so that the agent compacts in time")
}

// harness finds the agent and logs its warning, if it has one.
func (f *harnessFlags) harness(cmd *cobra.Command) (harnesses.Harness, error) {
	opts, err := f.options()
	if err != nil {
		return nil, usageError{err}
	}
	h, err := harnesses.New(cmd.Context(), f.name, opts)
	if err != nil {
		return nil, usageError{err}
	}
	if warning := h.Info().Warning; warning != "" {
		log := logger(cmd)
		log.Warn().Msg(warning)
	}
	return h, nil
}

func (f *harnessFlags) options() (_ harnesses.Options, err error) {
	opts := f.opts
	for _, pair := range f.env {
		if !strings.Contains(pair, "=") {
			value, ok := os.LookupEnv(pair)
			if !ok {
				return opts, fmt.Errorf("--harness-env: %q is not set; set it, or give NAME=VALUE", pair)
			}
			pair += "=" + value
		}
		opts.Env = append(opts.Env, pair)
	}
	if f.mcpConfig != "" {
		opts.MCPServers, err = readMCPConfig(f.mcpConfig)
	}
	return opts, err
}
