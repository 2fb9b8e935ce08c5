package cli

import (
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/export"
	"github.com/interpose/interpose/internal/transcript"
)

type exportFlags struct {
	filterFlags
	opts   export.Options
	output string
}

func exportCommands() []*cobra.Command {
	var f exportFlags
	cmd := &cobra.Command{
		Use:   "export [ID...]",
		Short: "Write rollouts for a trainer or a scorer",
		Long: `Write rollouts as JSON Lines, oldest first, and report on stderr what was left out.
It may be used while a run is writing to the store. The formats are:

  trace      everything recorded, a line for each rollout
  samples    token ids, loss mask and logprobs, a line for each training row
  parquet    the same rows as Parquet; also chosen by an output named *.parquet
  messages   conversations for supervised fine-tuning
  atif       Harbor's trajectories
  verifiers  the episodes of verifiers' traces.jsonl
  tables     flat Parquet tables for DuckDB or pandas, in the folder of -o`,
		Example: `  interpose export 3f2a
  interpose export --format samples --run latest --advantages -o rows.parquet
  interpose export --format messages --min-reward 1 -o sft.jsonl`,
		RunE: f.export,
	}
	flags := cmd.Flags()
	f.register(flags)
	flags.StringVar((*string)(&f.opts.Format), "format", string(export.Trace), "the `FORMAT` to write")
	flags.StringVarP(&f.output, "output", "o", "", "write to `FILE`, which appears only once it is whole")
	flags.BoolVar(&f.opts.AllBranches, "all-branches", false, "also write side calls, and abandoned and replaced replies")
	flags.BoolVar(&f.opts.Advantages, "advantages", false, "add each rollout's advantage within its group to its samples")
	flags.BoolVar(&f.opts.TurnAdvantages, "turn-advantages", false, "add the change in value across each turn, as 'fork --turn all' measured it")
	return []*cobra.Command{cmd}
}

func (f *exportFlags) options() (export.Options, error) {
	opts := f.opts
	if !slices.Contains(export.Formats, opts.Format) {
		return opts, usagef("--format: %q is not one of %s", opts.Format, export.Formats)
	}
	if opts.Format == export.Tables && (f.output == "" || f.output == "-") {
		return opts, usagef("--format tables writes several files; name their folder with -o")
	}
	rows := opts.Format == export.Samples || opts.Format == export.Parquet
	if strings.EqualFold(filepath.Ext(f.output), ".parquet") {
		if !rows {
			return opts, usagef("only samples can be written as Parquet; add --format samples, or name the output *.jsonl")
		}
		opts.Format = export.Parquet
	}
	if opts.Advantages && !rows {
		return opts, usagef("--advantages needs --format samples")
	}
	if opts.TurnAdvantages && !rows {
		return opts, usagef("--turn-advantages needs --format samples")
	}
	return opts, nil
}

func (f *exportFlags) export(cmd *cobra.Command, args []string) error {
	opts, err := f.options()
	if err != nil {
		return err
	}
	store, err := readStore(cmd)
	if err != nil {
		return err
	}
	defer store.Close()
	if opts.Filter, err = f.filter(cmd, store); err != nil {
		return err
	}
	if opts.Filter.IDs, err = resolveIDs(store, args); err != nil {
		return err
	}
	var report export.Report
	write := func(w io.Writer) (err error) {
		report, err = export.Write(cmd.Context(), w, store, opts)
		return err
	}
	switch {
	case opts.Format == export.Tables:
		err = writeTables(f.output, store.Path(), func(files map[string]io.Writer) (err error) {
			report, err = export.WriteTables(cmd.Context(), files, store, opts.Filter)
			return err
		})
	case f.output == "" || f.output == "-":
		err = write(cmd.OutOrStdout())
	default:
		err = writeExport(f.output, store.Path(), write)
	}
	if err != nil {
		return err
	}
	records := transcript.Count(report.Records, "line")
	switch opts.Format {
	case export.Parquet:
		records = transcript.Count(report.Records, "row")
	case export.Tables:
		records = transcript.Count(len(export.TableNames), "table")
	}
	cmd.PrintErrf("exported %s from %s\n", records, transcript.Count(report.Rollouts, "rollout"))
	for _, note := range report.Notes {
		cmd.PrintErrln(transcript.Escape(note.String()))
	}
	if report.Unreadable > 0 {
		return exitCode(1)
	}
	return nil
}
