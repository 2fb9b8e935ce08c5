package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/bashagent"
	"github.com/interpose/interpose/internal/mcpsse"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/toolhook"
)

func agentCommands() []*cobra.Command {
	return []*cobra.Command{scriptModelCommand(), hookCommand(), mcpBridgeCommand(), {
		Use:    "bash-agent",
		Short:  "The bash harness's agent, which run starts",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return bashagent.Main(cmd.Context(), cmd.InOrStdin(), cmd.OutOrStdout())
		},
	}}
}

func mcpBridgeCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "mcp-sse URL",
		Short:  "Speak MCP on the standard streams for a server that speaks it by server-sent events",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			var headers map[string]string
			if err := json.Unmarshal([]byte(cmp.Or(os.Getenv(mcpsse.HeadersVariable), "{}")), &headers); err != nil {
				return fmt.Errorf("%s: %w", mcpsse.HeadersVariable, err)
			}
			return mcpsse.Bridge(cmd.Context(), args[0], headers, cmd.InOrStdin(), cmd.OutOrStdout())
		},
	}
}

func scriptModelCommand() *cobra.Command {
	var listen string
	cmd := &cobra.Command{
		Use:   "script-model [FILE]",
		Short: "Serve a scripted stand-in for a model, to try interceptors with",
		Long: `Serve Chat Completions from a script, and print {"url": ...} when ready.
With no FILE it plays a short conversation that writes hello.txt. A script is TOML:

  [[conversation]]
  prompt = "text that the user's message contains"
  steps = [
    { say = "Looking.", shell = ["ls", "cat README"] },
    { say = "Done." },
  ]`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			script := scripted.Default()
			if len(args) > 0 {
				if script, err = scripted.Load(args[0]); err != nil {
					return usageError{err}
				}
			}
			url, stop, err := (&scripted.Model{Next: script.Next}).Listen(listen)
			if err != nil {
				return err
			}
			defer stop()
			if err := json.NewEncoder(cmd.OutOrStdout()).Encode(map[string]string{"url": url}); err != nil {
				return err
			}
			<-cmd.Context().Done()
			return nil
		},
	}
	cmd.Flags().StringVar(&listen, "listen", "127.0.0.1:0", "serve the script at `HOST:PORT`")
	return cmd
}

// hookCommand is hidden so that it reads no interpose.toml: it runs in the
// workspace, which the policy writes.
func hookCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "hook [codex|claude-code]",
		Short: "Pass an agent's hook event to a rollout's /tool",
		Long: `Read a hook event on stdin, put it to the rollout at $INTERPOSE_URL with the key
$INTERPOSE_API_KEY, and print the answer. Any failure is a denial, and so is
silence for $INTERPOSE_HOOK_TIMEOUT (default 9m; keep it below the agent's own
timeout for the hook). The agent is codex unless another is named.`,
		Hidden: true,
		// A wrong flag is a failure like any other, and must end in a denial.
		DisableFlagParsing: true,
		Run: func(cmd *cobra.Command, args []string) {
			if slices.Contains(args, "--help") {
				_ = cmd.Help()
				return
			}
			answer, err := relayHook(cmd.Context(), cmd.InOrStdin(), args)
			if err != nil {
				fmt.Fprintln(cmd.ErrOrStderr(), "interpose hook:", err)
				answer = agent.Codex.Hook.Deny("") // Both agents read it.
			}
			fmt.Fprintf(cmd.OutOrStdout(), "%s\n", answer)
		},
	}
}

func relayHook(ctx context.Context, in io.Reader, args []string) ([]byte, error) {
	hook := agent.Codex.Hook
	if len(args) > 0 && args[0] == agent.Claude.Hook.Name {
		hook = agent.Claude.Hook
	}
	if len(args) > 0 && !slices.Equal(args, []string{hook.Name}) {
		return nil, errors.New("name one agent: codex or claude-code")
	}
	// The transport uses no proxy, whatever the agent's environment says.
	client := toolhook.Client{
		URL: os.Getenv("INTERPOSE_URL"), Key: os.Getenv("INTERPOSE_API_KEY"),
		HTTP: &http.Client{Transport: &http.Transport{}},
	}
	if client.URL == "" || client.Key == "" {
		return nil, errors.New("set INTERPOSE_URL and INTERPOSE_API_KEY to the rollout's url and api_key")
	}
	timeout, err := time.ParseDuration(cmp.Or(os.Getenv("INTERPOSE_HOOK_TIMEOUT"), "9m"))
	if err != nil {
		return nil, fmt.Errorf("INTERPOSE_HOOK_TIMEOUT: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	event, err := io.ReadAll(in)
	if err != nil {
		return nil, err
	}
	return client.Relay(ctx, hook.Name, event)
}
