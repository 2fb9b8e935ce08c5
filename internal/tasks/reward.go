package tasks

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"

	"github.com/interpose/interpose/internal/textfile"
	"github.com/interpose/interpose/trace"
)

// MaxReward is the size in bytes of the longest text for [ParseReward].
const MaxReward = 1 << 20

// Reward is what a Harbor test or a scoring command wrote.
type Reward struct {
	// Values holds the numbers by name. A bare number is called "reward".
	Values map[string]float64
	// Remarks holds the members that are no numbers, one a line.
	Remarks string
}

// ParseReward reads a number, or an object of numbers. True and false count as 1 and 0.
func ParseReward(text []byte) (Reward, error) {
	text, _ = textfile.Decode(text)
	text = bytes.TrimSpace(text)
	members := map[string]json.RawMessage{}
	if json.Unmarshal(text, &members) != nil {
		members = map[string]json.RawMessage{"reward": text}
	}
	reward := Reward{Values: map[string]float64{}}
	for _, name := range slices.Sorted(maps.Keys(members)) {
		if value, ok := number(string(members[name])); ok {
			reward.Values[name] = value
		} else {
			reward.Remarks += fmt.Sprintf("%s: %s\n", name, members[name])
		}
	}
	_, hasReward := reward.Values["reward"]
	// Without this, {"error": "no tests found", "tests_run": 0} would pass for a reward of 0.
	allNumbers := len(members) > 0 && reward.Remarks == ""
	if !hasReward && !allNumbers {
		return Reward{}, fmt.Errorf(`the reward must be a finite number, an object of such, or an object with one as its "reward", not %.80q`, text)
	}
	return reward, nil
}

func number(text string) (float64, bool) {
	switch text {
	case "true":
		return 1, true
	case "false":
		return 0, true
	}
	value, err := strconv.ParseFloat(text, 64)
	return value, err == nil && !math.IsNaN(value) && !math.IsInf(value, 0)
}

// Main returns the name of the value that is the score: "reward", or the only one.
func (r Reward) Main() (name string, ok bool) {
	if len(r.Values) == 1 {
		return slices.Collect(maps.Keys(r.Values))[0], true
	}
	_, ok = r.Values["reward"]
	return "reward", ok
}

// Scores returns the main value as the score called name, with output and the
// remarks as its note. The others become metrics, called name.member.
func (r Reward) Scores(name, output string) []trace.Score {
	main, _ := r.Main()
	var scores []trace.Score
	for _, member := range slices.Sorted(maps.Keys(r.Values)) {
		score := trace.Score{Name: name + "." + member, Value: r.Values[member]}
		if member == main {
			score.Name, score.Weight, score.Note = name, 1, output+r.Remarks
		}
		scores = append(scores, score)
	}
	return scores
}
