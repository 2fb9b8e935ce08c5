// Package control is the HTTP API of `interpose serve`: a trainer opens, seals,
// scores and reads rollouts through it. openapi.json describes the routes.
package control

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	_ "embed"
	"errors"
	"fmt"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/labstack/echo/v4"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/rs/zerolog"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/approval"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
)

//go:embed openapi.json
var openAPI []byte

// Config is what an [API] serves.
type Config struct {
	Store  *storage.Store
	Server *interception.Server
	// AdminKey opens the routes under /api/. It must not be empty.
	AdminKey string
	// Sessions is the zero value unless the model routes are also served at the root.
	Sessions Sessions
	// Defaults holds the options of a rollout whose request sets none.
	Defaults run.Defaults
	// Profile describes the agent of a hosted rollout whose request names no harness.
	Profile string
	// PublicURL is where agents reach the server. If it is empty, they are given
	// the address that the trainer used.
	PublicURL string
	// MaxBody limits a request body, in bytes.
	MaxBody int64
	// IdleTimeout is how long a rollout may go without a request before it is
	// sealed, and how long a finished run is kept. Zero means for ever.
	IdleTimeout time.Duration
	// Approvals serves /api/approvals, unless it is nil.
	Approvals *approval.Queue
	// Runs serves /api/runs. If it is nil, no run can be started.
	Runs *run.Host
	// Groups serves /api/group-rewards. It may be nil.
	Groups  *rollout.Runner
	Metrics prometheus.Gatherer
	Logger  zerolog.Logger
}

// API serves the control routes, and each rollout's own under /r/.
type API struct {
	cfg    Config
	routes *echo.Echo
	// ctx ends the API's own goroutines, which work counts.
	ctx    context.Context
	cancel context.CancelFunc
	work   sync.WaitGroup
	// opened counts the hosted rollouts.
	opened atomic.Int64
	// reading holds a token for each trace that is being read.
	reading chan struct{}

	mu       sync.Mutex
	draining bool
	hosted   map[string]*hosted
	runs     map[string]*submission
	// opening holds, for each session that is being opened, a channel that is closed when that is over.
	opening map[string]chan struct{}
}

// New returns the API. The caller closes it before the server and the store.
func New(cfg Config) (*API, error) {
	if cfg.AdminKey == "" {
		return nil, errors.New("the control API needs an admin key")
	}
	if err := cfg.Sessions.Check(cfg.AdminKey); err != nil {
		return nil, err
	}
	a := &API{cfg: cfg, routes: echo.New(), hosted: map[string]*hosted{}, runs: map[string]*submission{}}
	a.opening = map[string]chan struct{}{}
	a.reading = make(chan struct{}, max(1, runtime.GOMAXPROCS(0)/2))
	a.ctx, a.cancel = context.WithCancel(context.Background())

	e := a.routes
	e.HTTPErrorHandler = a.writeError
	e.Use(a.authenticate)
	e.GET("/healthz", a.health)
	e.GET("/metrics", echo.WrapHandler(promhttp.HandlerFor(cfg.Metrics, promhttp.HandlerOpts{})))
	e.GET("/openapi.json", func(c echo.Context) error { return c.JSONBlob(http.StatusOK, openAPI) })
	e.POST("/api/rollouts", a.openRollout)
	e.GET("/api/rollouts", a.listRollouts)
	e.GET("/api/rollouts/:id", a.getTrace)
	e.POST("/api/rollouts/:id/seal", a.sealRollout)
	e.POST("/api/rollouts/:id/end", a.endRollout)
	e.POST("/api/rollouts/:id/scores", a.addScore)
	e.GET("/api/rollouts/:id/samples", a.getSamples)
	e.GET("/api/rollouts/:id/credit", a.getCredit)
	e.GET("/api/sessions/:id", a.getSession)
	e.POST("/api/group-rewards", a.scoreGroup)
	e.GET("/api/model", a.getModel)
	e.PUT("/api/model", a.putModel)
	e.GET("/api/models/:id", a.getModel)
	e.PUT("/api/models/:id", a.putModel)
	e.GET("/api/approvals", a.listApprovals)
	e.POST("/api/approvals/:id", a.answerApproval)
	e.POST("/api/runs", a.startRun)
	e.GET("/api/runs/:id", a.getRun)
	e.GET("/api/runs/:id/results", a.followRun)
	e.POST("/api/runs/:id/cancel", a.cancelRun)

	if cfg.IdleTimeout > 0 {
		a.work.Go(a.expire)
	}
	return a, nil
}

