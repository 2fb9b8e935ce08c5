package viewer

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

const (
	maxListed     = 256
	promptExcerpt = 200 // characters
	rewardBins    = 20
)

// filter reads the parameters that the page also keeps in its links.
func (v *Viewer) filter(c echo.Context) (storage.Filter, error) {
	f := storage.Filter{
		Run: c.QueryParam("run"), Group: c.QueryParam("group"), TaskID: c.QueryParam("task"), Harness: c.QueryParam("harness"),
		Interceptor: c.QueryParam("interceptor"), ModelVersion: c.QueryParam("version"), ForkedFrom: c.QueryParam("parent"),
		Search: c.QueryParam("q"), Limit: maxListed,
	}
	f.Scores = slices.DeleteFunc(slices.Clone(c.QueryParams()["score"]), func(condition string) bool { return condition == "" })
	f.Sort, f.Descending = strings.CutPrefix(c.QueryParam("sort"), "-")
	if status := c.QueryParam("status"); status != "" {
		f.Statuses = []trace.Status{trace.Status(status)}
	}
	var low, high float64
	var turn int
	var until time.Time
	errs := echo.QueryParamsBinder(c).Float64("min", &low).Float64("max", &high).Int("limit", &f.Limit).Int("offset", &f.Offset).
		Int("turn", &turn).Time("until", &until, time.RFC3339Nano).BindErrors()
	if len(errs) > 0 {
		name := errs[0].(*echo.BindingError).Field //nolint:errorlint // the binder makes no other kind
		return f, echo.NewHTTPError(http.StatusBadRequest, fmt.Sprintf("%s must be a number, and is %q.", name, c.QueryParam(name)))
	}
	if c.QueryParam("min") != "" {
		f.MinReward = &low
	}
	if c.QueryParam("max") != "" {
		f.MaxReward = &high
	}
	if !until.IsZero() {
		f.StartedBefore = until.Add(time.Nanosecond)
	}
	f.Limit = max(1, min(f.Limit, maxListed))
	var err error
	if f.ForkedFrom != "" && c.QueryParam("turn") != "" {
		f.IDs, err = v.forksAt(f.ForkedFrom, turn)
	}
	return f, err
}

// listed is a summary with the start of its prompt in place of its task, which
// may hold whole files.
type listed struct {
	trace.Summary
	Prompt string `json:"prompt"`
}

func (v *Viewer) rollouts(c echo.Context) error {
	f, err := v.filter(c)
	if err != nil {
		return err
	}
	rollouts := []listed{}
	for summary, err := range v.store.List(f) {
		if err != nil {
			return err
		}
		var task struct{ Prompt string }
		if json.Unmarshal(summary.Task, &task) != nil {
			_ = json.Unmarshal(summary.Task, &task.Prompt) // a task is any JSON value, and need have no prompt
		}
		summary.Task, summary.Metadata = nil, nil
		rollouts = append(rollouts, listed{summary, fmt.Sprintf("%.*s", promptExcerpt, task.Prompt)})
	}
	return c.JSON(http.StatusOK, rollouts)
}

func (v *Viewer) runs(c echo.Context) error {
	runs, err := v.store.Runs()
	if err != nil {
		return err
	}
	for i := range runs {
		runs[i].Settings = nil
	}
	return c.JSON(http.StatusOK, append([]storage.Run{}, runs...))
}

func (v *Viewer) stats(c echo.Context) error {
	f, err := v.filter(c)
	if err != nil {
		return err
	}
	stats, err := v.store.Stats(f)
	if err != nil {
		return err
	}
	reply := struct {
		storage.Stats
		Histogram *histogram `json:"histogram"`
	}{stats, newHistogram(stats.Rewards)}
	reply.Rewards = nil
	return c.JSON(http.StatusOK, reply)
}

// histogram has bins of equal width from Low to High, a range that includes 0.
type histogram struct {
	Low  float64 `json:"low"`
	High float64 `json:"high"`
	Bins []bin   `json:"bins"`
}

// bin has the least and greatest reward in it, so that a filter by those two
// selects exactly the rollouts that it counts.
type bin struct {
	Count int     `json:"count"`
	Min   float64 `json:"min"`
	Max   float64 `json:"max"`
}

// newHistogram returns nil for no rewards. They must be in rising order.
func newHistogram(rewards []storage.RewardCount) *histogram {
	if len(rewards) == 0 {
		return nil
	}
	h := &histogram{min(0, rewards[0].Reward), max(0, rewards[len(rewards)-1].Reward), make([]bin, rewardBins)}
	if h.Low == h.High {
		h.High = 1
	}
	for _, r := range slices.Backward(rewards) {
		// The nudge keeps a reward on an edge, such as 0.15, from rounding into the bin below.
		share := (r.Reward/2 - h.Low/2) / (h.High/2 - h.Low/2) // halved, so that it cannot overflow
		b := &h.Bins[max(0, min(int(share*rewardBins+1e-9), rewardBins-1))]
		if b.Count == 0 {
			b.Max = r.Reward
		}
		b.Count, b.Min = b.Count+r.Count, r.Reward
	}
	return h
}
