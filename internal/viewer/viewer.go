// Package viewer serves the web page that shows a trace store, and the JSON
// that the page reads. That JSON is private to the page and may change with it.
package viewer

import (
	"crypto/subtle"
	"embed"
	"errors"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/storage"
)

var (
	//go:embed index.html
	indexHTML []byte
	//go:embed assets
	assets embed.FS
)

// policy lets the page load its own files and the images that a trace holds,
// and nothing else. With no trusted types, the browser refuses to parse any
// string as markup or script.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// Config describes a viewer.
type Config struct {
	// Store is closed by the viewer, which opens the next file at its path if it is deleted.
	Store *storage.Store
	// Token opens the page and the store. It must not be empty.
	Token string
}

// Viewer is a handler whose page is at /?token=TOKEN.
type Viewer struct {
	http.Handler
	*source
	token string
}

// New returns a viewer, which starts to index the store for search.
func New(cfg Config) *Viewer {
	e := echo.New()
	v := &Viewer{e, &source{path: cfg.Store.Path()}, cfg.Token}
	file, _ := os.Stat(v.path) // without it, the first request looks again
	v.use(cfg.Store, file)
	e.HTTPErrorHandler = writeError
	e.Pre(guard)
	e.GET("/", func(c echo.Context) error { return c.HTMLBlob(http.StatusOK, indexHTML) }, v.authorize)
	// The assets are the same in every binary, and a module's imports can carry no token.
	e.StaticFS("/assets", echo.MustSubFS(assets, "assets"))

	api := e.Group("/api", v.authorize, v.hold)
	api.GET("/state", v.state)
	api.GET("/runs", v.runs)
	api.GET("/stats", v.stats)
	api.GET("/rollouts", v.rollouts)
	api.GET("/rollout", v.rollout)
	api.GET("/tokens", v.tokens)
	api.GET("/find", v.find)
	api.GET("/contents", v.contents)
	api.GET("/credit", v.credit)
	return v
}

// Close stops the indexing, and closes the store.
func (v *Viewer) Close() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.close()
}

// guard sets the headers of every reply, and refuses a request for another
// host, such as a site whose name was pointed at loopback. Any port will do,
// because a tunnel changes it.
func guard(next echo.HandlerFunc) echo.HandlerFunc {
	return func(c echo.Context) error {
		header := c.Response().Header()
		header.Set("Content-Security-Policy", policy)
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Referrer-Policy", "no-referrer")
		header.Set("Cross-Origin-Resource-Policy", "same-origin")
		header.Set("Cache-Control", "no-store")
		host := (&url.URL{Host: c.Request().Host}).Hostname()
		if !slices.Contains([]string{"127.0.0.1", "localhost", "::1"}, strings.ToLower(host)) {
			return echo.NewHTTPError(http.StatusForbidden, "The viewer answers only as localhost. From another machine, forward its port with ssh -L.")
		}
		return next(c)
	}
}

// authorize takes the token from the URL or a header, and never from a cookie,
// which a browser would send to every other port of loopback too.
func (v *Viewer) authorize(next echo.HandlerFunc) echo.HandlerFunc {
	return func(c echo.Context) error {
		token, ok := strings.CutPrefix(c.Request().Header.Get("Authorization"), "Bearer ")
		if !ok {
			token = c.QueryParam("token")
		}
		if token == "" || subtle.ConstantTimeCompare([]byte(token), []byte(v.token)) != 1 {
			return echo.NewHTTPError(http.StatusUnauthorized, "The token is missing or out of date. Open the link that `interpose view` printed.")
		}
		return next(c)
	}
}

// writeError answers with plain text, which the page shows as it is.
func writeError(err error, c echo.Context) {
	status, message := http.StatusInternalServerError, err.Error()
	if known, ok := errors.AsType[*echo.HTTPError](err); ok {
		status = known.Code
		message, _ = known.Message.(string)
	} else if errors.Is(err, storage.ErrNotFound) {
		status = http.StatusNotFound
	} else if errors.Is(err, storage.ErrInvalidQuery) {
		status = http.StatusBadRequest
	}
	if !c.Response().Committed {
		_ = c.String(status, message) // the client has gone
	}
}

// state is what the page polls: it loads again when the revision changes, and
// repeats a search while there are commits to index.
func (v *Viewer) state(c echo.Context) error {
	revision, err := v.store.Revision()
	if err != nil {
		return err
	}
	state := echo.Map{"name": filepath.Base(v.path), "path": v.path, "opened": v.opened, "revision": revision}
	// Without the index there is no search, and all else works.
	if state["unindexed"], err = v.index.catchUp(); err != nil {
		state["index_error"] = err.Error()
	}
	return c.JSON(http.StatusOK, state)
}
