//go:build cgo

package storage

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"net/url"
	"strings"

	"github.com/mattn/go-sqlite3"

	"github.com/interpose/interpose/internal/search"
)

// connect returns a pool of connections. Each runs the setup statements when it opens.
func connect(path, params string, setup ...string) (*sql.DB, error) {
	name := "file://" + (&url.URL{Path: path}).EscapedPath() + "?_mutex=no&" + params
	hook := func(conn *sqlite3.SQLiteConn) error {
		_, err := conn.Exec(strings.Join(setup, ";"), nil)
		if err != nil {
			return err
		}
		return conn.RegisterFunc("holds", search.Holds, true)
	}
	return sql.OpenDB(connector{name, &sqlite3.SQLiteDriver{ConnectHook: hook}}), nil
}

type connector struct {
	name   string
	driver driver.Driver
}

func (c connector) Connect(context.Context) (driver.Conn, error) { return c.driver.Open(c.name) }
func (c connector) Driver() driver.Driver                        { return c.driver }

// sqliteCode returns the result code that err wraps, or 0.
func sqliteCode(err error) int {
	e, _ := errors.AsType[sqlite3.Error](err)
	return int(e.Code)
}
