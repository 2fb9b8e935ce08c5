package control

import (
	"bytes"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/internal/run"
)

// fields maps each member that a body may have to where its value goes.
type fields map[string]any

// readBody decodes a JSON object. An empty body has no members, and a null
// member is absent. An unknown one is refused: it may be a misspelt limit.
func (a *API) readBody(c echo.Context, into fields) error {
	tooLarge := refuse(http.StatusRequestEntityTooLarge, "the body is over the limit of %d bytes; send less, or raise --max-body", a.cfg.MaxBody)
	if c.Request().ContentLength > a.cfg.MaxBody {
		return tooLarge
	}
	body, err := io.ReadAll(io.LimitReader(c.Request().Body, a.cfg.MaxBody+1))
	if err != nil {
		return refuse(http.StatusBadRequest, "read the body: %v", err)
	}
	if int64(len(body)) > a.cfg.MaxBody {
		return tooLarge
	}
	if body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\ufeff"))); len(body) == 0 {
		return nil
	}
	if !utf8.Valid(body) {
		return refuse(http.StatusBadRequest, "the body is not UTF-8")
	}
	// rawjson limits the nesting: a task is later wrapped in a trace, which every reader must be able to parse.
	if _, err := rawjson.Parse(body); err != nil {
		return refuse(http.StatusBadRequest, "the body is not valid JSON: %v", err)
	}
	var members map[string]json.RawMessage
	if json.Unmarshal(body, &members) != nil {
		return refuse(http.StatusBadRequest, "the body must be a JSON object")
	}
	return into.decode(members, "")
}

// decode puts each member in its place. Errors name it after the prefix.
func (into fields) decode(members map[string]json.RawMessage, prefix string) error {
	for _, name := range slices.Sorted(maps.Keys(members)) {
		target, known := into[name]
		if !known {
			return badField(prefix+name, "unknown field; the fields are %s", strings.Join(slices.Sorted(maps.Keys(into)), ", "))
		}
		if string(members[name]) == "null" {
			continue
		}
		dec := json.NewDecoder(bytes.NewReader(members[name]))
		dec.UseNumber()
		if dec.Decode(target) != nil {
			return badField(prefix+name, "want %s, not %.40s", describe(reflect.TypeOf(target)), members[name])
		}
	}
	return nil
}

func describe(t reflect.Type) string {
	if t == reflect.TypeFor[label]() {
		return "a string or a number"
	}
	if t == reflect.TypeFor[duration]() {
		return `a number of seconds, or a duration such as "10m"`
	}
	if t == reflect.TypeFor[run.Turns]() {
		return `a whole number, a list of them, or "all"`
	}
	switch t.Kind() {
	case reflect.Pointer:
		return describe(t.Elem())
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Int:
		return "a whole number"
	case reflect.Float64:
		return "a finite number"
	case reflect.Slice:
		return "a list"
	}
	return "an object"
}

// label is a name that may be given as a number: trainers count their versions,
// groups and tasks.
type label string

func (l *label) UnmarshalJSON(data []byte) error {
	if json.Unmarshal(data, (*string)(l)) == nil {
		return nil
	}
	return json.Unmarshal(data, (*json.Number)(l))
}

// duration is a number of seconds, or text such as "10m".
type duration time.Duration

func (d *duration) UnmarshalJSON(data []byte) error {
	text := string(data) + "s"
	_ = json.Unmarshal(data, &text) // leaves a number as it is
	parsed, err := time.ParseDuration(text)
	*d = duration(parsed)
	return err
}

// lineWriter starts a JSON Lines reply.
func lineWriter(c echo.Context) *json.Encoder {
	c.Response().Header().Set(echo.HeaderContentType, "application/x-ndjson")
	c.Response().WriteHeader(http.StatusOK)
	enc := json.NewEncoder(c.Response())
	enc.SetEscapeHTML(false)
	return enc
}
