package storage

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// AddScores adds scores to a rollout, open or sealed: all of them or none.
func (s *Store) AddScores(id string, scores ...trace.Score) error {
	for _, score := range scores {
		if score.Name == "" {
			return errors.New("a score needs a name")
		}
		if !finite(score.Value) || !finite(score.Weight) {
			return fmt.Errorf("score %q: value and weight must be finite numbers", score.Name)
		}
	}
	return s.write(func(tx *writeTx) error {
		row, err := findRow(tx, id)
		if err != nil {
			return err
		}
		return addScores(tx, row, scores...)
	})
}

func addScores(tx *writeTx, row int64, scores ...trace.Score) error {
	all, err := readScores(tx, row)
	if err != nil {
		return err
	}
	for _, score := range scores {
		added := time.Now().UnixNano()
		if len(all) > 0 {
			added = max(added, all[len(all)-1].added+1)
		}
		score.Name, score.Note = score.FullName(), endOf(score.Note)
		all, err = putScore(tx, row, all, storedScore{score, added})
		if err != nil {
			return err
		}
	}
	return nil
}

// maxNote is the size in bytes of the longest note.
const maxNote = 4096

// endOf shortens a note from its start, because tests sum up at their end.
func endOf(note string) string {
	note = strings.TrimRight(note, " \t\r\n")
	return strings.ToValidUTF8(note[max(0, len(note)-maxNote):], "")
}

type storedScore struct {
	trace.Score
	added int64
}

// scoreLog is a rollout's scores, oldest first.
type scoreLog []storedScore

func (l scoreLog) reward(end trace.Ending) *float64 { return trace.Reward(end, l.scores()) }

func (l scoreLog) scores() []trace.Score {
	scores := make([]trace.Score, len(l))
	for i, s := range l {
		scores[i] = s.Score
	}
	return scores
}

// overflows reports whether the rollout's reward, or an agent's, is too large for a number.
func (l scoreLog) overflows() bool {
	finished := ending.Finished.Because("").Ending()
	sums := slices.AppendSeq([]*float64{l.reward(finished)}, maps.Values(trace.AgentRewards(finished, l.scores())))
	return slices.ContainsFunc(sums, func(sum *float64) bool { return sum != nil && !finite(*sum) })
}

// notes returns the note of each name's latest score, for those that have one.
func (l scoreLog) notes() map[string]string {
	notes := map[string]string{}
	for _, s := range l {
		notes[s.Name] = s.Note
	}
	maps.DeleteFunc(notes, func(_, note string) bool { return note == "" })
	if len(notes) == 0 {
		return nil
	}
	return notes
}

func readScores(q querier, row int64) (scoreLog, error) {
	return collect(q, func(s *storedScore) []any {
		return []any{&s.Name, &s.Value, &s.Weight, &s.Error, &s.Fault, &s.Note, &s.Agent, &s.added}
	},
		`SELECT name, value, weight, error, fault, note, agent, added FROM scores WHERE rollout = ? ORDER BY added, n`, row)
}

// putScore adds s to a rollout that has these scores, and returns them all.
func putScore(tx *writeTx, row int64, scores scoreLog, s storedScore) (scoreLog, error) {
	var end trace.Ending
	if err := tx.QueryRow(`SELECT status, fixed_reward FROM rollouts WHERE n = ?`, row).Scan(&end.Status, &end.FixedReward); err != nil {
		return nil, err
	}
	// A merge may bring a score that is older than those at hand.
	scores = append(scores, s)
	slices.SortStableFunc(scores, func(a, b storedScore) int { return cmp.Compare(a.added, b.added) })
	if scores.overflows() {
		return nil, fmt.Errorf("score %q: the weighted sum is too large for a number", s.Name)
	}
	reward := scores.reward(end)
	n, err := tx.insert(`INSERT INTO scores (rollout, name, value, weight, error, fault, note, agent, added, reward) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)`,
		row, s.Name, s.Value, s.Weight, s.Error, s.Fault, s.Note, s.Agent, s.added, reward)
	if err != nil {
		return nil, err
	}
	return scores, tx.exec(`UPDATE rollouts SET reward = ?, last_score = ? WHERE n = ?`, reward, n, row)
}
