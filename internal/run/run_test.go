package run

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

func TestWhichSettingsAForkHas(t *testing.T) {
	defaults := Defaults{Settings: Settings{Sampling: interception.Sampling{"top_k": 5}, MaxTurns: new(9)}}
	const flags = `"flags":{"sampling":["{\"temperature\":0.3}"],"max-tokens-total":["70"],"timeout":["1s"]},"hidden":["/key"]`
	for name, c := range map[string]struct {
		settings, record, reason string   // of the parent
		sent                     []string // in its model calls
		own                      Spec
		want                     string
	}{
		"the parent's, and no default": {
			settings: `{"sampling":{"seed":9007199254740993},"max_tokens_total":70}`,
			want:     `{"sampling":{"seed":9007199254740993},"max_tokens_total":70}`,
		},
		"its own over the parent's": {
			settings: `{"sampling":{"temperature":1,"top_p":1},"max_turns":3,"hidden":["/a"]}`,
			own:      Spec{Settings: Settings{Sampling: interception.Sampling{"top_p": nil}, MaxTurns: new(0), Hidden: []string{"/b"}}},
			want:     `{"sampling":{"temperature":1,"top_p":null},"max_turns":0,"hidden":["/a","/b"]}`,
		},
		"a whole sampling of its own": {
			settings: `{"sampling":{"temperature":1}}`,
			own:      Spec{Settings: Settings{Sampling: interception.Sampling{"top_p": 1}}, WholeSampling: true},
			want:     `{"sampling":{"top_p":1}}`,
		},
		"the parent's, and not those that its run began with": {
			settings: `{"max_turns":3}`, record: `{"command":"run",` + flags + `}`,
			want: `{"max_turns":3,"hidden":["/key"]}`,
		},
		"format 1, from the command line": {
			record: `{"command":"run",` + flags + `}`, sent: []string{`{"top_p":0.1}`},
			want: `{"sampling":{"temperature":0.3},"max_tokens_total":70,"timeout_ns":1000000000,"hidden":["/key"]}`,
		},
		"format 1, from a request to a server": {
			record: `{"command":"serve",` + flags + `}`, sent: []string{`{"temperature":0.8}`},
			want: `{"sampling":{"temperature":0.8},"max_tokens_total":70,"timeout_ns":1000000000,"hidden":["/key"]}`,
		},
		"format 1, cut short by a request's limit": {
			record: `{"command":"serve"}`, reason: "reached the limit of 2 turns",
			want: `{"max_turns":2}`,
		},
		"format 1, with no run": {
			sent: []string{`{"temperature":0.8,"max_tokens":5,"user":"u"}`, `{"temperature":0.8,"max_tokens":6,"user":"u"}`},
			want: `{"sampling":{"temperature":0.8,"top_k":5},"max_turns":9}`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			store, recorded := storetest.Open(t), storetest.Small(0)
			recorded.Settings, recorded.ModelCalls = json.RawMessage(c.settings), nil
			recorded.Reason = c.reason
			for _, sent := range c.sent {
				recorded.ModelCalls = append(recorded.ModelCalls, trace.ModelCall{Sampling: json.RawMessage(sent)})
			}
			must(t, storetest.Put(store, recorded))
			must(t, store.PutRun(storage.Run{ID: recorded.Run, Settings: json.RawMessage(c.record)}))
			parent, err := ReadParent(store, recorded.ID)
			must(t, err)
			must(t, c.own.Fork(parent, 0))
			got := regexp.MustCompile(`,"conditions":"\w+"`).ReplaceAll(c.own.Options(defaults).Settings, nil)
			if string(got) != c.want {
				t.Errorf("got %s", got)
			}
		})
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestALiftedTimeoutDoesNotBecomeTheRunnersDefault(t *testing.T) {
	host := Host{Harness: func(string) (harnesses.Harness, error) { return nil, nil }}
	unset, _ := host.sharedJob(Spec{})
	lifted, _ := host.sharedJob(Spec{inherited: &Settings{Timeout: new(time.Duration(0))}})
	if unset.Options.Timeout != 0 || lifted.Options.Timeout != never {
		t.Errorf("the timeouts are %v and %v", unset.Options.Timeout, lifted.Options.Timeout)
	}
}

func TestOnlyAStreakOverSeveralTasksStopsARun(t *testing.T) {
	stopsAt := func(reason func(i int) string, indexes ...int) int {
		s := newStreaks(4, 10)
		for _, i := range indexes {
			result := rollout.Result{Index: i}
			result.Ending = trace.Ending{Status: trace.Failed, Reason: reason(i)}
			if s.add(result, i/4) != nil {
				return i
			}
		}
		return -1
	}
	same := func(i int) string { return fmt.Sprintf("refused by port %d", i) }
	if i := stopsAt(same, 3, 4, 5, 7, 8, 6); i != 6 {
		t.Errorf("a streak over three tasks stopped at %d", i)
	}
	if i := stopsAt(same, 0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19); i != -1 {
		t.Errorf("broken tasks among good ones stopped at %d", i)
	}
	if i := stopsAt(func(i int) string { return strings.Repeat("x", i) }, 3, 4, 5, 6, 7, 8); i != -1 {
		t.Errorf("different failures stopped at %d", i)
	}
}

func TestStreaksForgetWhatCannotGrow(t *testing.T) {
	s := newStreaks(4, 1000)
	for job := 1; job < 1000; job++ { // job 0 never finishes
		result := rollout.Result{Index: job}
		if job%2 == 0 {
			result.Status = trace.Failed
		}
		must(t, s.add(result, job))
	}
	if len(s.edges) != 2 {
		t.Errorf("%d edges are kept", len(s.edges))
	}
}
