package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/trace"
)

const (
	defaultStopAfter  = 10
	defaultPassReward = 1
	// fewRollouts is the largest run whose every rollout gets a line above the bar.
	fewRollouts = 40
)

// report tells how a run is going, and how it went.
type report struct {
	json       bool
	passReward float64
	// resumable is set for a run that --resume can finish.
	resumable bool
	// severalTurns is set for forks at more than one turn, whose passes say nothing when taken together.
	severalTurns bool

	cmd                *cobra.Command
	run                string // its ID, if it is resumable
	total, concurrency int
	tally              tally
	last               run.Result
}

// follow runs the plan and reports on it. Its error sets the exit code.
func (r *report) follow(cmd *cobra.Command, plan *run.Plan) error {
	r.cmd, r.total = cmd, plan.Total
	r.concurrency, _ = cmd.Flags().GetInt("concurrency") // every command that runs rollouts has it
	if r.resumable {
		r.run = plan.Name
	}
	log := logger(cmd)
	for _, warning := range plan.Warnings {
		log.Warn().Msg(oneLine(warning, 2000))
	}
	started, before := time.Now(), r.tally
	var mu sync.Mutex // guards the tally
	endBar := showBar(r.cmd, r.total, func() (int, string) {
		mu.Lock()
		defer mu.Unlock()
		return r.tally.count, r.progress(time.Since(started), before)
	})
	stopped := plan.Run(cmd.Context(), func(result run.Result) error {
		mu.Lock()
		r.tally.add(result)
		mu.Unlock()
		r.last = result
		return r.line(result.Summary)
	})
	endBar()
	r.warnOfIdleWeights()

	out := r.cmd.OutOrStdout()
	if r.json {
		out = r.cmd.ErrOrStderr()
	}
	r.summary(out, time.Since(started))
	if stopped != nil && r.resumable {
		fmt.Fprintf(r.cmd.ErrOrStderr(), "To finish the run: interpose %s%s --resume=%.8s\n", cmd.Name(), dbOption(r.cmd), r.run)
	}
	switch {
	case stopped != nil:
		return stopped
	case r.tally.statuses[trace.Failed] > 0:
		return exitCode(1)
	}
	return nil
}

// dbOption is what a suggested command needs in order to use the same store.
func dbOption(cmd *cobra.Command) string {
	if !cmd.Flag("db").Changed {
		return ""
	}
	return " --db " + shellQuote(dbPath(cmd))
}

func shellQuote(word string) string {
	if strings.ContainsAny(word, " \t\n'\"\\$`!&|;<>()*?[]{}#~") {
		return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	return word
}

// resultLine is a line of --json.
type resultLine struct {
	ID           string              `json:"id"`
	Task         string              `json:"task"`
	Status       trace.Status        `json:"status"`
	Cause        trace.Cause         `json:"cause,omitempty"`
	Bystander    bool                `json:"bystander,omitempty"`
	Reason       string              `json:"reason"`
	Reward       *float64            `json:"reward"`
	Turns        int                 `json:"turns"`
	Scores       map[string]float64  `json:"scores"`
	ScoreErrors  map[string]string   `json:"score_errors,omitempty"`
	Run          string              `json:"run,omitempty"`
	Group        string              `json:"group"`
	Workspace    string              `json:"workspace,omitempty"`
	ForkedFrom   *trace.ForkPoint    `json:"forked_from,omitempty"`
	AgentRewards map[string]*float64 `json:"agent_rewards,omitempty"`
}

func printResult(cmd *cobra.Command, s trace.Summary) error {
	line := resultLine{s.ID, s.TaskID, s.Status, s.Cause, s.Bystander, s.Reason, s.Reward, s.Turns, s.Scores, s.ScoreErrors, s.Run, s.Group, "", s.ForkedFrom, s.AgentRewards}
	if kept := filepath.Join(keptWorkspaces(dbPath(cmd)), s.ID); exists(kept) {
		line.Workspace = run.Absolute(kept)
	}
	return json.NewEncoder(cmd.OutOrStdout()).Encode(line)
}

// line reports one rollout.
func (r *report) line(s trace.Summary) error {
	screen, onTerminal := r.cmd.ErrOrStderr().(*terminal)
	if !onTerminal || r.total <= fewRollouts || run.Trouble(s) != "" {
		fmt.Fprintf(r.cmd.ErrOrStderr(), "[%d/%d] %s\n", r.tally.count, r.total, describe(s))
	}
	if !r.json {
		return nil
	}
	if onTerminal { // stdout may be the same one
		defer screen.makeRoom()()
	}
	return printResult(r.cmd, s)
}

// describe tells a rollout's outcome in one line.
func describe(s trace.Summary) string {
	reward := "none"
	if s.Reward != nil {
		reward = fmt.Sprintf("%.4g", *s.Reward)
	}
	line := fmt.Sprintf("%.8s  %-16s  %-11s  reward %-5s %s", s.ID, oneLine(s.TaskID, 40), s.Status, reward, transcript.Count(s.Turns, "turn"))
	if why := cmp.Or(run.Trouble(s), s.Reason); why != "" {
		line += "  " + oneLine(why, 400)
	}
	return line
}

// progress is the text beside the bar. before is what was done when the clock
// started. The bar's own guess at the time left is not used: it goes by the last
// few seconds, and takes the rollouts of a resumed run for work done in no time.
func (r *report) progress(elapsed time.Duration, before tally) string {
	t := &r.tally
	text := fmt.Sprintf("%d running, reward %s, %d failed, %.0f tok/s", min(r.concurrency, r.total-t.count),
		t.meanReward(), t.statuses[trace.Failed], float64(t.tokens-before.tokens)/max(elapsed.Seconds(), 0.001))
	if done := t.count - before.count; done > 0 {
		left := elapsed / time.Duration(done) * time.Duration(r.total-t.count)
		text += fmt.Sprintf(", %v left", left.Round(time.Second))
	}
	return text
}

// oneLine makes untrusted text safe for one line of a terminal, and clips it.
func oneLine(text string, limit int) string {
	return transcript.Escape(transcript.Clip(strings.Join(strings.Fields(text), " "), limit))
}
