package storage

import (
	"database/sql"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/interpose/interpose/trace"
)

// keptColumns are those of rollouts that a tombstone keeps as they are.
const keptColumns = `id, digest, run, task_id, group_id, started, status, cause, bystander, fixed_reward, reward, forked_from, forked_turn, resumed_from`

// withTombstones is the table of rollouts and of tombstones, as far as a [Filter] and [Stats] read it.
const withTombstones = `(
	SELECT n, ` + keptColumns + `, harness, model_version, interventions, reason, turns, prompt_tokens, completion_tokens, ended FROM rollouts
	UNION ALL
	SELECT n, ` + keptColumns + `, '', '', NULL, '', NULL, NULL, NULL, NULL FROM tombstones)`

// putTombstone gives a sealed rollout its tombstone, after which it can be deleted. The
// seeds are kept so that a resumed run gives no other rollout the same. The conditions, turns
// and model version say which forks a pruned one may be averaged with.
func putTombstone(tx *writeTx, row int64, taskHash uint64) error {
	agentRewards, err := encodeAgentRewards(tx, row)
	if err != nil {
		return err
	}
	return tx.exec(`INSERT INTO tombstones (n, `+keptColumns+`, turns, model_version, agent_rewards, task_hash, seeds)
		SELECT n, `+keptColumns+`, turns, model_version, ?, ?, nullif(json_patch('{}', json_object(
			'conditions', settings ->> '$.conditions',
			'sampling', json((SELECT json_group_object(key, value) FROM json_each(settings, '$.sampling')
				WHERE key GLOB '*seed' HAVING count(*) > 0)))), '{}')
		FROM rollouts WHERE n = ?`, agentRewards, int64(taskHash), row)
}

// encodeAgentRewards returns those of a rollout as JSON, or NULL if it has none.
func encodeAgentRewards(tx *writeTx, row int64) (sql.NullString, error) {
	var end trace.Ending
	if err := tx.QueryRow(`SELECT status, fixed_reward FROM rollouts WHERE n = ?`, row).Scan(&end.Status, &end.FixedReward); err != nil {
		return sql.NullString{}, err
	}
	scores, err := readScores(tx, row)
	if err != nil {
		return sql.NullString{}, err
	}
	rewards := trace.AgentRewards(end, scores.scores())
	text, err := json.Marshal(rewards)
	return sql.NullString{String: string(text), Valid: rewards != nil}, err
}

// readTombstones returns what is left of those of these rows that were pruned.
func readTombstones(q querier, rows []int64) (map[int64]trace.Summary, error) {
	type scanned struct {
		trace.Summary
		row, taskHash        int64
		digest, agentRewards []byte
		forkedFrom           sql.NullString
		forkedTurn           sql.Null[int]
		resumedFrom          sql.NullString
	}
	all, err := collect(q, func(s *scanned) []any {
		return []any{
			&s.row, &s.ID, &s.digest, &s.Run, &s.TaskID, &s.Group, (*unixNano)(&s.Started), &s.Status, &s.Cause,
			&s.Bystander, &s.FixedReward, &s.Reward, &s.forkedFrom, &s.forkedTurn, &s.resumedFrom, &s.taskHash, (*[]byte)(&s.Settings), &s.Turns, &s.ModelVersion,
			&s.agentRewards,
		}
	}, `SELECT n, id, digest, run, task_id, group_id, started, status, cause,
		bystander IS NOT NULL, fixed_reward, reward, forked_from, forked_turn, resumed_from, task_hash, seeds,
		coalesce(turns, 0), coalesce(model_version, ''), agent_rewards
		FROM tombstones WHERE n`+inList, list(rows))

	summaries := map[int64]trace.Summary{}
	for _, s := range all {
		s.Sealed = true
		s.ResumedFrom = s.resumedFrom.String
		s.Scores, s.Metrics = map[string]float64{}, map[string]float64{}
		s.Tombstone = &trace.Tombstone{Digest: hex.EncodeToString(s.digest), TaskHash: uint64(s.taskHash)}
		if s.agentRewards != nil && json.Unmarshal(s.agentRewards, &s.AgentRewards) != nil {
			return nil, fmt.Errorf("the tombstone of rollout %s is %w", s.ID, errDamaged)
		}
		if s.forkedFrom.Valid {
			s.ForkedFrom = &trace.ForkPoint{ID: s.forkedFrom.String, Turn: s.forkedTurn.V}
		}
		summaries[s.row] = s.Summary
	}
	return summaries, err
}

// mergeTombstones copies those of from whose rollout s has never had, so that their
// siblings have the same advantages in both stores.
func (s *Store) mergeTombstones(from *Store) error {
	const columns = keptColumns + `, task_hash, seeds, turns, model_version, agent_rewards`
	width := strings.Count(columns, ",") + 1
	fields := func(values *[]any) (pointers []any) {
		*values = make([]any, width)
		for i := range *values {
			pointers = append(pointers, &(*values)[i])
		}
		return pointers
	}
	rows, err := column[int64](from.reads, `SELECT n FROM tombstones ORDER BY n`)
	if err != nil {
		return explain(err)
	}
	for page := range slices.Chunk(rows, mergeBatch) {
		tombstones, err := collect(from.reads, fields, `SELECT `+columns+` FROM tombstones WHERE n`+inList, list(page))
		if err != nil {
			return explain(err)
		}
		err = s.write(func(tx *writeTx) error {
			for _, values := range tombstones {
				err := tx.exec(`INSERT INTO tombstones (n, `+columns+`) SELECT `+nextRow+strings.Repeat(", ?", width)+`
					WHERE NOT EXISTS (SELECT 1 FROM `+withTombstones+` WHERE id = ?)`, append(values[:width:width], values[0])...)
				if err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
