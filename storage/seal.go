package storage

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/interpose/interpose/trace"
)

// sealedColumns are the columns of rollouts that the digest covers. Stored
// digests depend on these lists and their order, so add only at the end.
const (
	sealedColumns = firstColumns + ", " + laterColumns

	firstColumns = `id, run, task_id, group_id, harness, model, started, status, turns,
		prompt_tokens, completion_tokens, cached_tokens, reasoning_tokens, model_version, interventions, ended,
		cause, fixed_reward, forked_from, forked_turn, reason, metrics, metadata, task, task_blob`
	// laterColumns came after format 1. One that is NULL is left out of the
	// digest, so a rollout that was sealed before it existed keeps its digest.
	laterColumns = `format, settings, bystander, resumed_from`
)

// setEnding does nothing if the rollout has an ending.
func setEnding(tx *writeTx, row int64, end trace.Ending) error {
	scores, err := readScores(tx, row)
	if err != nil {
		return err
	}
	return tx.exec(`UPDATE rollouts SET status = ?, cause = ?, reason = ?, fixed_reward = ?, bystander = nullif(?, false), reward = ?
		WHERE n = ? AND status = 'open'`,
		end.Status, end.Cause, end.Reason, end.FixedReward, end.Bystander, scores.reward(end), row)
}

// seal closes a rollout whose ledger is settled and whose records t has counted.
// It does nothing to one that is sealed.
func seal(tx *writeTx, row int64, end trace.Ending, t *tally) error {
	if err := setEnding(tx, row, end); err != nil {
		return err
	}
	err := tx.exec(`UPDATE rollouts SET ended = ?, owner = NULL WHERE n = ? AND digest IS NULL`, time.Now().UnixNano(), row)
	if err != nil {
		return err
	}
	values, err := sealedValues(tx, row)
	if err != nil {
		return err
	}
	return tx.exec(`UPDATE rollouts SET digest = ? WHERE n = ? AND digest IS NULL`, digest(values, t), row)
}

// sealStored settles and seals a rollout from what the file holds of it.
func sealStored(tx *writeTx, row int64, end trace.Ending) error {
	stored, err := storedRecords(tx, row)
	if err != nil {
		return err
	}
	t, _, err := replay(newBlobReader(tx), stored, nil)
	if errors.Is(err, errDamaged) {
		// One unreadable rollout must not keep the store from opening. Verify names it.
		t, err = newTally(), nil
	}
	if err != nil {
		return err
	}
	u, err := newUpdate(row, t, newEncoder(), t.settlement())
	if err != nil {
		return err
	}
	if err := u.apply(tx); err != nil {
		return err
	}
	return seal(tx, row, end, t)
}

func sealedValues(q querier, row int64) ([]any, error) {
	values := make([]any, strings.Count(sealedColumns, ",")+1)
	fields := make([]any, len(values))
	for i := range values {
		fields[i] = &values[i]
	}
	return values, q.QueryRow(`SELECT `+sealedColumns+` FROM rollouts WHERE n = ?`, row).Scan(fields...)
}

// digest covers a rollout's sealed columns and its records, and through the
// hashes in those, its blobs.
func digest(values []any, t *tally) []byte {
	h := sha256.New()
	first := strings.Count(firstColumns, ",") + 1
	for _, v := range values[:first] {
		fmt.Fprintf(h, "%T %x\n", v, v)
	}
	for i, v := range values[first:] {
		if v != nil {
			fmt.Fprintf(h, "%d %T %x\n", i, v, v)
		}
	}
	h.Write(t.log.Sum(nil))
	return h.Sum(nil)
}
