package tasks

import (
	"fmt"
	"math"
	"strings"
	"testing"
)

func TestParseReward(t *testing.T) {
	for text, want := range map[string]string{
		"0.5\r\n":                 "s=0.5*1",
		"\ufeff.5":                "s=0.5*1",
		"1e0":                     "s=1*1",
		`{"accuracy": 1}`:         "s=1*1",
		`{"passed": false}`:       "s=0*1",
		`{"reward": 0, "ran": 9}`: "s.ran=9*0 s=0*1",
		`{"a": 1, "b": 0}`:        "s.a=1*0 s.b=0*0",

		`{"reward": 1.0, "cheated": false}`:          "s.cheated=0*0 s=1*1",
		`{"reward": 1, "why": "fine", "more": null}`: "s=1*1 more: null why: \"fine\"",

		`{"error": "no tests found", "ran": 0}`: "",
		`{"reward": null, "ran": 3}`:            "",
		`{"reward": "1"}`:                       "",
		`{"reward": 1e999}`:                     "",
		`{"reward": NaN}`:                       "",

		"": "", "{}": "", "null": "", "[1]": "", "passed": "", "nan": "", "-inf": "", "1\n0": "",
	} {
		reward, err := ParseReward([]byte(text))
		var got []string
		for _, score := range reward.Scores("s", "") {
			got = append(got, fmt.Sprintf("%s=%v*%v", score.Name, score.Value, score.Weight))
			got = append(got, strings.Fields(score.Note)...)
		}
		if strings.Join(got, " ") != want || (err != nil) != (want == "") {
			t.Errorf("%q: got %q, %v", text, got, err)
		}
	}
}

func FuzzParseReward(f *testing.F) {
	for _, seed := range []string{"1", `{"reward": 0.5, "ok": true, "why": "x"}`, "inf"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		reward, err := ParseReward(text)
		if err == nil && len(reward.Values) == 0 {
			t.Error("neither a value nor an error")
		}
		for name, value := range reward.Values {
			if math.IsNaN(value) || math.IsInf(value, 0) {
				t.Errorf("%s is %v", name, value)
			}
		}
	})
}
