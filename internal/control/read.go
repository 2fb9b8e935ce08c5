package control

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/internal/export"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// readFilter refuses a parameter that it does not know, which would select too much.
func readFilter(c echo.Context) (f storage.Filter, err error) {
	text := func(to *string) func(string) bool {
		return func(value string) bool { *to = value; return true }
	}
	number := func(to **float64) func(string) bool {
		return func(value string) bool {
			n, err := strconv.ParseFloat(value, 64)
			*to = &n
			return err == nil && !math.IsNaN(n)
		}
	}
	parameters := map[string]func(string) bool{
		"run": text(&f.Run), "group": text(&f.Group), "task": text(&f.TaskID), "harness": text(&f.Harness),
		"model_version": text(&f.ModelVersion), "interceptor": text(&f.Interceptor),
		"min_reward": number(&f.MinReward), "max_reward": number(&f.MaxReward),
		"score": func(value string) bool { f.Scores = append(f.Scores, value); return true },
		"status": func(value string) bool {
			status := trace.Status(value)
			f.Statuses = append(f.Statuses, status)
			return status == trace.Open || slices.Contains(endStatuses, status)
		},
	}
	for name, values := range c.QueryParams() {
		take := parameters[name]
		if take == nil {
			return f, badField(name, "no such filter; there are %s", strings.Join(slices.Sorted(maps.Keys(parameters)), ", "))
		}
		for _, value := range values {
			if !take(value) {
				return f, badField(name, "%q is not valid here; /openapi.json says what is", value)
			}
		}
	}
	return f, nil
}

func (a *API) listRollouts(c echo.Context) error {
	filter, err := readFilter(c)
	if err != nil {
		return err
	}
	var out *json.Encoder // the reply starts once the filter has proved valid
	for summary, err := range a.cfg.Store.List(filter) {
		if err != nil {
			return err
		}
		if out == nil {
			out = lineWriter(c)
		}
		if err := out.Encode(summary); err != nil {
			return err
		}
	}
	if out == nil {
		lineWriter(c)
	}
	return nil
}

// summaryOrTombstone also finds a rollout that was pruned.
func (a *API) summaryOrTombstone(id string) (trace.Summary, error) {
	summary, err := a.cfg.Store.Summary(id)
	if !errors.Is(err, storage.ErrNotFound) {
		return summary, err
	}
	for tombstone, err := range a.cfg.Store.List(storage.Filter{IDs: []string{id}, WithPruned: true}) {
		return tombstone, err
	}
	return summary, err
}

// readTrace waits for one of a few places, so that a trainer who asks for a whole batch
// at once leaves cores, and connections to the store, for the rollouts that are running.
func (a *API) readTrace(c echo.Context) (*trace.Trace, error) {
	select {
	case a.reading <- struct{}{}:
		defer func() { <-a.reading }()
		return a.cfg.Store.Trace(c.Param("id"))
	case <-c.Request().Context().Done():
		return nil, c.Request().Context().Err()
	}
}

func (a *API) getTrace(c echo.Context) error {
	t, err := a.readTrace(c)
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, t)
}

func (a *API) getSamples(c echo.Context) error {
	var opts trace.RowOptions
	if echo.QueryParamsBinder(c).Bool("all_branches", &opts.AllBranches).BindError() != nil {
		return badField("all_branches", "want true or false")
	}
	t, err := a.readTrace(c)
	if err != nil {
		return err
	}
	ofTurns, err := a.turnAdvantages(c, t)
	if err != nil {
		return err
	}
	rows, leftOut := export.Rows(t, opts)
	// A reason may quote an engine, and clients bound what they read of headers.
	for _, note := range leftOut[:min(len(leftOut), 8)] {
		c.Response().Header().Add("Interpose-Left-Out", fmt.Sprintf("%+.200q", note.Reason()))
	}
	lineWriter(c)
	for row := range rows {
		if err := export.WriteRow(c.Response(), row, ofTurns(row)); err != nil {
			return err
		}
	}
	return nil
}
