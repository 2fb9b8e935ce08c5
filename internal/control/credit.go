package control

import (
	"errors"
	"net/http"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/internal/credit"
	"github.com/interpose/interpose/trace"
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

// turnAdvantages returns a function that gives those of a row of t. It gives nil unless the request asks for them.
func (a *API) turnAdvantages(c echo.Context, t *trace.Trace) (func(trace.Row) []*float64, error) {
	var wanted bool
	if echo.QueryParamsBinder(c).Bool("turn_advantages", &wanted).BindError() != nil {
		return nil, badField("turn_advantages", "want true or false")
	}
	if !wanted {
		return func(trace.Row) []*float64 { return nil }, nil
	}
	measured, err := credit.Measure(a.cfg.Store, t, "")
	if err != nil {
		return nil, err
	}
	return measured.Advantages(t), nil
}
