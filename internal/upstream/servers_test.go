package upstream

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/interpose/interpose/internal/dialect"
)

func mustSample(t *testing.T, r *Route) *Result {
	t.Helper()
	res, err := r.Sample(t.Context(), hello(t), nil)
	if err != nil {
		t.Error(err)
	}
	return res
}

// sessions returns the affinity header of each model call that p has had.
func (p *playlist) sessions() string {
	var ids []string
	for _, r := range p.requests() {
		if id := r.Header.Get("X-Session-ID"); id != "" && id == r.Header.Get("X-SMG-Routing-Key") {
			ids = append(ids, id)
		}
	}
	return strings.Join(ids, "")
}

func TestRolloutKeepsItsServerAndNewOnesGoToTheLeastLoaded(t *testing.T) {
	one, two := play(t, fine), play(t, fine)
	c := connect(t, Config{URLs: []string{one.URL, two.URL}})
	a, b := c.Route("a"), c.Route("b")
	for _, r := range []*Route{a, b, b, a, c.Route("c"), a} {
		mustSample(t, r)
	}
	b.Close()
	b.Close()
	for _, id := range []string{"d", "e", "f"} {
		mustSample(t, c.Route(id))
	}
	if got := one.sessions() + " " + two.sessions(); got != "aacaf bbde" {
		t.Errorf("the servers saw %q", got)
	}
}

func TestDeadServerIsLeftOutUntilItIsHealthy(t *testing.T) {
	var healthy atomic.Bool
	flaky := play(t, func(w http.ResponseWriter, r *http.Request) {
		if healthy.Load() {
			fine(w, r)
		} else {
			w.WriteHeader(503)
		}
	})
	steady := play(t, fine)
	c := connect(t, Config{URLs: []string{deadURL(t), flaky.URL, steady.URL}, Retries: -1})
	a := c.Route("a")
	for _, r := range []*Route{a, c.Route("b"), c.Route("c")} {
		mustSample(t, r)
	}
	healthy.Store(true)
	until(t, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return !c.servers[1].down
	})
	mustSample(t, c.Route("d"))
	mustSample(t, a)
	if got := flaky.sessions() + " " + steady.sessions(); got != "ad abca" {
		t.Errorf("the servers saw %q", got)
	}
}

func TestRolloutLeavesAServerThatFailsItTwice(t *testing.T) {
	broken, steady := play(t, respond(500, "")), play(t, fine)
	route := connect(t, Config{URLs: []string{broken.URL, steady.URL}}).Route("a")
	mustSample(t, route)
	mustSample(t, route)
	if got := broken.sessions() + " " + steady.sessions(); got != "aa aa" {
		t.Errorf("the servers saw %q", got)
	}
}

func TestPauseHoldsNewCallsAndCountsThoseInFlight(t *testing.T) {
	arrived, release := make(chan bool), make(chan bool)
	server := play(t, func(w http.ResponseWriter, r *http.Request) {
		arrived <- true
		<-release
		fine(w, r)
	}, fine)
	c := connect(t, Config{URLs: []string{server.URL}})
	c.Update(new("1"), nil)
	early, late := make(chan *Result), make(chan *Result)
	go func() { early <- mustSample(t, c.Route("early")) }()
	<-arrived
	if state := c.Update(nil, new(true)); state != (State{"1", true, 1, 0}) {
		t.Errorf("state = %+v", state)
	}
	go func() { late <- mustSample(t, c.Route("late")) }()
	until(t, func() bool { return c.Update(nil, nil).Waiting == 1 })

	// The version changes in mid-call, and the call keeps the one that it started with.
	c.Update(new("2"), nil)
	close(release)
	if res := <-early; res.Version != "1" {
		t.Errorf("the early call has version %q", res.Version)
	}
	if state := c.Update(nil, nil); state != (State{"2", true, 0, 1}) || len(server.requests()) != 1 {
		t.Errorf("state = %+v after %d requests", state, len(server.requests()))
	}

	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		until(t, func() bool { return c.Update(nil, nil).Waiting == 2 })
		cancel()
	}()
	if _, err := c.Route("sealed").Sample(ctx, hello(t), nil); !errors.Is(err, context.Canceled) {
		t.Errorf("a held call that is cancelled gives %v", err)
	}
	c.Update(new("3"), new(false))
	if res := <-late; res.Version != "3" {
		t.Errorf("the held call has version %q", res.Version)
	}
}

func TestEngineVersionsReachTheRows(t *testing.T) {
	reports := []Object{
		{"weight_version": "3"}, {"weight_version": 3}, {"weight_version": "4"},
		{"weight_version": "6", "weight_versions": []Object{{"version": "5", "start": 0}, {"version": "6", "start": 1}}},
		{"weight_version": "default"}, {"weight_version": "7"},
	}
	engine := (&StandIn{Kind: "sglang", Alter: func(reply, _ Object) { reply["metadata"], reports = reports[0], reports[1:] }}).Start(t)
	c := connect(t, Config{URLs: []string{engine.URL}, Engine: "sglang"})
	v := converse(t, c)
	for range 5 {
		v.say("go")
	}
	c.Update(new("set"), nil)
	v.say("go")
	if got := v.rows()[0].ModelVersions; !slices.Equal(got, []string{"3", "3", "4", "5", "", "set"}) {
		t.Errorf("versions = %q", got)
	}
}

func TestAnAgentThatNamesNoModelGetsTheOnlyOne(t *testing.T) {
	for listed, works := range map[string]bool{`{"id":"smol"}`: true, `{"id":"smol"},{"id":"other"}`: false} {
		refused := 0
		url := inFront(t, &StandIn{Kind: "vllm"}, func(w http.ResponseWriter, r *http.Request, body Object) bool {
			switch {
			case r.Method == http.MethodGet:
				respond(200, `{"data":[`+listed+`]}`)(w, r)
			case body["model"] != "smol":
				refused++
				respond(404, `{"error":{"message":"The model does not exist."}}`)(w, r)
			default:
				return false
			}
			return true
		})
		route := connect(t, Config{URLs: []string{url}}).Route("r")
		for range 2 {
			out := hello(t)
			out.Model = dialect.AnyModel
			if _, err := route.Sample(t.Context(), out, nil); (err == nil) != works || works && refused != 1 {
				t.Errorf("with %s: %v, after %d refusals", listed, err, refused)
			}
		}
	}
}
