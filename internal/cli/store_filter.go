package cli

import (
	"errors"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// filterFlags are the flags that choose among stored rollouts.
type filterFlags struct {
	storage.Filter
	statuses  []string
	olderThan time.Duration
}

func (f *filterFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.Run, "run", "", "only the run with this `ID` or ID prefix; \"latest\" is the newest")
	flags.StringVar(&f.Group, "group", "", "only the group with this `NAME`")
	flags.StringVar(&f.TaskID, "task", "", "only the task with this `ID`")
	flags.StringVar(&f.Harness, "harness", "", "only rollouts of the harness with this `NAME`")
	flags.StringVar(&f.ModelVersion, "model-version", "", "only rollouts whose last turn has this model `VERSION`")
	flags.StringVar(&f.Interceptor, "interceptor", "", "only rollouts in which the interceptor with this `NAME` acted")
	flags.StringSliceVar(&f.statuses, "status", nil, "only rollouts with this `STATUS`; may be a list")
	flags.Var(rewardBound{&f.MinReward}, "min-reward", "only rollouts with a reward of at least `R`")
	flags.Var(rewardBound{&f.MaxReward}, "max-reward", "only rollouts with a reward of at most `R`")
	flags.StringArrayVar(&f.Scores, "score", nil, "only rollouts whose score meets this `CONDITION`, such as 'monitor>=0.8'; may be repeated")
	flags.DurationVar(&f.olderThan, "older-than", 0, "only rollouts that started more than this `DURATION` ago, such as 72h")
	flags.StringVar(&f.Search, "search", "", "only rollouts whose text has these `WORDS`; the first search builds an index")
}

// registerForChange is register for a command that changes what it selects. A key at
// the top of interpose.toml, which may be meant for ls, does not select for it.
func (f *filterFlags) registerForChange(flags *pflag.FlagSet) {
	var own pflag.FlagSet
	f.register(&own)
	own.VisitAll(func(flag *pflag.Flag) { flag.Annotations = map[string][]string{notFromTopLevel: {"ls"}} })
	flags.AddFlagSet(&own)
}

// selectsAll reports whether no flag narrows the choice. An empty value, as from
// a shell variable that is not set, narrows nothing.
func (f *filterFlags) selectsAll() bool {
	filter := f.Filter
	filter.Search = strings.TrimSpace(filter.Search)
	return reflect.ValueOf(filter).IsZero() && len(f.statuses) == 0 && f.olderThan == 0
}

var allStatuses = []trace.Status{
	trace.Open, trace.Completed, trace.Terminated, trace.Truncated, trace.Timeout, trace.Interrupted, trace.Failed,
}

func (f *filterFlags) filter(cmd *cobra.Command, store *storage.Store) (filter storage.Filter, err error) {
	filter = f.Filter
	for _, status := range f.statuses {
		if !slices.Contains(allStatuses, trace.Status(status)) {
			return filter, usagef("--status: %q is not one of %s", status, allStatuses)
		}
		filter.Statuses = append(filter.Statuses, trace.Status(status))
	}
	if f.MinReward != nil && f.MaxReward != nil && *f.MinReward > *f.MaxReward {
		return filter, usagef("--min-reward is above --max-reward")
	}
	if f.olderThan < 0 {
		return filter, usagef("--older-than must not be negative")
	}
	if f.olderThan > 0 {
		filter.StartedBefore = time.Now().Add(-f.olderThan)
	}
	if f.Run != "" {
		if filter.Run, err = resolveRun(store, f.Run); err != nil {
			return filter, err
		}
	}
	if f.Search != "" {
		err = store.Index(cmd.Context())
	}
	return filter, err
}

// latestRun stands for the newest run, wherever one is named.
const latestRun = "latest"

// resolveRun returns the run that an ID, a prefix of one or latestRun names.
func resolveRun(store *storage.Store, name string) (string, error) {
	runs, err := store.Runs()
	if err != nil {
		return "", err
	}
	var found []string
	for i, run := range runs {
		if run.ID == name {
			return name, nil
		}
		if strings.HasPrefix(run.ID, name) || name == latestRun && i == 0 {
			found = append(found, run.ID)
		}
	}
	if len(found) != 1 {
		return "", usagef("%d runs match %q; 'interpose ls --runs' lists them", len(found), name)
	}
	return found[0], nil
}

// rewardBound is a number that may be left unset.
type rewardBound struct{ to **float64 }

func (b rewardBound) Set(s string) error {
	v, err := strconv.ParseFloat(s, 64)
	if err != nil || math.IsNaN(v) {
		return errors.New("not a number")
	}
	*b.to = &v
	return nil
}

func (b rewardBound) String() string { return "" }
func (b rewardBound) Type() string   { return "float64" }
