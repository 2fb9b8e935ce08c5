package control

import (
	"net/http"

	"github.com/labstack/echo/v4"
)

// endRollout ends a straggler. Whoever runs its agent then seals and scores it, as after any limit.
func (a *API) endRollout(c echo.Context) error {
	if err := a.readBody(c, fields{}); err != nil {
		return err
	}
	session, isHere := a.cfg.Server.Session(c.Param("id"))
	if isHere {
		session.CutShort()
	}
	summary, err := a.cfg.Store.Summary(c.Param("id"))
	switch {
	case err != nil:
		return err
	case summary.Sealed: // it finished just in time
	case isHere:
		summary.Ending = *session.Ending() // the store may not have it yet
	default:
		return refuse(http.StatusConflict, "rollout %s belongs to another process, and can be ended only there", summary.ID)
	}
	return c.JSON(http.StatusOK, summary)
}
