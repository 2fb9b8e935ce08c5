//go:build !cgo

package storage

import (
	"database/sql"
	"errors"
)

// Go turns cgo off by itself where it finds no C compiler, and in a cross-build.

func connect(_, _ string, _ ...string) (*sql.DB, error) {
	return nil, errors.New("this program was built without SQLite: install a C compiler, and build it again with CGO_ENABLED=1")
}

func sqliteCode(error) int { return 0 }
