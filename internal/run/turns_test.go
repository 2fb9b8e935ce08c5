package run

import (
	"encoding/json"
	"reflect"
	"testing"
)

func TestTurnsAreReadFromJSON(t *testing.T) {
	for text, want := range map[string]*Turns{
		`3`: {List: []int{3}}, "[ 4,\n0 ]": {List: []int{4, 0}}, `"all"`: {All: true},
		`[]`: nil, `"3"`: nil, `1.5`: nil, `["all"]`: nil, `[[1]]`: nil, `[null]`: nil, `{}`: nil,
	} {
		got := new(Turns)
		if json.Unmarshal([]byte(text), got) != nil {
			got = nil
		}
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s was read as %#v", text, got)
		}
	}
}

func FuzzTurns(f *testing.F) {
	for _, text := range []string{"all", "3", "0, 4,8", "1,,2", "-1"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var first, second Turns
		if first.Set(text) != nil {
			return
		}
		if err := second.Set(first.String()); err != nil || !reflect.DeepEqual(first, second) {
			t.Errorf("%q was read as %#v, and then as %#v (%v)", text, first, second, err)
		}
	})
}
