package storage

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// sweepAfter is the longest that a write waits for a Flush.
const sweepAfter = 100 * time.Millisecond

// Change is a set of additions to a rollout that are committed together.
type Change struct {
	// Nodes continue the rollout's numbering from 0. Anything in a Change may
	// name only the nodes of that Change and of earlier ones. A node with a CopyOf and
	// no Message has the Message, Original and Origin of that node, at no cost.
	Nodes []trace.Node
	// ToolCalls replace the ledger's entries of the same ID. The ledger keeps
	// the order in which IDs were first written.
	ToolCalls  []trace.LedgerEntry
	ModelCalls []trace.ModelCall
	Receipts   []trace.Receipt
	// Files continues the steps of a tracked rollout. Contents holds what those list as theirs,
	// but for what the store has already. It may come in an earlier Change.
	Files    []trace.FileStep
	Contents [][]byte
	// Metrics, if not nil, replaces all of the rollout's metrics.
	Metrics map[string]float64
	// Ending records how the rollout ended, ahead of the seal. The first one
	// wins, and it holds even if the process dies before sealing.
	Ending *trace.Ending
}

// Recorder writes one open rollout. It is safe for concurrent use.
type Recorder struct {
	store *Store
	id    string
	row   int64

	mu      sync.Mutex
	pending []Change

	flushing sync.Mutex // keeps commits in order, and guards what follows
	tally    *tally     // nil once sealed
	encoder  *encoder
	// unwritten holds the updates that met a locked store, and are tried again.
	unwritten []*update
	// err is set once a write is lost.
	err error
}

// Begin records the start of a rollout, whose ID must be new to the store. It
// is committed on return.
func (s *Store) Begin(h trace.Header) (*Recorder, error) {
	r := &Recorder{store: s, id: h.ID, tally: newTally(), encoder: newEncoder()}
	if err := r.begin(h); err != nil {
		return nil, fmt.Errorf("begin rollout %s: %w", h.ID, err)
	}
	return r, nil
}

func (r *Recorder) begin(h trace.Header) error {
	switch {
	case h.ID == "":
		return errors.New("the ID is empty")
	case len(h.Task) > 0 && !json.Valid(h.Task):
		return errors.New("the task is not JSON")
	case len(h.Metadata) > 0 && !json.Valid(h.Metadata):
		return errors.New("the metadata is not JSON")
	case len(h.Settings) > 0 && !json.Valid(h.Settings):
		return errors.New("the settings are not JSON")
	}
	if h.Started.IsZero() {
		h.Started = time.Now()
	}
	var blobs []blob
	var taskBlob, forkedFrom, forkedTurn any
	if len(h.Task) >= sharePrompt {
		blobs = []blob{newBlob(h.Task)}
		h.Task, taskBlob = nil, blobs[0].hash[:]
	}
	if h.ForkedFrom != nil {
		forkedFrom, forkedTurn = h.ForkedFrom.ID, h.ForkedFrom.Turn
	}
	owner, err := r.store.ownerID()
	if err != nil {
		r.store.health.note(err)
		return err
	}
	return r.store.write(func(tx *writeTx) (err error) {
		r.row, err = tx.insert(`INSERT INTO rollouts
			(n, id, run, task_id, group_id, harness, model, started, owner, forked_from, forked_turn, metadata, task, task_blob, format, settings, resumed_from)
			VALUES (`+nextRow+`, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, nullif(?, ''))`,
			h.ID, h.Run, h.TaskID, h.Group, h.Harness, h.Model, h.Started.UnixNano(), owner,
			forkedFrom, forkedTurn, textOrNull(h.Metadata), textOrNull(h.Task), taskBlob, len(migrations), textOrNull(h.Settings), h.ResumedFrom)
		if err != nil {
			return err
		}
		return putBlobs(tx, r.row, blobs)
	})
}

// nextRow is the number for a new row of rollouts. A tombstone keeps its rollout's.
const nextRow = `1 + max((SELECT coalesce(max(n), 0) FROM rollouts), (SELECT coalesce(max(n), 0) FROM tombstones))`

func textOrNull(b []byte) any {
	if len(b) == 0 {
		return nil
	}
	return string(b)
}

