package control

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/google/uuid"
	"github.com/labstack/echo/v4"
	"golang.org/x/net/http/httpguts"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/storage"
)

// Sessions gives all rollouts one base URL, for libraries that take only one. The
// model routes are then served at the root, and a header says whose a request is.
type Sessions struct {
	// Header is the header's name. If it is empty, there are no sessions.
	Header string
	// Key opens the model routes at the root, and nothing else.
	Key string
	// ModelName is what the root lists as its model.
	ModelName string
}

// Check reports what is wrong with s, on a server that has this admin key.
func (s Sessions) Check(adminKey string) error {
	probe := http.Header{}
	probe.Set(s.Header, "Bearer key")
	carriesKey := func(d dialect.Dialect) bool { return d.Key(probe) != "" }
	switch {
	case s.Header == "":
	case !httpguts.ValidHeaderFieldName(s.Header):
		return fmt.Errorf("--session-header takes a header's name, such as X-Session-ID, not %q", s.Header)
	case slices.ContainsFunc(dialect.All, carriesKey):
		return fmt.Errorf("--session-header cannot be %s, which carries the key; use one such as X-Session-ID", s.Header)
	case s.Key == "" || s.Key == adminKey:
		return errors.New("INTERPOSE_SESSION_KEY must differ from the admin key, or agents could give themselves rewards")
	}
	return nil
}

// opens reports whether a request has the session key, where any dialect puts one.
func (s Sessions) opens(r *http.Request) bool {
	want := sha256.Sum256([]byte(s.Key))
	isKey := func(key string) bool {
		got := sha256.Sum256([]byte(key))
		return subtle.ConstantTimeCompare(got[:], want[:]) == 1
	}
	inHeader := func(d dialect.Dialect) bool { return isKey(d.Key(r.Header)) }
	return slices.ContainsFunc(dialect.All, inHeader) || isKey(r.URL.Query().Get("key"))
}

const maxSessionValue = 256

var errSessionValue = fmt.Errorf("want 1 to %d bytes of text on one line, with no space at either end", maxSessionValue)

func checkSessionValue(value string) error {
	isText := utf8.ValidString(value) && !strings.ContainsFunc(value, unicode.IsControl)
	if value == "" || len(value) > maxSessionValue || !isText || value != strings.TrimSpace(value) {
		return errSessionValue
	}
	return nil
}

// sessionID returns the ID of a value's rollout. It is computed and not kept, so a used value
// is known after a restart, and takes no memory. The store's path is part of it, so that
// stores whose clients count their sessions from 1 can still be merged.
func (a *API) sessionID(value string) string {
	return uuid.NewSHA1(uuid.NameSpaceURL, []byte(a.cfg.Store.Path()+"\x00"+value)).String()
}

// usedError says that a value belongs to a rollout already.
type usedError struct{ value, id string }

func (e usedError) Error() string {
	return fmt.Sprintf("the value %q has been used, by rollout %s; give each rollout a value of its own", e.value, e.id)
}

// openSession returns the open rollout of a value. If the value is new, it opens one with
// these options, and says so. A value whose rollout is sealed gives a [usedError].
func (a *API) openSession(ctx context.Context, value string, options func() interception.Options) (_ *interception.Session, isNew bool, _ error) {
	id := a.sessionID(value)
	h, opened := a.awaitOpening(id)
	if h != nil {
		return h.session, false, nil
	}
	defer opened()

	_, err := a.summaryOrTombstone(id)
	if err == nil {
		return nil, false, usedError{value, id}
	}
	if !errors.Is(err, storage.ErrNotFound) {
		return nil, false, err
	}
	if err := a.accepting(); err != nil {
		return nil, false, err
	}
	opts := options()
	opts.ID = id
	if opts.Metadata == nil {
		opts.Metadata, _ = json.Marshal(map[string]string{"session": value}) // strings always encode
	}
	session, err := a.host(ctx, opts)
	return session, true, err
}

// awaitOpening returns the hosted rollout with this ID, once no other request is opening
// it. If there is none, it is the caller's turn to open it, until it calls done.
func (a *API) awaitOpening(id string) (_ *hosted, done func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for a.opening[id] != nil {
		over := a.opening[id]
		a.mu.Unlock()
		<-over
		a.mu.Lock()
	}
	if h := a.hosted[id]; h != nil {
		return h, nil
	}
	over := make(chan struct{})
	a.opening[id] = over
	return nil, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.opening, id)
		close(over)
	}
}

var errNoSessions = errors.New("this server has no sessions; start it with --session-header")

