package tasks

import (
	"fmt"
	"math"
	"reflect"
	"unicode/utf8"
)

// forJSON returns what JSON can hold of a cell of Parquet or Arrow. NaN and
// infinities become null, and binary data that is not text becomes base64.
func forJSON(value any) any {
	switch v := value.(type) {
	case string: // as binary columns come too
		if !utf8.ValidString(v) {
			return []byte(v)
		}
	case float32, float64:
		if f := reflect.ValueOf(v).Float(); math.IsNaN(f) || math.IsInf(f, 0) {
			return nil
		}
	}
	return value
}

func damaged(where, format string, cause any) error {
	return fmt.Errorf("%s: unreadable %s (%v): get the file again, or save it as JSON Lines", where, format, cause)
}

// recoverAs is deferred by the readers whose libraries panic on what they cannot read.
func recoverAs(err *error, path, format string) {
	if cause := recover(); cause != nil {
		*err = damaged(path, format, cause)
	}
}
