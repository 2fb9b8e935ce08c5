package storage

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

// scoreCondition is one of [Filter.Scores].
type scoreCondition struct {
	name, sign string
	value      float64
}

// latestScore is the value of a rollout's latest score of one name, or NULL.
const latestScore = `(SELECT iif(error = '', value, NULL) FROM scores
	WHERE rollout = rollouts.n AND name = ? ORDER BY added DESC, scores.n DESC LIMIT 1) `

var scoreConditionForm = regexp.MustCompile(`(?s)^(.+?)(<=|>=|!=|==|=|<|>)([^<>=!]+)$`)

func parseScoreCondition(text string) (scoreCondition, error) {
	invalid := fmt.Errorf("%w: %q is no condition on a score; write a name, one of < <= = != >= >, and a number, as in 'monitor>=0.8'", ErrInvalidQuery, text)
	parts := scoreConditionForm.FindStringSubmatch(text)
	if parts == nil {
		return scoreCondition{}, invalid
	}
	name := strings.TrimSpace(parts[1])
	value, err := strconv.ParseFloat(strings.TrimSpace(parts[3]), 64)
	mistypedSign := strings.TrimRight(name, "<>=!") != name // as in "a=>1"
	if err != nil || math.IsNaN(value) || name == "" || mistypedSign {
		return scoreCondition{}, invalid
	}
	return scoreCondition{name, parts[2], value}, nil
}
