package control

import (
	"net/http"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/interception"
)

// getModel and putModel serve a named model, and the default one where the route has no name.
func (a *API) getModel(c echo.Context) error { return a.updateModel(c, interception.ModelUpdate{}) }

func (a *API) putModel(c echo.Context) error {
	var update interception.ModelUpdate
	var version *label
	if err := a.readBody(c, fields{"version": &version, "paused": &update.Paused}); err != nil {
		return err
	}
	update.Version = (*string)(version)
	return a.updateModel(c, update)
}

func (a *API) updateModel(c echo.Context, update interception.ModelUpdate) error {
	state, err := a.cfg.Server.UpdateNamedModel(c.Param("id"), update)
	if err != nil {
		return refuse(http.StatusNotFound, "%v", err)
	}
	return c.JSON(http.StatusOK, state)
}
