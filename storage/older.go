package storage

import (
	"fmt"
	"slices"
	"strings"
)

// standIns returns the SQL that makes a file of an older format look current to
// one connection, so that no query needs to know of formats. It writes nothing to
// the file.
//
// A table that the file lacks is an empty one in memory. A table that lacks
// columns is hidden behind a view that adds them, with their defaults.
//
// If another process migrates the file meanwhile, the real things take over:
// SQLite looks for a table in the file before it looks in an attached database,
// and of two columns with one name it takes the first.
func standIns(format int) (string, error) {
	older, err := tablesOf(format)
	if err != nil {
		return "", err
	}
	current, err := tablesOf(len(migrations))
	if err != nil {
		return "", err
	}
	script := `ATTACH ':memory:' AS absent;`
	for table, columns := range current {
		var missing []string
		for _, c := range columns {
			if !slices.Contains(older[table], c) {
				missing = append(missing, fmt.Sprintf(`%s AS "%s"`, c.fallback, c.name))
			}
		}
		added := strings.Join(missing, ", ")
		switch {
		case older[table] == nil:
			script += fmt.Sprintf(`CREATE TABLE absent."%s" AS SELECT %s WHERE false;`, table, added)
		case added != "":
			script += fmt.Sprintf(`CREATE TEMP VIEW "%s" AS SELECT *, %s FROM main."%[1]s";`, table, added)
		}
	}
	return script, nil
}

// tableColumn is a column of a table. fallback is its default, as SQL.
type tableColumn struct{ table, name, fallback string }

// tablesOf returns the columns of each table of a format. It finds them by
// making an empty store in memory.
func tablesOf(format int) (map[string][]tableColumn, error) {
	db, err := connect("/format", "mode=memory")
	if err != nil {
		return nil, err
	}
	defer db.Close()
	db.SetMaxOpenConns(1) // each connection has a memory of its own
	if _, err := db.Exec(strings.Join(migrations[:format], ";")); err != nil {
		return nil, err
	}
	columns, err := collect(db, func(c *tableColumn) []any { return []any{&c.table, &c.name, &c.fallback} },
		`SELECT t.name, c.name, coalesce(c.dflt_value, 'NULL') FROM sqlite_schema t, pragma_table_info(t.name) c
		WHERE t.type = 'table' AND t.name NOT GLOB 'sqlite_*'`)
	tables := map[string][]tableColumn{}
	for _, c := range columns {
		tables[c.table] = append(tables[c.table], c)
	}
	return tables, err
}
