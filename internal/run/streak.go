package run

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/trace"
)

// Trouble names a rollout's fault, and is empty if it had none. One that
// --failure-reward has priced counts too: a broken agent would earn that all night.
func Trouble(s trace.Summary) string {
	switch {
	case s.Status == trace.Failed:
		return fmt.Sprintf("%s: %s", s.Cause, s.Reason)
	case len(s.ScoreErrors) > 0 && s.Status != trace.Terminated:
		name := slices.Min(slices.Collect(maps.Keys(s.ScoreErrors)))
		return fmt.Sprintf("%s: %s", name, s.ScoreErrors[name])
	}
	return ""
}

// streaks finds jobs in a row that failed in the same way. It goes by the order
// of the jobs: failures are quick, so they finish in a row when all else is well.
//
// A run on Ray spans many hosts, so python/interpose/_streaks.py has the same rule.
type streaks struct {
	taskOf []int
	ways   map[int]string // by job
	limit  int
	// tasks is how many a streak must span. One broken task is no reason to stop.
	tasks int
}

func newStreaks(taskOf []int, limit int) *streaks {
	return &streaks{taskOf, map[int]string{}, limit, min(3, countTasks(taskOf))}
}

// countTasks relies on the jobs of a task standing together.
func countTasks(taskOf []int) int {
	return len(slices.Compact(slices.Clone(taskOf)))
}

// particulars are the IDs, ports and times by which reports of one fault differ.
var particulars = regexp.MustCompile(`[\w-]*\d[\w-]*`)

// add returns an error if the result's streak is long enough to stop for.
func (s *streaks) add(result rollout.Result) error {
	trouble := Trouble(result.Summary)
	if trouble == "" || s.limit <= 0 {
		return nil
	}
	way := fmt.Sprintf("%.200s", particulars.ReplaceAllString(trouble, "#"))
	first, end := result.Index, result.Index+1
	s.ways[first] = way
	for s.ways[first-1] == way {
		first--
	}
	for s.ways[end] == way {
		end++
	}
	if end-first < s.limit || countTasks(s.taskOf[first:end]) < s.tasks {
		return nil
	}
	oneLine := transcript.Clip(strings.Join(strings.Fields(trouble), " "), 2000)
	return fmt.Errorf("stopped early, because %d rollouts in a row failed in the same way: %s", end-first, transcript.Escape(oneLine))
}
