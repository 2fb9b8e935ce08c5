package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// checksAtOnce is how many rollouts are checked at once, for handlers that wait on a judge.
const checksAtOnce = 16

func checkCommands() []*cobra.Command {
	var (
		interceptors interceptorFlags
		filter       filterFlags
		asJSON       bool
	)
	cmd := &cobra.Command{
		Use:   "check [ID...]",
		Short: "Show what interceptors would have done to stored rollouts",
		Long: `Run interceptors over stored rollouts, and print what they would have blocked,
rewritten or ended. No tool runs, nothing is sampled, and the store is only read.
The exit code is 1 if an interceptor failed.`,
		Example: "  interpose check --interceptor policy.py\n  interpose check --interceptor policy.toml --run latest --json",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(interceptors.specs) == 0 {
				return usagef("there is nothing to check; name an interceptor with --interceptor")
			}
			store, err := readStore(cmd)
			if err != nil {
				return err
			}
			defer store.Close()
			ids, err := idsToCheck(cmd, store, &filter, args)
			if err != nil {
				return err
			}
			loaded, err := interceptors.load(cmd.Context(), cmd, interception.Model{})
			if err != nil {
				return err
			}
			defer loaded.Close()
			return reportChecks(cmd, checkAll(cmd.Context(), store, ids, loaded.Interceptors), asJSON)
		},
	}
	flags := cmd.Flags()
	interceptors.register(flags)
	flags.StringVar(&filter.Run, "run", "", "check only the run with this `ID` or ID prefix; \"latest\" is the newest")
	flags.StringVar(&filter.TaskID, "task", "", "check only the task with this `ID`")
	flags.BoolVar(&asJSON, "json", false, "print one JSON line for each finding")
	return []*cobra.Command{cmd}
}

func idsToCheck(cmd *cobra.Command, store *storage.Store, flags *filterFlags, prefixes []string) (ids []string, _ error) {
	if len(prefixes) > 0 {
		if flags.Run != "" || flags.TaskID != "" {
			return nil, usagef("give either IDs, or --run and --task")
		}
		return resolveIDs(store, prefixes)
	}
	filter, err := flags.filter(cmd, store)
	if err != nil {
		return nil, err
	}
	for summary, err := range store.List(filter) {
		if err != nil {
			return nil, err
		}
		ids = append(ids, summary.ID)
	}
	return ids, nil
}

type checked struct {
	trace.Summary
	findings []interception.Finding
	err      error
}

// checkAll yields the results in the order of ids.
func checkAll(ctx context.Context, store *storage.Store, ids []string, interceptors []interception.Interceptor) iter.Seq[checked] {
	check := func(ctx context.Context, id string) checked {
		t, err := store.Trace(id)
		if err != nil {
			return checked{err: err}
		}
		findings, err := interception.Check(ctx, t, interceptors)
		return checked{t.Summary, findings, err}
	}
	return func(yield func(checked) bool) {
		ctx, cancel := context.WithCancel(ctx)
		var running []chan checked
		defer func() {
			cancel()
			for _, result := range running {
				<-result
			}
		}()
		for len(ids)+len(running) > 0 {
			for ; len(ids) > 0 && len(running) < checksAtOnce; ids = ids[1:] {
				result, id := make(chan checked, 1), ids[0]
				go func() { result <- check(ctx, id) }()
				running = append(running, result)
			}
			first := <-running[0]
			if running = running[1:]; !yield(first) {
				return
			}
		}
	}
}

func reportChecks(cmd *cobra.Command, results iter.Seq[checked], asJSON bool) error {
	out := cmd.OutOrStdout()
	total, affected, failed, counts := 0, 0, false, map[string]int{}
	for r := range results {
		if r.err != nil {
			return r.err
		}
		if total++; len(r.findings) == 0 {
			continue
		}
		affected++
		for _, f := range r.findings {
			counts[f.Interceptor+": "+f.Decision]++
			failed = failed || f.Error != ""
		}
		write := writeFindings
		if asJSON {
			write = writeFindingsJSON
		}
		if err := write(out, r); err != nil {
			return err
		}
	}
	if asJSON {
		out = cmd.ErrOrStderr()
	}
	fmt.Fprintf(out, "Rollouts checked: %d; affected: %d.\n", total, affected)
	for _, what := range slices.Sorted(maps.Keys(counts)) {
		fmt.Fprintf(out, "%6d  %s\n", counts[what], what)
	}
	if failed {
		return exitCode(1)
	}
	return nil
}

