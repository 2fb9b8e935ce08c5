package rawjson

import (
	"bytes"
	"iter"
	"math"
	"slices"
	"strconv"
	"strings"
	"unsafe"
)

// Value is one valid JSON value with no space around it, or nil for one that is
// absent. Its methods trust that, so it must come from this package. A method for
// one kind of value treats every other kind as empty.
type Value []byte

// Null is the JSON null.
var Null = Value("null")

// IsNull reports whether v is null or absent.
func (v Value) IsNull() bool { return len(v) == 0 || v[0] == 'n' }

// IsString reports whether v is a string.
func (v Value) IsString() bool { return at(v, 0) == '"' }

// IsArray reports whether v is an array.
func (v Value) IsArray() bool { return at(v, 0) == '[' }

// IsObject reports whether v is an object.
func (v Value) IsObject() bool { return at(v, 0) == '{' }

// IsTrue reports whether v is true.
func (v Value) IsTrue() bool { return at(v, 0) == 't' }

// IsFalse reports whether v is false.
func (v Value) IsFalse() bool { return at(v, 0) == 'f' }

// IsEmpty reports whether v is absent, null, "", [] or {}.
func (v Value) IsEmpty() bool {
	if v.IsArray() || v.IsObject() {
		return SkipSpace(v, 1) == len(v)-1
	}
	return v.IsNull() || string(v) == `""`
}

// Int returns a number without its fraction, and 0 if an int cannot hold it.
func (v Value) Int() int {
	if c := at(v, 0); c != '-' && !isDigit(c) {
		return 0
	}
	if f, err := strconv.ParseFloat(string(v), 64); err == nil && math.Abs(f) <= 1<<53 {
		return int(f)
	}
	return 0
}

// Elements yields the elements of an array. They alias v.
func (v Value) Elements() iter.Seq2[int, Value] {
	return func(yield func(int, Value) bool) {
		if !v.IsArray() {
			return
		}
		i, more := Enter(v, 0, ']')
		for n := 0; more; n++ {
			end := v.skip(i)
			if !yield(n, v[i:end:end]) {
				return
			}
			i, more, _ = Next(v, end, ']')
		}
	}
}

// List returns the elements of an array. They alias v.
func (v Value) List() []Value {
	var list []Value
	for _, element := range v.Elements() {
		list = append(list, element)
	}
	return list
}

// Members yields the decoded keys and the values of an object. They alias v.
func (v Value) Members() iter.Seq2[[]byte, Value] {
	return func(yield func([]byte, Value) bool) {
		if !v.IsObject() {
			return
		}
		for i, more := Enter(v, 0, '}'); more; {
			key, start, _ := ScanKey(v, i)
			end := v.skip(start)
			if !yield(key, v[start:end:end]) {
				return
			}
			i, more, _ = Next(v, end, '}')
		}
	}
}

// Get returns the value of an object's member, or nil.
func (v Value) Get(key string) Value {
	for k, value := range v.Members() {
		if string(k) == key {
			return value
		}
	}
	return nil
}

// skip returns the index after the value at v[i], which is known to be valid.
func (v Value) skip(i int) int {
	if c := v[i]; c != '"' && c != '{' && c != '[' {
		for i < len(v) && v[i] > ' ' && v[i] != ',' && v[i] != '}' && v[i] != ']' {
			i++
		}
		return i
	}
	for depth := 0; ; {
		switch v[i] {
		case '"':
			for i = special(v, i+1); v[i] != '"'; {
				i = special(v, i+2)
			}
		case '[':
			i += flatNumbers(v[i+1:])
			depth++
		case '{':
			depth++
		case '}', ']':
			depth--
		}
		if i++; depth == 0 {
			return i
		}
	}
}

// flatNumbers returns the length of an array's elements if they start with a
// number and hold no string, array or object, and otherwise 0.
func flatNumbers(elements []byte) int {
	if !isDigit(elements[0]) {
		return 0
	}
	elements = elements[:bytes.IndexByte(elements, ']')]
	if bytes.IndexByte(elements, '"') >= 0 || bytes.IndexByte(elements, '[') >= 0 || bytes.IndexByte(elements, '{') >= 0 {
		return 0
	}
	return len(elements)
}

// Compact returns a copy of v on one line, in valid UTF-8.
func (v Value) Compact() Value {
	if v == nil {
		return nil
	}
	out := make(Value, 0, len(v))
	for i := 0; i < len(v); i = SkipSpace(v, i) {
		if v[i] != '"' {
			out, i = append(out, v[i]), i+1
			continue
		}
		end := v.skip(i)
		out, i = appendPlain(out, v[i:end]), end
	}
	return out
}

// appendPlain appends a string in the form that AppendString gives its text.
func appendPlain(dst []byte, s Value) []byte {
	if bytes.IndexByte(s, '\\') < 0 {
		return append(dst, valid(s)...)
	}
	return appendQuoted(dst, s.AppendText(make([]byte, 0, len(s))))
}

// AppendCanonical appends a form of v that does not depend on spacing, escapes,
// the order of keys or the spelling of numbers.
func (v Value) AppendCanonical(dst []byte) []byte { return rewrite(dst, v, canonical) }

type style int

const (
	lastWins style = iota
	canonical
)

func rewrite(dst []byte, v Value, s style) []byte {
	switch {
	case v.IsString():
		return appendPlain(dst, v)
	case v.IsArray():
		dst = append(dst, '[')
		for i, element := range v.Elements() {
			dst = rewrite(separate(dst, i), element, s)
		}
		return append(dst, ']')
	case v.IsObject():
		o := v.Object()
		if s == canonical {
			slices.SortFunc(o, func(a, b Member) int { return strings.Compare(a.Key, b.Key) })
		} else {
			o = o.withoutRepeats()
		}
		dst = append(dst, '{')
		for i, m := range o {
			dst = rewrite(append(AppendString(separate(dst, i), m.Key), ':'), m.Value, s)
		}
		return append(dst, '}')
	case s == canonical && bytes.ContainsAny(v, ".eE-"):
		if f, err := strconv.ParseFloat(string(v), 64); err == nil && math.Abs(f) < 1<<53 {
			if f == math.Trunc(f) {
				return strconv.AppendInt(dst, int64(f), 10)
			}
			return strconv.AppendFloat(dst, f, 'g', -1, 64)
		}
	}
	return append(dst, v...)
}

// separate appends the comma that precedes entry i.
func separate(dst []byte, i int) []byte {
	if i > 0 {
		return append(dst, ',')
	}
	return dst
}

// ReadOnly returns valid JSON as a Value, without a copy. Nothing may write to it.
func ReadOnly(s string) Value { return unsafe.Slice(unsafe.StringData(s), len(s)) }
