package storage

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/interpose/interpose/trace"
)

// The sign is the one part of a condition that goes into a query as text.
func FuzzScoreCondition(f *testing.F) {
	for _, seed := range []string{"monitor>=0.8", "a b = -1e3", "x<>1", "'; DROP--<1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		c, err := parseScoreCondition(text)
		if err == nil && (!slices.Contains(strings.Fields("< <= = == != >= >"), c.sign) || !strings.Contains(text, c.name)) {
			t.Errorf("got %+v", c)
		}
	})
}

// A damaged record may refer to anything.
func FuzzCopiesAndLoans(f *testing.F) {
	f.Add(`{"Copies":[{"id":2,"from":0,"count":2}],"Loans":[{"node":1,"at":1,"from":0,"start":1,"count":2}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		var given struct {
			Copies []copyRun
			Loans  []loan
		}
		if json.Unmarshal([]byte(text), &given) != nil || len(given.Copies) > 10 {
			return
		}
		earlier := []trace.Node{{Tokens: &trace.Tokens{Prompt: []int32{1, 2, 3}}}, {ID: 1, Tokens: &trace.Tokens{Prompt: []int32{4}}}}
		nodes, err := unfold(earlier, given.Copies, nil)
		if err != nil || repay(nodes, given.Loans) != nil {
			return
		}
		for i, n := range nodes {
			if n.ID != i || n.CopyOf != nil && *n.CopyOf >= i {
				t.Errorf("node %d is %+v", i, n)
			}
		}
	})
}