// Write queues c, and never waits for the disk. Changes are committed in order,
// by the next Flush or within about 100 ms. The caller must not modify anything
// that c refers to afterwards. Errors are reported by Flush.
func (r *Recorder) Write(c Change) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pending = append(r.pending, c); len(r.pending) == 1 {
		r.store.markDirty(r)
	}
}

// Flush returns once all earlier Writes are committed. After an error nothing
// more is recorded, and every Flush returns that error.
func (r *Recorder) Flush() error {
	r.flushing.Lock()
	defer r.flushing.Unlock()
	if err := r.flush(); r.err == nil {
		r.err = err // the caller acts on it, so the record must not go on as if all were well
	}
	return r.err
}

// flush returns an error that is not in r.err if the store was locked. Nothing is lost then.
func (r *Recorder) flush() error {
	r.mu.Lock()
	changes := r.pending
	r.pending = nil
	r.mu.Unlock()
	if len(changes)+len(r.unwritten) == 0 {
		return r.err
	}
	defer r.markClean()
	return r.commit(changes...)
}

func (r *Recorder) commit(changes ...Change) error {
	if r.err != nil {
		return r.err
	}
	err := r.write(changes)
	if err == nil {
		return nil
	}
	err = fmt.Errorf("record rollout %s: %w", r.id, err)
	if sqliteCode(err) != codeBusy {
		r.err = err
	}
	return err
}