func (a *API) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	case strings.HasPrefix(r.URL.Path, "/r/"):
		a.cfg.Server.ServeHTTP(w, r)
	case a.isForSession(r.URL.Path):
		a.serveSession(w, r)
	default:
		a.routes.ServeHTTP(w, r)
	}
}

// keyless lists the routes that need no key. A new route is closed until it is named here.
var keyless = []string{"/healthz", "/metrics", "/openapi.json"}

// authenticate asks for the admin key.
func (a *API) authenticate(next echo.HandlerFunc) echo.HandlerFunc {
	want := sha256.Sum256([]byte(a.cfg.AdminKey))
	return func(c echo.Context) error {
		if slices.Contains(keyless, c.Path()) {
			return next(c)
		}
		scheme, key, _ := strings.Cut(c.Request().Header.Get("Authorization"), " ")
		// Digests are compared so that the time tells nothing of the key's length either.
		got := sha256.Sum256([]byte(strings.TrimSpace(key)))
		if subtle.ConstantTimeCompare(got[:], want[:]) != 1 || !strings.EqualFold(scheme, "Bearer") {
			c.Response().Header().Set("WWW-Authenticate", "Bearer")
			return refuse(http.StatusUnauthorized, "send the admin key as \"Authorization: Bearer KEY\"; "+
				"a rollout's key and the session key open only the routes that agents use")
		}
		return next(c)
	}
}

// healthWait is how long a health check waits for the store.
const healthWait = 2 * time.Second

// health touches no rollout, and the store only if nothing else is being written, so
// it answers under any load.
func (a *API) health(c echo.Context) error {
	if err := a.accepting(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.Request().Context(), healthWait)
	defer cancel()
	if err := a.cfg.Store.Writable(ctx); err != nil {
		return refuse(http.StatusServiceUnavailable, "the store cannot be written: %v", err)
	}
	return c.JSON(http.StatusOK, map[string]string{"status": "ok"})
}

var errDraining = refuse(http.StatusServiceUnavailable, "the server is stopping, and takes no new work")

func (a *API) accepting() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.draining {
		return errDraining
	}
	return nil
}

// refusal is an error that the client is told as it stands.
type refusal struct {
	status  int
	Message string `json:"message"`
	// Field names the member of the body that is at fault.
	Field string `json:"field,omitempty"`
}

func (r *refusal) Error() string { return r.Message }

func refuse(status int, format string, args ...any) error {
	return &refusal{status: status, Message: fmt.Sprintf(format, args...)}
}

func badField(field, format string, args ...any) error {
	return &refusal{http.StatusBadRequest, field + ": " + fmt.Sprintf(format, args...), field}
}

func refusalOf(refused *run.Refusal) *refusal {
	reply := &refusal{http.StatusBadRequest, refused.Error(), refused.Field}
	if refused.Busy {
		reply.status = http.StatusConflict
	}
	if refused.Field != "" && !strings.HasPrefix(reply.Message, refused.Field+": ") {
		reply.Message = refused.Field + ": " + reply.Message
	}
	return reply
}

func (a *API) writeError(err error, c echo.Context) {
	req := c.Request()
	reply, ok := errors.AsType[*refusal](err)
	if !ok {
		reply = &refusal{status: statusOf(err), Message: err.Error()}
	}
	if refused, ok := errors.AsType[*run.Refusal](err); ok {
		reply = refusalOf(refused)
	}
	if unrouted, ok := errors.AsType[*echo.HTTPError](err); ok {
		reply = &refusal{status: unrouted.Code, Message: fmt.Sprintf("no route for %s %s; /openapi.json lists them", req.Method, req.URL.Path)}
	}
	if reply.status == http.StatusInternalServerError && req.Context().Err() == nil {
		a.cfg.Logger.Error().Err(err).Str("route", c.Path()).Msg("control request failed")
	}
	if c.Response().Committed {
		panic(http.ErrAbortHandler) // half a reply must not look whole
	}
	_ = c.JSON(reply.status, map[string]any{"error": reply}) // fails only if the client has gone
}

func statusOf(err error) int {
	switch {
	case errors.Is(err, storage.ErrNotFound):
		return http.StatusNotFound
	case errors.Is(err, interception.ErrInvalidOptions), errors.Is(err, storage.ErrInvalidQuery):
		return http.StatusBadRequest
	case errors.Is(err, interception.ErrTooManyRollouts):
		return http.StatusTooManyRequests
	case errors.Is(err, interception.ErrClosed):
		return http.StatusServiceUnavailable
	}
	return http.StatusInternalServerError
}
