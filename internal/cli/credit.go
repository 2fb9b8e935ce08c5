package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/credit"
	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/trace"
)

// creditFlags are the flags of "interpose credit".
type creditFlags struct {
	run  string
	json bool
}

func creditCommands() []*cobra.Command {
	var f creditFlags
	cmd := &cobra.Command{
		Use:   "credit ID",
		Short: "Show what each turn of a rollout was worth, from its forks",
		Long: `Print the value of a rollout after each turn, which is the mean reward of the forks
made there, and mark the turn that decided the outcome. It runs nothing: make the
forks with 'interpose fork ID --turn all -n N'.`,
		Example: "  interpose credit 3f2a91c0 --json",
		Args:    cobra.ExactArgs(1),
		RunE:    func(cmd *cobra.Command, args []string) error { return f.print(cmd, cmd.OutOrStdout(), args[0]) },
	}
	cmd.Flags().StringVar(&f.run, "run", "", "count the forks that were made like those of this `RUN` (default: most like the rollout)")
	cmd.Flags().BoolVar(&f.json, "json", false, "print the values as one JSON object")
	return []*cobra.Command{cmd}
}

func (f creditFlags) print(cmd *cobra.Command, out io.Writer, prefix string) error {
	store, err := readStore(cmd)
	if err != nil {
		return err
	}
	defer store.Close()
	ids, err := resolveIDs(store, []string{prefix})
	if err != nil {
		return err
	}
	parent, err := store.Trace(ids[0])
	if err != nil {
		return err
	}
	if f.run != "" {
		f.run, err = resolveRun(store, f.run)
		if err != nil {
			return err
		}
	}
	measured, err := credit.Measure(store, parent, f.run)
	if errors.Is(err, credit.ErrNotOfRun) {
		return usagef("--run: %w", err)
	}
	if err != nil {
		return err
	}

	switch {
	case f.json:
		return json.NewEncoder(out).Encode(measured.Report())
	case len(measured.Values) == 0:
		return fmt.Errorf("rollout %.8s has no forks; make some with: interpose fork%s %.8[1]s --turn all -n 16", parent.ID, dbOption(cmd))
	}
	printCredit(out, measured.Report(), parent)
	return nil
}

func printCredit(out io.Writer, report credit.Report, parent *trace.Trace) {
	figure := func(format string, number *float64) string {
		if number == nil {
			return "-"
		}
		return fmt.Sprintf(format, *number)
	}
	deeds := deedsOfTurns(parent)
	verdict := "No turn stands out from the noise of these forks."
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "TURN\tFORKS\tVALUE\tSTDERR\t95% INTERVAL\tCHANGE\t\tWHAT IT DID")
	changes := 0
	for i, v := range report.Values {
		interval, mark := "-", ""
		if v.Low != nil {
			interval = fmt.Sprintf("%.3f to %.3f", *v.Low, *v.High)
		}
		if v.Change != nil {
			changes++
		}
		if report.DecidingTurn != nil && *report.DecidingTurn == v.Turn {
			mark = "◆"
			verdict = fmt.Sprintf("◆ Turn %d decided the outcome: it moved the value from %.3f to %.3f.", v.Turn, *report.Values[i-1].Value, *v.Value)
		}
		fmt.Fprintf(table, "%d\t%d\t%s\t%s\t%s\t%s\t%s\t%s\n", v.Turn, v.Forks, figure("%.3f", v.Value), figure("%.3f", v.StdErr),
			interval, figure("%+.3f", v.Change), mark, oneLine(deeds[v.Turn], 50))
	}
	_ = table.Flush() // as with the lines below, a closed output is not this command's fault
	if changes == 0 {
		verdict = "No turn's change is known: that of turn K needs forks with a reward at K-1 and at K."
	}
	fmt.Fprintf(out, "\n%s\n", verdict)
	for _, warning := range report.Warnings {
		fmt.Fprintf(out, "note: %s\n", transcript.Escape(warning))
	}
}

// deedsOfTurns returns, by turn, the calls that the model made or else what it said.
func deedsOfTurns(t *trace.Trace) map[int]string {
	deeds := map[int]string{0: "(the prompt)"}
	for id, turn := range credit.TurnOfNodes(t) {
		if turn == 0 {
			continue
		}
		message := t.Nodes[id].Message
		var calls []string
		for _, call := range message.ToolCalls {
			calls = append(calls, call.Name+" "+call.Arguments)
		}
		deeds[turn] += " " + cmp.Or(strings.Join(calls, " "), message.Text())
	}
	return deeds
}
