package control

import (
	"errors"
	"net/http"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/internal/credit"
)

func (a *API) getCredit(c echo.Context) error {
	t, err := a.readTrace(c)
	if err != nil {
		return err
	}
	measured, err := credit.Measure(a.cfg.Store, t, c.QueryParam("run"))
	if errors.Is(err, credit.ErrNotOfRun) {
		return badField("run", "%v", err)
	}
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, measured.Report())
}
