package storage

import (
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

// Trace returns everything recorded of a rollout, as of one moment, with its
// branches labelled. The rollout may still be open. A copy of a message may share its memory.
func (s *Store) Trace(id string) (*trace.Trace, error) {
	return read(s, func(q querier) (*trace.Trace, error) {
		row, err := findRow(q, id)
		if err != nil {
			return nil, err
		}
		t, err := readTrace(newBlobReader(q), row)
		if err != nil {
			return nil, fmt.Errorf("rollout %s: %w", id, err)
		}
		var format int
		if err := q.QueryRow(`SELECT coalesce(format, 1) FROM rollouts WHERE n = ?`, row).Scan(&format); err != nil {
			return nil, err
		}
		label(t, format)
		return t, nil
	})
}

// label gives a trace its branches. They decide what trains, so a rollout keeps
// the rule of the format that it was recorded in.
func label(t *trace.Trace, format int) {
	if format == 1 {
		t.LabelFormat1()
	} else {
		t.Label()
	}
}

func readTrace(blobs *blobReader, row int64) (*trace.Trace, error) {
	summary, err := readSummary(blobs, row)
	if err != nil {
		return nil, err
	}
	t := &trace.Trace{
		Format: trace.Format, Summary: summary,
		ModelCalls: []trace.ModelCall{}, Receipts: []trace.Receipt{},
	}
	scores, err := readScores(blobs.q, row)
	if err != nil {
		return nil, err
	}
	t.ScoreNotes = scores.notes()
	stored, err := storedRecords(blobs.q, row)
	if err != nil {
		return nil, err
	}
	var entries []trace.LedgerEntry
	counted, nodes, err := replay(blobs, stored, func(r *record) {
		t.ModelCalls = append(t.ModelCalls, r.ModelCalls...)
		t.Receipts = append(t.Receipts, r.Receipts...)
		t.Files = append(t.Files, r.Files...)
		entries = append(entries, r.ToolCalls...)
	})
	if err != nil {
		return nil, err
	}
	t.Nodes = nodes
	t.ToolCalls = make([]trace.LedgerEntry, len(counted.calls))
	for _, entry := range entries {
		t.ToolCalls[counted.calls[entry.ID]] = entry
	}
	files.Annotate(t)
	t.Superseded, err = isSuperseded(blobs.q, t)
	return t, err
}

// isSuperseded is true of a rollout that another has taken over, and of one that has not got as far as taking over its own.
func isSuperseded(q querier, t *trace.Trace) (superseded bool, err error) {
	_, tookOver := t.Metrics[files.InheritedMetric]
	if t.ResumedFrom != "" && !tookOver {
		return true, nil
	}
	if len(t.Files) == 0 { // only a tracked rollout has a successor
		return false, nil
	}
	err = q.QueryRow(`SELECT EXISTS (SELECT 1 FROM rollouts WHERE resumed_from = ?1 AND metrics ->> ?2 IS NOT NULL)
		OR EXISTS (SELECT 1 FROM tombstones WHERE resumed_from = ?1)`, t.ID, files.InheritedMetric).Scan(&superseded)
	return superseded, err
}

// Summary returns a rollout without its conversation.
func (s *Store) Summary(id string) (trace.Summary, error) {
	return read(s, func(q querier) (trace.Summary, error) {
		row, err := findRow(q, id)
		if err != nil {
			return trace.Summary{}, err
		}
		return readSummary(newBlobReader(q), row)
	})
}

// Resolve returns the ID of the rollout that has this ID, or else of the only
// one whose ID starts with it.
func (s *Store) Resolve(prefix string) (string, error) {
	// No UTF-8 text holds the byte 0xff, so it sorts after every continuation.
	ids, err := column[string](s.reads, `SELECT id FROM rollouts WHERE id >= ? AND id < ? ORDER BY id LIMIT 2`, prefix, prefix+"\xff")
	switch {
	case err != nil:
		return "", explain(err)
	case len(ids) == 0 || prefix == "":
		return "", notFound(s.reads, prefix)
	case len(ids) > 1 && ids[0] != prefix:
		return "", fmt.Errorf("%w: more than one rollout starts with %q, such as %q and %q; give more of the ID", ErrInvalidQuery, prefix, ids[0], ids[1])
	}
	return ids[0], nil
}

// notFound returns the error for an ID, or a prefix of one, that no rollout has.
func notFound(q querier, id string) error {
	pruned, _ := column[string](q, `SELECT id FROM tombstones WHERE id >= ? AND id < ? LIMIT 1`, id, id+"\xff") // it only adds a hint
	if len(pruned) > 0 && id != "" {
		return fmt.Errorf("rollout %q: %w: it was pruned", id, ErrNotFound)
	}
	return fmt.Errorf("rollout %q: %w", id, ErrNotFound)
}

func findRow(q querier, id string) (row int64, err error) {
	if err = q.QueryRow(`SELECT n FROM rollouts WHERE id = ?`, id).Scan(&row); errors.Is(err, sql.ErrNoRows) {
		err = notFound(q, id)
	}
	return row, err
}

func readSummary(blobs *blobReader, row int64) (trace.Summary, error) {
	summaries, err := readSummaries(blobs, []int64{row})
	if err != nil {
		return trace.Summary{}, err
	}
	return summaries[0], nil
}

// summaryRow is a Summary as scanned.
type summaryRow struct {
	trace.Summary
	row                              int64
	forkedFrom                       sql.NullString
	forkedTurn                       sql.Null[int]
	interventions, metrics, taskBlob []byte
	scores                           scoreLog
}

func (r *summaryRow) fields() []any {
	return []any{
		&r.row, &r.Sealed, &r.ID, &r.Run, &r.TaskID, &r.Group, &r.Harness, &r.Model, (*unixNano)(&r.Started), &r.Status, &r.Turns,
		&r.Usage.PromptTokens, &r.Usage.CompletionTokens, &r.Usage.CachedTokens, &r.Usage.ReasoningTokens,
		&r.ModelVersion, &r.interventions, (*unixNano)(&r.Ended), &r.Cause, &r.FixedReward, &r.forkedFrom, &r.forkedTurn,
		&r.Reason, &r.metrics, (*[]byte)(&r.Metadata), (*[]byte)(&r.Task), &r.taskBlob, (*[]byte)(&r.Settings), &r.Bystander, &r.ResumedFrom,
	}
}

// readSummaries returns the summaries of these rows of rollouts, in the order given.
// For one that was pruned it returns what the tombstone has.
func readSummaries(blobs *blobReader, rows []int64) ([]trace.Summary, error) {
	scanned, err := collect(blobs.q, (*summaryRow).fields,
		`SELECT n, digest IS NOT NULL, `+firstColumns+`, settings, bystander IS NOT NULL, coalesce(resumed_from, '')
		FROM rollouts WHERE n`+inList, list(rows))
	if err != nil {
		return nil, err
	}
	var pruned map[int64]trace.Summary
	if len(scanned) < len(rows) {
		if pruned, err = readTombstones(blobs.q, rows); err != nil {
			return nil, err
		}
	}
	if len(scanned)+len(pruned) != len(rows) {
		return nil, fmt.Errorf("the table of rollouts is %w", errDamaged)
	}
	byRow := make(map[int64]*summaryRow, len(rows))
	for i := range scanned {
		byRow[scanned[i].row] = &scanned[i]
	}
	type scoreRow struct {
		row int64
		storedScore
	}
	scores, err := collect(blobs.q, func(s *scoreRow) []any {
		return []any{&s.row, &s.Name, &s.Value, &s.Weight, &s.Error, &s.Fault, &s.Agent}
	},
		`SELECT rollout, name, value, weight, error, fault, agent FROM scores WHERE rollout`+inList+` ORDER BY added, n`, list(rows))
	if err != nil {
		return nil, err
	}
	for _, s := range scores {
		byRow[s.row].scores = append(byRow[s.row].scores, s.storedScore)
	}
	summaries := make([]trace.Summary, len(rows))
	for i, row := range rows {
		if byRow[row] == nil {
			summaries[i] = pruned[row]
		} else if summaries[i], err = byRow[row].summary(blobs); err != nil {
			return nil, err
		}
	}
	return summaries, nil
}

func (r *summaryRow) summary(blobs *blobReader) (s trace.Summary, err error) {
	s = r.Summary
	if r.forkedFrom.Valid {
		s.ForkedFrom = &trace.ForkPoint{ID: r.forkedFrom.String, Turn: r.forkedTurn.V}
	}
	s.Reward, s.AgentRewards = r.scores.reward(s.Ending), trace.AgentRewards(s.Ending, r.scores.scores())
	s.Scores, s.ScoreErrors, s.Metrics = map[string]float64{}, map[string]string{}, map[string]float64{}
	for _, score := range r.scores {
		delete(s.Scores, score.Name)
		delete(s.ScoreErrors, score.Name)
		if score.Error == "" {
			s.Scores[score.Name] = score.Value
		} else {
			s.ScoreErrors[score.Name] = score.Error
		}
	}
	if len(s.ScoreErrors) == 0 {
		s.ScoreErrors = nil
	}
	if r.metrics != nil && json.Unmarshal(r.metrics, &s.Metrics) != nil ||
		r.interventions != nil && json.Unmarshal(r.interventions, &s.Interventions) != nil {
		return s, fmt.Errorf("the summary of rollout %s is %w", s.ID, errDamaged)
	}
	if r.taskBlob != nil {
		s.Task, err = blobs.get(r.taskBlob)
	}
	return s, err
}
