package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter"
	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/trace"
)

var (
	namedCommand = regexp.MustCompile(`(?s)^([\w.-]+)=(.+)$`)
	rewardOption = regexp.MustCompile(`^(timeout=|python=|workers=-?\d+ )`)
)

// parseCommandSpec reads NAME=COMMAND, or the path of a program, which its name
// is taken from. Any other spec is a Python file, after its options.
func parseCommandSpec(spec string) (name, script string, ok bool) {
	if m := namedCommand.FindStringSubmatch(spec); m != nil {
		return m[1], m[2], !rewardOption.MatchString(spec)
	}
	if _, err := os.Stat(spec); err != nil || filepath.Ext(spec) == ".py" {
		return "", "", false
	}
	return strings.TrimSuffix(filepath.Base(spec), filepath.Ext(spec)), shellQuote(run.Absolute(spec)), true
}

// scorer is one --scorer flag. names are those of the scores that it always gives.
type scorer struct {
	rollout.Scorer
	names []string
	// groups holds those that judge whole groups. Without any other, Score is nil.
	groups []interception.GroupScorer
}

// addTo gives a Runner's configuration the scorer.
func (s scorer) addTo(cfg *rollout.Config) {
	if s.Score != nil {
		cfg.Scorers = append(cfg.Scorers, s.Scorer)
	}
	cfg.GroupScorers = append(cfg.GroupScorers, s.groups...)
}

// lacks reports whether a rollout has no such score, or only a failed attempt at it.
func lacks(summary trace.Summary, name string) bool {
	_, scored := summary.Scores[name]
	return !scored
}

func (s scorer) isMissing(summary trace.Summary) bool {
	return slices.ContainsFunc(s.names, func(name string) bool { return lacks(summary, name) }) ||
		slices.ContainsFunc(s.groups, func(g interception.GroupScorer) bool { return lacks(summary, g.Name) })
}

// onlyMissing returns a scorer that replaces no score.
func (s scorer) onlyMissing() scorer {
	all := s.Score
	if all == nil {
		return s
	}
	s.Score = func(ctx context.Context, t *trace.Trace, workspace string) ([]trace.Score, error) {
		if !s.isMissing(t.Summary) {
			return nil, nil
		}
		scores, err := all(ctx, t, workspace)
		return slices.DeleteFunc(scores, func(score trace.Score) bool { return !lacks(t.Summary, score.Name) }), err
	}
	return s
}

// loadScorers returns the scorers of the --scorer flags, and a function that frees them.
func loadScorers(cmd *cobra.Command, specs []string) (scorers []scorer, _ func(), err error) {
	host, err := scorerHost(cmd)
	if err != nil {
		return nil, nil, err
	}
	var workers []*adapter.Rewards
	closeAll := func() {
		for _, worker := range workers {
			worker.Close()
		}
	}
	for _, spec := range specs {
		if name, script, ok := parseCommandSpec(spec); ok {
			scorers = append(scorers, scorer{Scorer: commandScorer(name, script), names: []string{name}})
			continue
		}
		rewards, err := adapter.LoadRewards(cmd.Context(), spec, host)
		if err != nil {
			closeAll()
			return nil, nil, usagef("--scorer takes a .py file, a program or NAME=COMMAND: %w", err)
		}
		workers = append(workers, rewards)
		score := func(ctx context.Context, t *trace.Trace, workspace string) ([]trace.Score, error) {
			return rewards.Score(ctx, t, workspace), nil
		}
		next := scorer{names: rewards.Names(), groups: rewards.GroupScorers()}
		if len(next.names) > 0 {
			next.Scorer = rollout.Scorer{Name: next.names[0], Score: score}
		}
		scorers = append(scorers, next)
	}
	return scorers, closeAll, nil
}

// scorerHost lets reward functions ask the judge that interceptors would.
func scorerHost(cmd *cobra.Command) (adapter.Host, error) {
	judge := interceptorFlags{judgeURL: flagText(cmd, "judge-url"), judgeModel: flagText(cmd, "judge-model")}
	return judge.host(cmd, interception.Model{
		URLs: flagValues(cmd.Flag("model-url")), Name: flagText(cmd, "model"), Key: strings.TrimSpace(os.Getenv("INTERPOSE_MODEL_KEY")),
	})
}

// commandScorer runs the user's own shell text, so it runs where and with the
// variables that the user would: a judge needs its network and its key.
func commandScorer(name, script string) rollout.Scorer {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return strings.HasPrefix(name, "INTERPOSE_") && strings.HasSuffix(name, "_KEY") && name != "INTERPOSE_JUDGE_KEY"
	})
	return rollout.Scorer{Name: name, Score: func(ctx context.Context, t *trace.Trace, workspace string) ([]trace.Score, error) {
		input, err := json.Marshal(t)
		if err != nil {
			return nil, err
		}
		stdout, stderr := proc.NewOutput(tasks.MaxReward), proc.NewOutput(2048)
		cmd := exec.Command("/bin/sh", "-c", script)
		cmd.Env = append(slices.Clip(env), "INTERPOSE_WORKSPACE="+workspace)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(append(input, '\n')), stdout, stderr
		code, err := proc.Run(ctx, cmd)
		if err != nil {
			return nil, err
		}
		if code != 0 {
			return nil, fmt.Errorf("%s", sandbox.Result{Code: code, Output: stderr.String()})
		}
		reward, err := tasks.ParseReward([]byte(stdout.String()))
		if err != nil {
			return nil, err
		}
		if _, ok := reward.Main(); !ok {
			return nil, fmt.Errorf(`the reward must be a number, or an object with "reward" among its members, not %.80q`, stdout)
		}
		return reward.Scores(name, redact.Secrets(stderr.String())), nil
	}}
}

func parseWeights(pairs []string) (map[string]float64, error) {
	weights := map[string]float64{}
	for _, pair := range pairs {
		name, number, _ := strings.Cut(pair, "=")
		weight, err := strconv.ParseFloat(number, 64)
		if name == "" || err != nil || math.IsNaN(weight) || math.IsInf(weight, 0) {
			return nil, usagef("--weight %q: write NAME=NUMBER", pair)
		}
		weights[name] = weight
	}
	return weights, nil
}
