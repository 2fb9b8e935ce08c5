package control

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"net/http"
	"slices"
	"sync"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/trace"
)

// hosted is a rollout whose agent the trainer runs, from its opening to its seal.
type hosted struct {
	session *interception.Session
	// mu is held throughout a seal, so that only one seal's reward is stored.
	mu     sync.Mutex
	sealed bool
	// claimed is true once the trainer has sent its seal, even if the store did not take it.
	claimed bool
}

func (a *API) openRollout(c echo.Context) error {
	var spec run.Spec
	var given json.RawMessage
	var harness string
	var value *label
	if err := a.readSpec(c, &spec, fields{"task": &given, "harness": &harness, "session": &value}); err != nil {
		return err
	}
	if spec.ForksSeveralTurns() {
		return badField("fork.turn", "one rollout starts at one turn; POST /api/runs takes several")
	}
	opts := spec.Hosted(a.cfg.Defaults, int(a.opened.Add(1)))
	opts.Profile = cmp.Or(harness, a.cfg.Profile)
	if given != nil {
		opts.Task = given
	}
	var task struct{ ID label }
	if json.Unmarshal(opts.Task, &task) == nil && task.ID != "" {
		opts.TaskID = string(task.ID)
	}
	var session *interception.Session
	var err error
	if value == nil {
		session, err = a.host(c.Request().Context(), opts)
	} else {
		opts.Enforce = cmp.Or(spec.Enforce, interception.Withhold) // the root has no /tool
		session, err = a.openAhead(c.Request().Context(), string(*value), opts)
	}
	if err != nil {
		return err
	}

	url, key := cmp.Or(a.cfg.PublicURL, c.Scheme()+"://"+c.Request().Host)+session.Path(), session.Key()
	return c.JSON(http.StatusCreated, map[string]any{
		"id": session.ID(), "url": url, "api_key": key,
		"env": map[string]string{
			"OPENAI_BASE_URL": url + "/v1", "OPENAI_API_KEY": key,
			"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key,
			"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": key,
			"INTERPOSE_URL": url, "INTERPOSE_API_KEY": key,
		},
	})
}

// host opens a rollout whose agent the trainer runs.
func (a *API) host(ctx context.Context, opts interception.Options) (*interception.Session, error) {
	session, err := a.cfg.Server.Open(ctx, opts)
	if err != nil {
		return nil, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.hosted[session.ID()] = &hosted{session: session}
	return session, nil
}

var (
	endStatuses = []trace.Status{trace.Completed, trace.Terminated, trace.Truncated, trace.Timeout, trace.Interrupted, trace.Failed}
	causes      = ending.Causes()
)

// readEnding reads the body of a seal.
func (a *API) readEnding(c echo.Context) (end trace.Ending, reward *float64, err error) {
	err = a.readBody(c, fields{"status": &end.Status, "cause": &end.Cause, "reason": &end.Reason, "reward": &reward})
	switch {
	case err != nil:
	case end.Status != "" && !slices.Contains(endStatuses, end.Status):
		err = badField("status", "want one of %s, not %q", endStatuses, end.Status)
	case end.Cause != "" && !slices.Contains(causes, end.Cause):
		err = badField("cause", "want one of %s, not %q", causes, end.Cause)
	case end.Cause != "" && end.Status != "" && end.Status != trace.Failed:
		err = badField("cause", "only a failed rollout has one")
	}
	return end, reward, err
}

func (a *API) sealRollout(c echo.Context) error {
	end, reward, err := a.readEnding(c)
	if err != nil {
		return err
	}
	a.mu.Lock()
	h := a.hosted[c.Param("id")]
	a.mu.Unlock()
	if h != nil {
		if err := a.claim(h, end, reward); err != nil {
			return err
		}
	}
	summary, err := a.cfg.Store.Summary(c.Param("id"))
	if err != nil {
		return err
	}
	if !summary.Sealed {
		return refuse(http.StatusConflict, "rollout %s belongs to a run or to another process, and is sealed there", summary.ID)
	}
	if ending.IsUnclaimed(summary) && summary.FixedReward == nil {
		return refuse(http.StatusConflict, "this seal comes too late, and was not recorded: rollout %s is sealed as %s with no reward, because %s. "+
			"To give it one all the same, add a score named %q", summary.ID, summary.Status, summary.ScoreErrors[ending.SealScore], ending.SealScore)
	}
	return c.JSON(http.StatusOK, summary)
}

// claim is the trainer's seal. The reward is stored first, so no reader finds the
// rollout sealed without it. After an error it can be repeated.
func (a *API) claim(h *hosted, end trace.Ending, reward *float64) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.sealed {
		return nil
	}
	if reward != nil {
		if err := a.cfg.Store.AddScores(h.session.ID(), trace.Score{Name: ending.SealScore, Value: *reward, Weight: 1}); err != nil {
			return err
		}
	}
	h.claimed = true
	// The reason is often an exception's text.
	end.Reason = redact.Secrets(end.Reason, h.session.Key(), a.cfg.AdminKey, a.cfg.Sessions.Key)
	return a.seal(h, end)
}

// giveUp seals a rollout without its trainer. The scores that it has may be only a
// part, so it is left with no reward.
func (a *API) giveUp(h *hosted, why *ending.Report) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.sealed {
		return nil
	}
	if !h.claimed {
		if err := a.cfg.Store.AddScores(h.session.ID(), ending.UnclaimedScore(why.Reason)); err != nil {
			return err
		}
	}
	return a.seal(h, why.Ending())
}

// seal needs h.mu.
func (a *API) seal(h *hosted, end trace.Ending) error {
	if _, err := h.session.Seal(a.ctx, end); err != nil {
		return err
	}
	h.sealed = true
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.hosted, h.session.ID())
	return nil
}

func (a *API) addScore(c echo.Context) error {
	score := trace.Score{Weight: 1}
	var value *float64
	body := fields{
		"name": &score.Name, "value": &value, "weight": &score.Weight,
		"note": &score.Note, "agent": &score.Agent, "error": &score.Error,
	}
	if err := a.readBody(c, body); err != nil {
		return err
	}
	switch {
	case score.Name == "":
		return badField("name", "is required")
	case score.Error != "" && value != nil:
		return badField("error", "a scorer that failed gave no value")
	case score.Error != "":
		score, value = ending.FailedScore(score.Name, nil, score.Error, score.Weight == 0), new(0.0)
	case value == nil:
		return badField("value", "is required")
	case math.IsInf(*value*score.Weight, 0):
		return badField("weight", "times the value is too large for a number")
	}
	score.Value = *value
	if err := a.cfg.Store.AddScores(c.Param("id"), score); err != nil {
		return err
	}
	summary, err := a.cfg.Store.Summary(c.Param("id"))
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, summary)
}
