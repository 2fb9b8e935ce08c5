package tasks

import (
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"

	"github.com/parquet-go/parquet-go"
)

// readParquet makes an object of each row.
func readParquet(f *os.File, size int64, yield each) (err error) {
	defer recoverAs(&err, f.Name(), "Parquet")
	file, err := parquet.OpenFile(f, size)
	if err != nil {
		return damaged(f.Name(), "Parquet", err)
	}
	rows := parquet.NewReader(file)
	defer rows.Close()
	row := make([]parquet.Row, 1)
	for n := 1; ; n++ {
		origin := fmt.Sprintf("%s: row %d", f.Name(), n)
		if read, err := rows.ReadRows(row); read == 0 && errors.Is(err, io.EOF) {
			return nil
		} else if read == 0 {
			return damaged(origin, "Parquet", err)
		}
		var columns [][]parquet.Value
		for _, column := range row[0].Range {
			columns = append(columns, column)
		}
		if err := yield(Row{Origin: origin, Object: marshal(assembleOne(file.Schema(), columns, 0, 0))}); err != nil {
			return err
		}
	}
}

// assemble builds a field's value from the values of its columns, given the
// definition and repetition levels of its parent. The library's own way to do
// this garbles what is inside a map.
func assemble(node parquet.Node, columns [][]parquet.Value, defined, repeated int) any {
	if !node.Required() {
		defined++
	}
	present := columns[0][0].DefinitionLevel() >= defined
	if !node.Repeated() {
		if !present {
			return nil
		}
		return assembleOne(node, columns, defined, repeated)
	}
	list := []any{}
	for rest := slices.Clone(columns); present && len(rest[0]) > 0; {
		item := make([][]parquet.Value, len(rest))
		for i, column := range rest {
			end := 1
			for end < len(column) && column[end].RepetitionLevel() > repeated+1 {
				end++
			}
			item[i], rest[i] = column[:end], column[end:]
		}
		list = append(list, assembleOne(node, item, defined, repeated+1))
	}
	return list
}

// assembleOne builds one occurrence of a field that is present.
func assembleOne(node parquet.Node, columns [][]parquet.Value, defined, repeated int) any {
	if node.Leaf() {
		return leaf(node.Type(), columns[0][0])
	}
	object := map[string]any{}
	var entries []any // a list or a map has one field: its repeated entries
	for _, field := range node.Fields() {
		width := countColumns(field)
		value := assemble(field, columns[:width], defined, repeated)
		object[field.Name()], columns = value, columns[width:]
		entries, _ = value.([]any)
	}
	switch node.Type().String() {
	case "LIST":
		for i, entry := range entries {
			if wrapper, ok := entry.(map[string]any); ok && len(wrapper) == 1 {
				for _, element := range wrapper {
					entries[i] = element
				}
			}
		}
		return entries
	case "MAP":
		clear(object)
		for _, entry := range entries {
			pair, _ := entry.(map[string]any)
			object[fmt.Sprint(pair["key"])] = pair["value"]
		}
	}
	return object
}

func countColumns(node parquet.Node) (n int) {
	if node.Leaf() {
		return 1
	}
	for _, field := range node.Fields() {
		n += countColumns(field)
	}
	return n
}

func leaf(kind parquet.Type, cell parquet.Value) (value any) {
	if kind.String() == "INT(64,false)" {
		return cell.Uint64()
	}
	if err := kind.AssignValue(reflect.ValueOf(&value).Elem(), cell); err != nil {
		panic(err)
	}
	return forJSON(value)
}
