package run

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/ending"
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
	case len(s.ScoreErrors) > 0 && s.Status != trace.Terminated && !ending.ScoresStand(s):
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
	// edges holds, under n, the finished streak that touches the gap between jobs n-1
	// and n, for as long as the job on its other side has not finished. So it has at
	// most two entries for each job under way.
	edges map[int]streak
	limit int
	// tasks is how many a streak must span. One broken task is no reason to stop.
	tasks int
}

// streak is the jobs from first up to end, which all ended in one way.
type streak struct {
	way                 string
	first, end          int
	firstTask, lastTask int
}

func newStreaks(limit, tasks int) *streaks {
	return &streaks{map[int]streak{}, limit, min(3, tasks)}
}

// particulars are the IDs, ports and times by which reports of one fault differ.
var particulars = regexp.MustCompile(`[\w-]*\d[\w-]*`)

// add returns an error if the result's streak is long enough to stop for. task
// numbers the tasks in the order of their jobs.
func (s *streaks) add(result rollout.Result, task int) error {
	trouble := Trouble(result.Summary)
	way := fmt.Sprintf("%.200s", particulars.ReplaceAllString(trouble, "#"))
	joined := s.join(streak{way, result.Index, result.Index + 1, task, task})
	length, tasks := joined.end-joined.first, joined.lastTask-joined.firstTask+1
	if trouble == "" || s.limit <= 0 || length < s.limit || tasks < s.tasks {
		return nil
	}
	oneLine := transcript.Clip(strings.Join(strings.Fields(trouble), " "), 2000)
	return fmt.Errorf("stopped early, because %d rollouts in a row failed in the same way: %s", length, transcript.Escape(oneLine))
}

// join adds one job, and returns it with those on either side that ended in its way.
func (s *streaks) join(job streak) streak {
	joined := job
	if before, finished := s.edges[job.first]; finished && before.way == job.way {
		joined.first, joined.firstTask = before.first, before.firstTask
	}
	if after, finished := s.edges[job.end]; finished && after.way == job.way {
		joined.end, joined.lastTask = after.end, after.lastTask
	}
	for _, gap := range []int{job.first, job.end} {
		if _, closed := s.edges[gap]; closed {
			delete(s.edges, gap)
		} else {
			s.edges[gap] = job
		}
	}
	for _, gap := range []int{joined.first, joined.end} {
		if _, open := s.edges[gap]; open {
			s.edges[gap] = joined
		}
	}
	return joined
}
