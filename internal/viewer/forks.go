package viewer

import (
	"fmt"
	"net/http"
	"strings"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/internal/credit"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// credit answers with the value after each turn at which a rollout was forked.
func (v *Viewer) credit(c echo.Context) error {
	t, err := v.store.Trace(c.QueryParam("id"))
	if err != nil {
		return err
	}
	measured, err := credit.Measure(v.store, t, "")
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, measured.Report())
}

// forksAt returns the IDs of a rollout's forks at one turn.
func (v *Viewer) forksAt(parent string, turn int) ([]string, error) {
	ids := []string{""} // no rollout has this one, and an empty list would select all
	for fork, err := range v.store.List(storage.Filter{ForkedFrom: parent}) {
		if err != nil {
			return nil, err
		}
		if fork.ForkedFrom != nil && fork.ForkedFrom.Turn == turn {
			ids = append(ids, fork.ID)
		}
	}
	return ids, nil
}

// forkHint says what the command that forks a rollout lacks, or "" if it runs as it is.
func (v *Viewer) forkHint(t *trace.Trace) string {
	if !t.Sealed {
		return "It runs once this rollout has ended."
	}
	record, _ := run.ReadRecord(v.store, t.Run) // a rollout need have no run
	var lacks []string
	if t.Harness == "" {
		lacks = append(lacks, "--harness, since interpose did not start this agent")
	}
	has := func(flag string) bool { return record.Flags[flag] != nil }
	if !has("model-url") && !has("model-script") && !has("models") {
		lacks = append(lacks, "--model-url, since the store does not name the model's server")
	}
	for _, flag := range record.Withheld {
		lacks = append(lacks, fmt.Sprintf("--%s, which was not stored because it may hold a secret", flag))
	}
	if lacks == nil {
		return ""
	}
	return "To run it, add " + strings.Join(lacks, "; and ") + "."
}
