package storage

import (
	"cmp"
	"encoding/json"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/search"
	"github.com/interpose/interpose/trace"
)

// Filter selects and orders rollouts. Its zero value selects all, oldest first.
type Filter struct {
	// IDs, if not empty, selects only these rollouts.
	IDs []string

	// Each of these that is not empty must equal the summary's field of that name.
	Run, Group, TaskID, Harness, ModelVersion string
	// ForkedFrom selects the replays and forks of the rollout with that ID.
	ForkedFrom string
	// Statuses selects the rollouts that have any one of them.
	Statuses []trace.Status
	// Interceptor selects the rollouts in which that interceptor intervened.
	Interceptor string
	// MinReward and MaxReward are inclusive. Either leaves out rollouts without a reward.
	MinReward, MaxReward *float64
	// Scores holds conditions on the latest score of a name, such as "monitor>=0.8".
	// The signs are <, <=, =, !=, >= and >. A score that is missing or failed meets none.
	Scores []string
	// StartedBefore, unless it is zero, selects the rollouts that began before it.
	StartedBefore time.Time
	// Search selects the rollouts whose text has all of these words, whatever
	// their case and accents. A quoted
	// phrase must occur as such, and a final * matches any ending. It sees only
	// what [Store.Index] has read, so call that first, and no system prompts. It
	// also selects by the ID of a rollout or a run, or its first 8 characters or more,
	// by a task's ID and by a part of the reason for the ending.
	Search string
	// WithPruned adds the rollouts that were pruned, as far as their tombstones meet
	// the filter. See [trace.Tombstone].
	WithPruned bool

	// Sort is started (the default), reward, turns, tokens, duration,
	// interventions, status, task or harness. Rollouts that lack the value come last.
	Sort       string
	Descending bool
	// Limit is the most rollouts to return, or 0 for all, after skipping Offset.
	Limit, Offset int
}

var sortKeys = map[string]string{
	"started":       "started",
	"reward":        "reward",
	"turns":         "turns",
	"tokens":        "prompt_tokens + completion_tokens",
	"duration":      "ended - started",
	"interventions": "(SELECT total(value) FROM json_each(interventions))",
	"status":        "status",
	"task":          "task_id",
	"harness":       "harness",
}

// where returns the filter's condition on the rollouts table.
func (s *Store) where(f Filter) (condition string, args []any, err error) {
	terms := []string{"true"}
	add := func(applies bool, term string, values ...any) {
		if applies {
			terms, args = append(terms, term), append(args, values...)
		}
	}
	add(f.Run != "", "run = ?", f.Run)
	add(f.Group != "", "group_id = ?", f.Group)
	add(f.TaskID != "", "task_id = ?", f.TaskID)
	add(f.Harness != "", "harness = ?", f.Harness)
	add(f.ModelVersion != "", "model_version = ?", f.ModelVersion)
	add(f.ForkedFrom != "", "forked_from = ?", f.ForkedFrom)
	add(f.MinReward != nil, "reward >= ?", f.MinReward)
	add(f.MaxReward != nil, "reward <= ?", f.MaxReward)
	add(f.Interceptor != "", "interventions IS NOT NULL AND EXISTS (SELECT 1 FROM json_each(interventions) WHERE key = ?)", f.Interceptor)
	add(len(f.IDs) > 0, "id"+inList, list(f.IDs))
	add(len(f.Statuses) > 0, "status"+inList, list(f.Statuses))
	add(!f.StartedBefore.IsZero(), "started < ?", f.StartedBefore.UnixNano())
	for _, text := range f.Scores {
		c, err := parseScoreCondition(text)
		if err != nil {
			return "", nil, err
		}
		add(true, latestScore+c.sign+" ?", c.name, c.value)
	}
	if query := strings.TrimSpace(f.Search); query != "" {
		rows, err := s.matches(query)
		if err != nil {
			return "", nil, err
		}
		// This is [search.InSummary].
		byID := "id = ? OR run = ?"
		if len(query) >= search.LeastOfID {
			byID = "instr(id, ?) = 1 OR instr(run, ?) = 1"
		}
		add(true, "(n"+inList+" OR "+byID+" OR task_id = ? OR reason != '' AND holds(reason, ?))",
			rows, query, query, query, query)
	}
	return strings.Join(terms, " AND "), args, nil
}

// table returns what the filter's condition is on.
func (f Filter) table() string {
	if f.WithPruned {
		return withTombstones + ` AS rollouts`
	}
	return "rollouts"
}

// inList tests for membership in an argument made by list, which unlike a row
// of parameters may be of any length.
const inList = ` IN (SELECT value FROM json_each(?))`

func list[T ~string | int64](values []T) string {
	text, _ := json.Marshal(values) // strings and integers always marshal
	return string(text)
}

func (f Filter) orderBy(filtered bool) (string, error) {
	key, ok := sortKeys[cmp.Or(f.Sort, "started")]
	if !ok {
		return "", fmt.Errorf("%w: cannot sort by %q; use started, reward, turns, tokens, duration, interventions, status, task or harness", ErrInvalidQuery, f.Sort)
	}
	if filtered {
		// The plus keeps SQLite from walking an index in the hope of early matches.
		// Where there are few, that is several times slower than a scan.
		key = "+" + key
	}
	direction := " ASC"
	if f.Descending {
		direction = " DESC"
	}
	return key + direction + " NULLS LAST, n" + direction, nil
}

// listPage is the number of summaries read from one snapshot.
const listPage = 128

// List yields the summaries that f selects, and stops at the first error. The
// choice and order of rollouts are fixed when the loop starts. No transaction
// is open while the loop's body runs, so it may be slow and may use the store.
func (s *Store) List(f Filter) iter.Seq2[trace.Summary, error] {
	return func(yield func(trace.Summary, error) bool) {
		rows, err := s.selectRows(f)
		if err != nil {
			yield(trace.Summary{}, explain(err))
			return
		}
		for page := range slices.Chunk(rows, listPage) {
			summaries, err := read(s, func(q querier) ([]trace.Summary, error) { return readSummaries(newBlobReader(q), page) })
			if err != nil {
				yield(trace.Summary{}, err)
				return
			}
			for _, summary := range summaries {
				if summary.Tombstone != nil && !f.WithPruned {
					continue // it was pruned after the loop began
				}
				if !yield(summary, nil) {
					return
				}
			}
		}
	}
}

func (s *Store) selectRows(f Filter) ([]int64, error) {
	condition, args, err := s.where(f)
	if err != nil {
		return nil, err
	}
	order, err := f.orderBy(len(args) > 1 || len(args) == 1 && f.Run == "")
	if err != nil {
		return nil, err
	}
	return column[int64](s.reads, `SELECT n FROM `+f.table()+` WHERE `+condition+` ORDER BY `+order+` LIMIT ? OFFSET ?`,
		append(args, cmp.Or(f.Limit, -1), f.Offset)...)
}
