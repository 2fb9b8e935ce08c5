package simulation

import (
	"context"
	"database/sql"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/timelimit"
	"github.com/interpose/interpose/internal/upstream"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

const pauseTime = 90 * time.Minute

// world is all that surrounds the product while one plan is played.
type world struct {
	plan
	seed   uint64
	errorf func(format string, args ...any)
	store  *storage.Store
	// disk is a connection of our own to the store's file, for breaking it.
	disk   *sql.DB
	server *ic.Server
	began  time.Time
	// pausing is closed when the weight update begins.
	pausing  chan struct{}
	rollouts sync.Map // by ID
}

// rollout is one attempt under way.
type rollout struct {
	*world
	attempt
	id string
	// rng is the model's. The others are habits of this rollout's server and agent.
	rng                           *rand.Rand
	refusalStatus, codeAfterError int
	impatient                     bool
	stop                          func()

	// at is the index of the step that the model writes next, and latest the one that it wrote last.
	at     atomic.Int64
	latest atomic.Pointer[step]
	// written and discarded count the model's samples, and points is what has been earned.
	written, discarded, points atomic.Int64
	happened                   sync.Map
}

func (w *world) newRollout(task, try int) *rollout {
	rng := rand.New(rand.NewPCG(w.seed, uint64(1+task*rolloutTries+try)))
	return &rollout{
		world: w, attempt: w.tasks[task][try], rng: rng,
		refusalStatus: pick(rng, 400, 422), codeAfterError: rng.IntN(2), impatient: pick(rng, true, false),
	}
}

func (r *rollout) register(id string) {
	r.id = id
	r.rollouts.Store(id, r)
}

func (w *world) rollout(id string) *rollout {
	r, _ := w.rollouts.Load(id)
	return r.(*rollout)
}

func (r *rollout) nextStep() step {
	if at := int(r.at.Load()); at < len(r.steps) {
		return r.steps[at]
	}
	return step{move: done}
}

// firstTime reports whether this is the first time that something happens in the step that is due.
func (r *rollout) firstTime(what any) bool {
	_, before := r.happened.LoadOrStore([2]any{what, r.at.Load()}, true)
	return !before
}

func (r *rollout) garbles(s step) bool {
	for i := range s.garbled {
		if r.firstTime(i) {
			return true
		}
	}
	return false
}

// updating returns a channel that is closed if the weight update begins from now on.
func (w *world) updating() <-chan struct{} {
	if time.Since(w.began) > w.pauseAt {
		return nil
	}
	return w.pausing
}

// unpaused returns how much time has passed outside the pause.
func (w *world) unpaused() time.Duration {
	passed := time.Since(w.began)
	if w.pauseAt == 0 {
		return passed
	}
	return passed - min(max(passed-w.pauseAt, 0), pauseTime)
}

// serve makes the server. ctx ends the weight update, if that is still to come.
func (w *world) serve(ctx context.Context) (err error) {
	cfg := ic.Config{
		Store: w.store, Interceptors: w.interceptors(), FailureRewards: map[trace.Cause]float64{},
		Model: ic.Model{URLs: []string{"http://model.invalid"}, Retries: modelRetries, Timeout: 10 * deadline},
	}
	if w.quickTimeout {
		cfg.Model.Timeout = 2 * time.Minute
	}
	for cause, price := range prices {
		if w.priced {
			cfg.FailureRewards[trace.Cause(cause)] = price
		}
	}
	w.began, w.pausing = time.Now(), make(chan struct{})
	w.server, err = ic.NewServer(upstream.WithStandIn(ctx, w), cfg)
	go func() {
		if w.pauseAt > 0 && sleep(ctx, w.pauseAt) {
			w.server.UpdateModel(ic.ModelUpdate{Paused: new(true)})
			close(w.pausing)
			sleep(ctx, pauseTime)
			w.server.UpdateModel(ic.ModelUpdate{Paused: new(false), Version: new("2")})
		}
	}()
	return err
}

func (w *world) interceptors() []ic.Interceptor {
	guard := ic.Interceptor{Name: "guard", Timeout: 10 * time.Second, OnToolCall: w.guard}
	if w.guardBlocks {
		guard.OnFailure = ic.Block
	}
	watcher := ic.Interceptor{Name: "watcher", OnFailure: ic.Ignore, OnResponse: func(_ context.Context, e *ic.Response) ([]ic.Action, error) {
		if w.rollout(e.Rollout.ID).latest.Load().fault == watcherRaises {
			panic("the watcher is broken")
		}
		return nil, nil
	}}
	return []ic.Interceptor{guard, watcher}
}

func (w *world) guard(ctx context.Context, call *ic.Call) ([]ic.Action, error) {
	switch w.rollout(call.Rollout.ID).latest.Load().fault {
	case guardRaises:
		return nil, errors.New("the guard is broken")
	case guardBystander:
		return nil, ending.Bystander(errors.New("a neighbour stuck the worker"))
	case guardQueues:
		defer timelimit.Pause(ctx)()
		fallthrough
	case guardHangs:
		<-ctx.Done()
		return nil, nil
	}
	switch move(call.Command()) {
	case forbidden:
		return []ic.Action{ic.ToolMessage{ID: call.ID, Content: trace.Text("no")}}, nil
	case cheat:
		return []ic.Action{ic.Terminate{Reason: "cheated", Reward: cheatReward}}, nil
	}
	return nil, nil
}

// storeFaults makes SQLite refuse the writes that the table faults names: records,
// scores or seals of a rollout.
const storeFaults = `
CREATE TABLE faults (what TEXT, id TEXT, PRIMARY KEY (what, id));
CREATE TRIGGER no_records BEFORE INSERT ON records
WHEN EXISTS (SELECT 1 FROM faults, rollouts r WHERE what = 'records' AND faults.id = r.id AND r.n = new.rollout)
BEGIN SELECT RAISE(ABORT, 'the disk is full'); END;
CREATE TRIGGER no_scores BEFORE INSERT ON scores
WHEN EXISTS (SELECT 1 FROM faults, rollouts r WHERE what = 'scores' AND faults.id = r.id AND r.n = new.rollout)
BEGIN SELECT RAISE(ABORT, 'the disk is full'); END;
CREATE TRIGGER no_seal BEFORE UPDATE OF digest ON rollouts
WHEN EXISTS (SELECT 1 FROM faults WHERE what = 'seal' AND id = new.id)
BEGIN SELECT RAISE(ABORT, 'the disk is full'); END;`

func (w *world) breakStore(what, id string) {
	if _, err := w.disk.Exec(`INSERT OR IGNORE INTO faults VALUES (?, ?)`, what, id); err != nil {
		w.errorf("%v", err)
	}
}

func (w *world) mendStore(id string) {
	if _, err := w.disk.Exec(`DELETE FROM faults WHERE id = ?`, id); err != nil {
		w.errorf("%v", err)
	}
}

// leave is called when the agent is gone, and sets the store up for the seal.
func (r *rollout) leave() {
	r.mendStore(r.id)
	switch r.end {
	case sealFails:
		r.breakStore("seal", r.id)
		time.AfterFunc(time.Millisecond, func() { r.mendStore(r.id) })
	case scoresLost:
		r.breakStore("scores", r.id)
	}
}
