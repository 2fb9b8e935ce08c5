package export

import (
	"context"
	"errors"
	"io"
	"iter"
	"reflect"
	"strings"

	"github.com/parquet-go/parquet-go"

	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// TableNames lists the tables of [WriteTables].
var TableNames = []string{"rollouts", "turns", "tool_calls", "scores", "receipts"}

// WriteTables writes flat Parquet tables of the rollouts that filter selects. files has
// a writer for each of [TableNames].
func WriteTables(ctx context.Context, files map[string]io.Writer, store *storage.Store, filter storage.Filter) (Report, error) {
	tables := []flatTable{
		flat(files["rollouts"], rolloutRows),
		flat(files["turns"], turnRows),
		flat(files["tool_calls"], toolCallRows),
		flat(files["scores"], scoreRows),
		flat(files["receipts"], receiptRows),
	}
	report, err := exportAll(ctx, store, Options{Format: Tables, Filter: filter}, func(record any) error {
		source := newSource(record.(*trace.Trace))
		for _, table := range tables {
			if err := table.put(source); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return report, err
	}
	for _, table := range tables {
		err = errors.Join(err, table.Close())
	}
	return report, err
}

// flatTable is a table of any row type.
type flatTable struct {
	io.Closer
	put func(source) error
}

func flat[Row any](w io.Writer, rows func(source) iter.Seq[Row]) flatTable {
	// The bounds of a column of long texts would be two more of them in each page.
	var opts []parquet.WriterOption
	for _, column := range []string{"task", "metadata", "text", "reasoning", "arguments", "command", "result"} {
		opts = append(opts, parquet.SkipPageBounds(column))
	}
	table := newTable[Row](w, opts...)
	return flatTable{table, func(s source) error {
		for row := range rows(s) {
			size := mendTexts(&row)
			if err := table.add(row, size); err != nil {
				return err
			}
		}
		return nil
	}}
}

// mendTexts makes each text of a row valid UTF-8, and returns their size. One bad
// byte in a tool's output would make a reader refuse the whole column.
func mendTexts(row any) (size int) {
	for _, field := range reflect.ValueOf(row).Elem().Fields() {
		if field.Kind() == reflect.String {
			field.SetString(strings.ToValidUTF8(field.String(), "\uFFFD"))
			size += field.Len()
		}
	}
	return size
}
