package storage

import (
	_ "embed"
	"errors"
	"fmt"
)

// applicationID marks a SQLite file as a trace store. It spells "ipos".
const applicationID = 0x69706f73

var (
	//go:embed format1.sql
	format1 string
	//go:embed format2.sql
	format2 string
)

// migrations[v] takes a store from format v to v+1. Steps are only ever
// added: one that has been released is never edited.
var migrations = []string{format1, format2}

var errNotAStore = errors.New("not an interpose trace store; choose another file")

// schemaVersion returns 0 for an empty database, and an error for one that
// belongs to another program or to a newer interpose.
func schemaVersion(q querier) (int, error) {
	var app, version, objects int
	err := q.QueryRow(`SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
		FROM pragma_application_id, pragma_user_version`).Scan(&app, &version, &objects)
	switch {
	case err != nil:
		return 0, err
	case app == 0 && version == 0 && objects == 0:
		return 0, nil
	case app != applicationID || version < 1:
		return 0, errNotAStore
	case version > len(migrations):
		return 0, newerError(version)
	}
	return version, nil
}

type newerError int

func (e newerError) Error() string {
	return fmt.Sprintf("written by a newer interpose (schema version %d; this one knows up to %d); upgrade interpose", int(e), len(migrations))
}

// migrate brings the schema up to date. It reads the version inside the
// transaction, because another process may be doing the same.
func migrate(tx *writeTx) error {
	version, err := schemaVersion(tx)
	if err != nil {
		return err
	}
	for ; version < len(migrations); version++ {
		stamp := fmt.Sprintf("; PRAGMA application_id = %d; PRAGMA user_version = %d", applicationID, version+1)
		if err := tx.script(migrations[version] + stamp); err != nil {
			return fmt.Errorf("migrate to schema version %d: %w", version+1, err)
		}
	}
	return nil
}