func (r *Recorder) write(changes []Change) error {
	if r.tally == nil {
		return ErrSealed
	}
	u, err := newUpdate(r.row, r.tally, r.encoder, changes...)
	if err != nil {
		return err
	}
	r.unwritten = append(r.unwritten, u)
	err = r.store.write(func(tx *writeTx) error {
		for _, u := range r.unwritten {
			if err := u.apply(tx); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil {
		r.unwritten = nil
	}
	return err
}

// Seal commits what has been written, closes the ledger and
// makes the trace unchangeable. end counts unless an Ending was written before.
// If a write was lost, the rollout is sealed as failed with cause storage
// instead. Seal may be repeated, also after an error.
func (r *Recorder) Seal(end trace.Ending) (trace.Summary, error) {
	r.flushing.Lock()
	defer r.flushing.Unlock()
	if r.tally == nil {
		return r.store.Summary(r.id)
	}
	if err := checkEnding(end); err != nil {
		return trace.Summary{}, fmt.Errorf("seal rollout %s: %w", r.id, err)
	}
	err := r.flush()
	if err == nil && len(r.tally.unsettled) > 0 {
		err = r.commit(r.tally.settlement())
	}
	lost := r.err
	if err != nil && lost == nil {
		return trace.Summary{}, fmt.Errorf("seal rollout %s: %w", r.id, err)
	}
	if lost != nil && end.Cause != trace.CauseStorage {
		end = ending.StoreFailed.Because(lost.Error()).Ending()
	}
	var summary trace.Summary
	err = r.store.write(func(tx *writeTx) (err error) {
		if lost != nil {
			err = sealStored(tx, r.row, end)
		} else {
			err = seal(tx, r.row, end, r.tally)
		}
		if err == nil {
			summary, err = readSummary(newBlobReader(tx), r.row)
		}
		return err
	})
	if err != nil {
		return trace.Summary{}, fmt.Errorf("seal rollout %s: %w", r.id, err)
	}
	r.tally, r.encoder, r.unwritten = nil, nil, nil
	return summary, nil
}

func checkEnding(end trace.Ending) error {
	if end.Status == "" || end.Status == trace.Open {
		return fmt.Errorf("a rollout cannot end with status %q", end.Status)
	}
	if end.FixedReward != nil && !finite(*end.FixedReward) {
		return fmt.Errorf("the reward %v is not a finite number", *end.FixedReward)
	}
	return nil
}

func finite(v float64) bool { return !math.IsNaN(v) && !math.IsInf(v, 0) }

// update is a run of changes, encoded and ready for the writer.
type update struct {
	row           int64
	data          []byte
	blobs         []blob
	files         []trace.FileStep
	totals        *tally // nil if they stay as they are
	interventions []byte
	metrics       []byte
	ending        *trace.Ending
}

// newUpdate does the costly part of a commit, so that the writer need not. It adds the changes to t.
func newUpdate(row int64, t *tally, enc *encoder, changes ...Change) (u *update, err error) {
	u = &update{row: row}
	var all record
	var metrics map[string]float64
	turns := t.turns
	for _, c := range changes {
		if err := t.add(&record{c.Nodes, c.ToolCalls, c.ModelCalls, c.Receipts, c.Files}); err != nil {
			return nil, err
		}
		all.Nodes = append(all.Nodes, c.Nodes...)
		all.ToolCalls = append(all.ToolCalls, c.ToolCalls...)
		all.ModelCalls = append(all.ModelCalls, c.ModelCalls...)
		all.Receipts = append(all.Receipts, c.Receipts...)
		all.Files = append(all.Files, c.Files...)
		for _, data := range c.Contents {
			u.blobs = append(u.blobs, newBlob(data))
		}
		if c.Metrics != nil {
			metrics = c.Metrics
		}
		if u.ending == nil {
			u.ending = c.Ending
		}
	}
	if len(all.ModelCalls) > 0 || t.turns != turns {
		u.totals = t
	}
	if slices.ContainsFunc(all.Receipts, intervened) {
		if u.interventions, err = marshal(t.interventions); err != nil {
			return nil, err
		}
	}
	if metrics != nil {
		if u.metrics, err = marshal(metrics); err != nil {
			return nil, fmt.Errorf("metrics: %w", err)
		}
	}
	if u.ending != nil {
		if err := checkEnding(*u.ending); err != nil {
			return nil, err
		}
	}
	if !all.empty() {
		var shared []blob
		if u.data, shared, err = enc.encode(&all); err != nil {
			return nil, err
		}
		u.blobs, u.files = append(u.blobs, shared...), all.Files
		t.log.Write(u.data)
	}
	return u, nil
}

func (u *update) apply(tx *writeTx) error {
	err := putBlobs(tx, u.row, u.blobs)
	if err == nil {
		err = useContents(tx, u.row, u.files)
	}
	if err == nil && u.data != nil {
		err = putRecord(tx, u.row, u.data)
	}
	if t := u.totals; err == nil && t != nil {
		err = tx.exec(`UPDATE rollouts SET turns = ?, model_version = ?,
			prompt_tokens = ?, completion_tokens = ?, cached_tokens = ?, reasoning_tokens = ? WHERE n = ?`,
			t.turns, t.modelVersion,
			t.usage.PromptTokens, t.usage.CompletionTokens, t.usage.CachedTokens, t.usage.ReasoningTokens, u.row)
	}
	if err == nil && (u.interventions != nil || u.metrics != nil) {
		err = tx.exec(`UPDATE rollouts SET interventions = coalesce(?, interventions), metrics = coalesce(?, metrics) WHERE n = ?`,
			textOrNull(u.interventions), textOrNull(u.metrics), u.row)
	}
	if err == nil && u.ending != nil {
		err = setEnding(tx, u.row, *u.ending)
	}
	return err
}

func putRecord(tx *writeTx, row int64, data []byte) error {
	return tx.exec(`INSERT INTO records (rollout, data) VALUES (?, ?)`, row, data)
}

func (s *Store) markDirty(r *Recorder) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dirty[r] = struct{}{}
	if s.sweeper == nil {
		s.sweeper = time.AfterFunc(sweepAfter, s.sweep)
	}
}

// markClean comes after the commit, so that Close waits for one that is under way.
func (r *Recorder) markClean() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.pending) == 0 {
		r.store.mu.Lock()
		defer r.store.mu.Unlock()
		delete(r.store.dirty, r)
	}
}

// sweep flushes every recorder that has writes waiting, all at once so that they share commits.
func (s *Store) sweep() {
	s.mu.Lock()
	dirty := slices.Collect(maps.Keys(s.dirty))
	if s.sweeper != nil {
		s.sweeper.Stop()
		s.sweeper = nil
	}
	s.mu.Unlock()
	var wg sync.WaitGroup
	for _, r := range dirty {
		wg.Go(func() {
			r.flushing.Lock()
			defer r.flushing.Unlock()
			_ = r.flush() // the error stays with r, or the next Flush or Seal tries again
		})
	}
	wg.Wait()
}
