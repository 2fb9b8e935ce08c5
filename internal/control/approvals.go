package control

import (
	"net/http"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/interception"
)

var errNoApprovals = refuse(http.StatusForbidden, "this server takes no approvals through its API; start it with --approvals api")

func (a *API) listApprovals(c echo.Context) error {
	if a.cfg.Approvals == nil {
		return errNoApprovals
	}
	return c.JSON(http.StatusOK, a.cfg.Approvals.List())
}

func (a *API) answerApproval(c echo.Context) error {
	var allow *bool
	var reason string
	if err := a.readBody(c, fields{"allow": &allow, "reason": &reason}); err != nil {
		return err
	}
	id := c.Param("id")
	switch {
	case a.cfg.Approvals == nil:
		return errNoApprovals
	case allow == nil:
		return badField("allow", "is required; give true or false")
	case !a.cfg.Approvals.Answer(id, interception.Approval{Allow: *allow, Reason: reason}):
		return refuse(http.StatusNotFound, "no question %.60q waits: it was answered, it expired, or its rollout ended; GET /api/approvals lists those that do", id)
	}
	return c.JSON(http.StatusOK, map[string]any{"id": id, "allow": *allow, "reason": reason})
}