// openAhead opens the rollout of a value before its first request, so that it can have a task and a group.
func (a *API) openAhead(ctx context.Context, value string, opts interception.Options) (*interception.Session, error) {
	if a.cfg.Sessions.Header == "" {
		return nil, badField("session", "%v", errNoSessions)
	}
	if err := checkSessionValue(value); err != nil {
		return nil, badField("session", "%v", err)
	}
	session, isNew, err := a.openSession(ctx, value, func() interception.Options { return opts })
	if err == nil && !isNew {
		err = usedError{value, session.ID()}
	}
	if _, used := errors.AsType[usedError](err); used {
		return nil, &refusal{http.StatusConflict, "session: " + err.Error(), "session"}
	}
	return session, err
}

func (a *API) getSession(c echo.Context) error {
	if a.cfg.Sessions.Header == "" {
		return refuse(http.StatusNotFound, "%v", errNoSessions)
	}
	value := strings.TrimPrefix(c.Request().URL.Path, "/api/sessions/") // echo would leave it escaped
	summary, err := a.summaryOrTombstone(a.sessionID(value))
	if errors.Is(err, storage.ErrNotFound) {
		return refuse(http.StatusNotFound, "no request has had %s: %.300q", a.cfg.Sessions.Header, value)
	}
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, summary)
}

// isForSession reports whether a path is none of the control API's, on a server that has sessions.
func (a *API) isForSession(path string) bool {
	isControl := strings.HasPrefix(path, "/api/") || slices.Contains(keyless, path)
	return a.cfg.Sessions.Header != "" && !isControl
}

// serveSession serves a model route at the root, as the rollout that the header names.
func (a *API) serveSession(w http.ResponseWriter, r *http.Request) {
	target, refused := dialect.Find(r, r.URL.Path)
	switch {
	case !a.cfg.Sessions.opens(r):
		refused = &dialect.Error{Kind: dialect.Unauthorized, Message: "wrong key; send INTERPOSE_SESSION_KEY as the API key"}
	case refused != nil:
	case target.Job == dialect.ListModels: // clients ask before they have a session
		writeJSON(w, dialect.Models(target.Dialect, a.cfg.Sessions.ModelName))
	case target.Job == dialect.ShowModel:
		writeJSON(w, dialect.Model(target.Dialect, target.Model))
	default:
		refused = a.passOn(w, r, target.Dialect)
	}
	if refused != nil {
		dialect.WriteError(w, target.Dialect, refused)
	}
}

func writeJSON(w http.ResponseWriter, body []byte) {
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(body) // fails only if the client has gone
}

// passOn gives a request to its rollout, as if it had come to that rollout's own URL.
func (a *API) passOn(w http.ResponseWriter, r *http.Request, d dialect.Dialect) *dialect.Error {
	header := a.cfg.Sessions.Header
	fail := func(kind dialect.Kind, why any) *dialect.Error {
		return &dialect.Error{Kind: kind, Message: fmt.Sprintf("%s: %v", header, why)}
	}
	values := r.Header.Values(header)
	if len(values) == 0 || values[0] == "" {
		return fail(dialect.Invalid, "this header is missing; send it with every request, with a value of its own for each rollout")
	}
	if len(slices.Compact(slices.Clone(values))) > 1 {
		return fail(dialect.Invalid, "this header has several values; send one")
	}
	if err := checkSessionValue(values[0]); err != nil {
		return fail(dialect.Invalid, err)
	}

	// A client that hangs up will ask again, so it must not cancel the opening.
	session, _, err := a.openSession(a.ctx, values[0], a.sessionOptions)
	_, used := errors.AsType[usedError](err)
	switch {
	case used:
		return fail(dialect.Ended, err)
	case errors.Is(err, interception.ErrTooManyRollouts):
		return fail(dialect.Busy, err)
	case err != nil:
		return &dialect.Error{Kind: dialect.Upstream, Status: http.StatusServiceUnavailable, Message: err.Error()}
	}

	own := r.Clone(r.Context())
	own.URL.Path, own.URL.RawPath = session.Path()+r.URL.Path, ""
	query := own.URL.Query()
	query.Del("key")
	own.URL.RawQuery = query.Encode()
	d.SetKey(own.Header, session.Key())
	session.ServeHTTP(w, own)
	return nil
}

// sessionOptions are those of a rollout that its first request opens.
func (a *API) sessionOptions() interception.Options {
	opts := new(run.Spec).Hosted(a.cfg.Defaults, int(a.opened.Add(1)))
	opts.Profile = a.cfg.Profile
	opts.Enforce = interception.Withhold // the root has no /tool for a hook to ask
	return opts
}