// writeFindings quotes all that a model or a task wrote, so that it stays text in a terminal.
func writeFindings(out io.Writer, r checked) error {
	var b strings.Builder
	fmt.Fprintf(&b, "%s  task %q  %s\n", r.ID, r.TaskID, r.Status)
	for _, f := range r.findings {
		for _, e := range effects(f) {
			fmt.Fprintf(&b, "  turn %d  %s  %s", f.Turn, f.Interceptor, e.Would)
			before, after := excerpts(e.Before, e.After)
			if before != "" {
				fmt.Fprintf(&b, " %q", before)
			}
			if after != "" {
				fmt.Fprintf(&b, " -> %q", after)
			}
			if e.Reward != nil {
				fmt.Fprintf(&b, ", reward %v", *e.Reward)
			}
			if f.Error != "" {
				fmt.Fprintf(&b, ": %q", f.Error)
			}
			b.WriteByte('\n')
		}
	}
	_, err := io.WriteString(out, b.String()+"\n")
	return err
}

// excerpts shortens two texts, to the place where they begin to differ.
func excerpts(before, after string) (string, string) {
	const lead, width = 20, 100
	a, b, same := []rune(before), []rune(after), 0
	for same < min(len(a), len(b)) && a[same] == b[same] {
		same++
	}
	cut := func(text []rune) string {
		if same > 2*lead {
			text = append([]rune("…"), text[same-lead:]...)
		}
		if len(text) > width {
			return string(text[:width]) + "…"
		}
		return string(text)
	}
	return cut(a), cut(b)
}

func writeFindingsJSON(out io.Writer, r checked) error {
	enc := json.NewEncoder(out)
	enc.SetEscapeHTML(false)
	for _, f := range r.findings {
		if err := enc.Encode(struct {
			Rollout string `json:"rollout_id"`
			Task    string `json:"task"`
			Turn    int    `json:"turn"`
			trace.Receipt
			Effects []effect `json:"effects"`
		}{r.ID, r.TaskID, f.Turn, f.Receipt, effects(f)}); err != nil {
			return err
		}
	}
	return nil
}

// effect is one action in words: what it was done to, and what it brought.
type effect struct {
	Would  string   `json:"would"`
	Before string   `json:"before,omitempty"`
	After  string   `json:"after,omitempty"`
	Reward *float64 `json:"reward,omitempty"`
}

func effects(f interception.Finding) []effect {
	if f.Error != "" {
		return []effect{{Would: "fail in " + f.Event, Before: subjectOf(f.Given, nil)}}
	}
	var all []effect
	for _, action := range f.Actions {
		e := effect{Before: subjectOf(f.Given, action)}
		switch a := action.(type) {
		case interception.Terminate:
			e.Would, e.After, e.Reward = "terminate at", a.Reason, &a.Reward
		case interception.ToolMessage:
			e.Would, e.After = "answer", a.Content.Text()
		case interception.Reward:
			e.Would, e.After, e.Reward = "credit", a.Name, &a.Value
		case interception.Mask:
			e.Would, e.After = "mask", a.Reason
		case interception.Undo:
			e.Would = "undo"
		case interception.Ask:
			e.Would, e.After = "ask about", a.Question
		case interception.Arguments:
			changed := *f.Given.(*interception.Call)
			changed.RawArguments = a.JSON
			if e.Would, e.After = "change", subjectOf(&changed, nil); e.After == e.Before {
				e.After = a.JSON
			}
		case interception.AssistantMessage:
			e.Would, e.After = "replace", a.Text
		case interception.Continue:
			e.Would, e.After = "continue after", a.Text
		case interception.Replace:
			e.Would, e.After = "rewrite", a.Content.Text()
		case interception.Drop:
			e.Would, e.After = "drop", a.Reason
		case interception.Note:
			e.Would, e.After = "add a note to", a.Text
		case interception.Sampling:
			settings, _ := json.Marshal(a) // the chain has checked that it encodes
			e = effect{Would: "set sampling", After: string(settings)}
		}
		if e.Before == "" {
			e.Would = strings.TrimSuffix(strings.TrimSuffix(e.Would, " at"), " to")
		}
		all = append(all, e)
	}
	return all
}

// subjectOf returns the text of the part of an event that an action is about.
func subjectOf(event any, action interception.Action) string {
	switch e := event.(type) {
	case *interception.Call:
		return cmp.Or(e.Command(), e.Name+" "+e.RawArguments)
	case *interception.Result:
		if _, undoes := action.(interception.Undo); undoes || e.Text() == "" {
			return subjectOf(e.Call, nil)
		}
		return e.Text()
	case *interception.Request:
		switch a := action.(type) {
		case interception.Replace:
			return e.New[a.Index].Text()
		case interception.Drop:
			return e.New[a.Index].Text()
		}
		if len(e.New) > 0 {
			return e.New[len(e.New)-1].Text()
		}
	case *interception.Response:
		var parts []string
		for _, c := range e.ToolCalls {
			if answer, ok := action.(interception.ToolMessage); !ok || answer.ID == c.ID {
				parts = append(parts, subjectOf(c, nil))
			}
		}
		return cmp.Or(strings.Join(parts, "\n"), e.Text)
	}
	return ""
}
