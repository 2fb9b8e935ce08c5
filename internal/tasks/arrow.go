package tasks

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"
	"github.com/apache/arrow-go/v18/arrow/arrio"
	"github.com/apache/arrow-go/v18/arrow/ipc"
)

// maxBatch is the size in bytes of the largest batch of rows. A batch is read
// whole, and a thousand rows with pictures outgrow the library's own limit.
const maxBatch = 4 << 30

// readArrowFile reads Arrow's file format, which is also Feather.
func readArrowFile(file *os.File, yield each) (err error) {
	defer recoverAs(&err, file.Name(), "Arrow")
	batches, err := ipc.NewFileReader(file, ipc.WithBodySizeLimit(maxBatch))
	if err != nil {
		return damaged(file.Name(), "Arrow", err)
	}
	defer batches.Close()
	return readBatches(file.Name(), batches, yield)
}

// readArrowStream reads Arrow's stream format, in which Hugging Face saves a data set.
func readArrowStream(path string, in io.Reader, yield each) (err error) {
	defer recoverAs(&err, path, "Arrow")
	batches, err := ipc.NewReader(io.MultiReader(in, endMissing{}), ipc.WithBodySizeLimit(maxBatch))
	if err != nil {
		return damaged(path, "Arrow", err)
	}
	defer batches.Release()
	return readBatches(path, batches, yield)
}

// endMissing stands after a stream's last byte. A whole stream ends with a mark
// before that, and the library would take one cut between batches for whole.
type endMissing struct{}

func (endMissing) Read([]byte) (int, error) { return 0, errors.New("it is cut short") }

func readBatches(path string, batches arrio.Reader, yield each) error {
	n := 1
	for {
		batch, err := batches.Read()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return damaged(fmt.Sprintf("%s: row %d", path, n), "Arrow", err)
		}
		rows := array.RecordToStructArray(batch)
		for i := range rows.Len() {
			if err := yield(Row{Origin: fmt.Sprintf("%s: row %d", path, n), Object: marshal(arrowCell(rows, i))}); err != nil {
				return err
			}
			n++
		}
		rows.Release()
	}
}

// arrowCell gives the value that the same cell has in Parquet.
func arrowCell(column arrow.Array, i int) any {
	if column.IsNull(i) {
		return nil
	}
	switch column := column.(type) {
	case *array.Struct:
		object := map[string]any{}
		for n, field := range column.DataType().(*arrow.StructType).Fields() {
			object[field.Name] = arrowCell(column.Field(n), i)
		}
		return object
	case *array.Map:
		object := map[string]any{}
		start, end := column.ValueOffsets(i)
		for entry := int(start); entry < int(end); entry++ {
			object[fmt.Sprint(arrowCell(column.Keys(), entry))] = arrowCell(column.Items(), entry)
		}
		return object
	case array.ListLike:
		list := []any{}
		start, end := column.ValueOffsets(i)
		for element := int(start); element < int(end); element++ {
			list = append(list, arrowCell(column.ListValues(), element))
		}
		return list
	case *array.Dictionary:
		return arrowCell(column.Dictionary(), column.GetValueIndex(i))
	case interface{ Value(int) []byte }:
		return forJSON(string(column.Value(i)))
	case interface{ Value(int) float64 }:
		return forJSON(column.Value(i))
	case interface{ Value(int) float32 }:
		return forJSON(column.Value(i))
	}
	return forJSON(column.GetOneForMarshal(i))
}
