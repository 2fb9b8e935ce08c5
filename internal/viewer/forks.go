package viewer

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/internal/credit"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/trace"
)

// credit answers with the value after each turn at which a rollout was forked.
func (v *Viewer) credit(c echo.Context) error {
	measured, err := v.measure(c.QueryParam("id"))
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, measured.Report())
}

func (v *Viewer) measure(id string) (credit.Credit, error) {
	t, err := v.store.Trace(id)
	if err != nil {
		return credit.Credit{}, err
	}
	return credit.Measure(v.store, t, "")
}

// forksAt returns the IDs of the forks that give a rollout its value at one turn.
func (v *Viewer) forksAt(parent string, turn int) ([]string, error) {
	measured, err := v.measure(parent)
	return append(measured.Counted[turn], ""), err // no rollout has that ID, and an empty list would select all
}

// relativePath finds a word such as ./judge or score.py in a command's text, where paths are stored as they were given.
var relativePath = regexp.MustCompile(`(?:^|[\s=:'"])(?:[\w.-]+/|[\w-]+\.(?:sh|py|js)\b)`)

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
	var hints []string
	if lacks != nil {
		hints = append(hints, "To run it, add "+strings.Join(lacks, "; and ")+".")
	}
	if slices.ContainsFunc(slices.Concat(record.Flags["scorer"], record.Flags["interceptor"]), relativePath.MatchString) {
		hints = append(hints, "Run it in the folder where its run began: a scorer's or an interceptor's command names a file there.")
	}
	return strings.Join(hints, " ")
}
