package control

import (
	"encoding/json"
	"net/http"
	"slices"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/trace"
)

// scoreGroup runs the group rewards: on stored rollouts, which get the scores, or on
// traces from elsewhere, for a caller whose group is spread over several servers.
func (a *API) scoreGroup(c echo.Context) error {
	var ids []string
	var given []json.RawMessage
	if err := a.readBody(c, fields{"ids": &ids, "traces": &given}); err != nil {
		return err
	}
	switch {
	case a.cfg.Groups == nil || !a.cfg.Groups.HasGroupScorers():
		return refuse(http.StatusNotFound, "the server has no group reward; give --environment or --scorer a file with @group_reward")
	case (ids == nil) == (given == nil):
		return badField("ids", "give either ids or traces")
	case ids != nil:
		return a.scoreStored(c, ids)
	}
	traces := make([]*trace.Trace, len(given))
	for i, text := range given {
		if json.Unmarshal(text, &traces[i]) != nil || !isWellFormed(traces[i]) {
			return badField("traces", "number %d is not a trace, as GET /api/rollouts/ID gives one", i)
		}
	}
	scores, err := a.cfg.Groups.GroupScores(c.Request().Context(), traces)
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, map[string]any{"scores": scores})
}

func (a *API) scoreStored(c echo.Context, ids []string) error {
	group := make([]trace.Summary, len(ids))
	for i, id := range ids {
		summary, err := a.cfg.Store.Summary(id)
		switch {
		case err != nil:
			return err
		case !summary.Sealed:
			return refuse(http.StatusConflict, "rollout %s is still open; seal the whole group first", id)
		case slices.Contains(ids[:i], id):
			return badField("ids", "%s is there twice", id)
		}
		group[i] = summary
	}
	group, err := a.cfg.Groups.ScoreGroup(c.Request().Context(), group)
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, map[string]any{"rollouts": group})
}

// isWellFormed reports whether each node of a trace refers only to earlier ones.
func isWellFormed(t *trace.Trace) bool {
	if t == nil || t.Format != trace.Format {
		return false
	}
	for id, n := range t.Nodes {
		astray := func(other *int) bool { return other != nil && (*other < 0 || *other >= id) }
		if n.ID != id || astray(n.Parent) || astray(n.CopyOf) || astray(n.Replaces) {
			return false
		}
	}
	return true
}
