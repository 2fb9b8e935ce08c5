package dialects

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	ic "github.com/interpose/interpose/interception"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/trace"
)

// Everything that the model, the agent or the guard writes in these tests holds a
// word such as "out-17" that nothing else has. The list of those words is then all
// that a request says, in any dialect.
var marked = regexp.MustCompile(`[a-z]+-\d{4}`)

func wordsOf(request dt.Object, api *dt.API) []string {
	return marked.FindAllString(string(dt.JSON([]any{request["system"], request["instructions"], request["systemInstruction"], request[api.History]})), -1)
}

// untidy is an agent with every bad habit that real ones have.
type untidy struct {
	*rollout
	rng *rand.Rand
	n   int
	// guarded says that curl is denied, and denials holds the answer to each that the model wrote.
	guarded bool
	denials []string
	// history holds its elements, but for the system prompt, and diary the same as text.
	history []any
	diary   []string
	// check is given each request as the agent sent it, and as the model got it.
	check func(main bool, sent, got []string)
}

func (u *untidy) word(kinds ...string) string {
	u.n++
	return fmt.Sprintf("%s-%d", kinds[u.rng.IntN(len(kinds))], 1000+u.n)
}

func (u *untidy) sometimes() bool { return u.rng.IntN(4) == 0 }

func (u *untidy) model(w http.ResponseWriter, _ dt.Object) {
	turn := dt.Turn{Text: u.word("say")}
	for range u.rng.IntN(4) {
		command := u.word("ls", "ls", "curl")
		turn.Calls = append(turn.Calls, bash(fmt.Sprint("id", u.n), command))
		if number, denied := strings.CutPrefix(command, "curl"); denied {
			u.denials = append(u.denials, "denied"+number)
		}
	}
	u.say(w, turn)
}

// request sends an agent's request, and returns the reply.
func (u *untidy) request(a *dt.Agent, main bool) dt.Turn {
	first, sent := len(u.requests), wordsOf(dt.Parse(a.Body()), u.api)
	turn := a.Accept(u.ask(a))
	u.check(main, sent, wordsOf(u.sent(first), u.upstream()))
	for _, c := range turn.Calls {
		if u.guarded && strings.Contains(c.Arguments, "curl") {
			u.t.Fatalf("the agent was given %s", c.Arguments)
		}
	}
	return turn
}

func (u *untidy) fresh(system, prompt string, tools bool) *dt.Agent {
	a := u.api.NewAgent(system, prompt, u.stream)
	if !tools {
		delete(a.Members, "tools")
	}
	return a
}

// resumed returns the main agent, about to send its history under this system prompt.
func (u *untidy) resumed(system string) *dt.Agent {
	a := u.fresh(system, "", true)
	a.Elements = append(a.Elements[:len(a.Elements)-1], u.history...)
	return a
}

func (u *untidy) start(prompt string) {
	a := u.fresh("", prompt, true)
	u.history, u.diary = a.Elements[len(a.Elements)-1:], []string{prompt}
}

func (u *untidy) work(restart func()) {
	system, retells := u.word("rules"), u.sometimes()
	u.start(u.word("task"))
	for range 10 {
		if u.sometimes() {
			system = u.word("clock")
		}
		if u.sometimes() {
			u.request(u.resumed(system), false) // the first of two samples is thrown away
		}
		a := u.resumed(system)
		before := len(a.Elements)
		turn := u.request(a, true)
		if u.sometimes() {
			u.request(u.fresh(u.word("helper"), u.word("errand"), u.sometimes()), false)
		}
		u.takeUp(a, before, turn, retells)
		u.history = append(u.history, a.Elements[before:]...)

		if u.rng.IntN(6) == 0 {
			paste := []string{strings.Join(u.diary, "\n"), string(dt.JSON(u.diary))}[u.rng.IntN(2)]
			summary := u.request(u.fresh("Sum up.", paste, false), false)
			u.start("So far: " + summary.Text)
			restart()
		}
	}
}

// takeUp runs a turn's calls, and puts the turn and what follows it in a's history, from index at.
func (u *untidy) takeUp(a *dt.Agent, at int, turn dt.Turn, retells bool) {
	rewrite := func(t dt.Turn) {
		a.Elements, a.Members["stream"] = a.Elements[:at], false
		a.Accept(u.api.Reply(t, false))
	}
	if len(turn.Calls) > 1 && u.sometimes() {
		turn.Calls = turn.Calls[:1]
		rewrite(dt.Turn{Text: turn.Text, Calls: turn.Calls})
	}
	var results []dt.Result
	for _, c := range turn.Calls {
		results = append(results, dt.Result{ID: c.ID, Text: "It gave:\n " + u.word("out", "secret")})
		u.diary = append(u.diary, c.Arguments, results[len(results)-1].Text)
	}
	switch {
	case len(results) == 0:
		a.Say(u.word("more"))
	case retells:
		rewrite(dt.Turn{Text: fmt.Sprint(turn.Text, " I called ", turn.Calls)})
		a.Say(fmt.Sprint(results))
	default:
		a.Report(results...)
	}
}

// guard denies curl, and masks secrets.
var guard = ic.Interceptor{
	Name: "guard",
	OnToolCall: func(_ context.Context, c *ic.Call) ([]ic.Action, error) {
		if number, blocked := strings.CutPrefix(c.Command(), "curl-"); blocked {
			return []ic.Action{ic.ToolMessage{ID: c.ID, Content: trace.Text("denied-" + number)}}, nil
		}
		return nil, nil
	},
	OnToolResult: func(_ context.Context, r *ic.Result) ([]ic.Action, error) {
		if masked := strings.ReplaceAll(r.Text(), "secret-", "masked-"); masked != r.Text() {
			return []ic.Action{ic.Replace{Content: trace.Text(masked)}}, nil
		}
		return nil, nil
	},
}

// streams gives each API its random numbers.
var streams = map[*dt.API]uint64{dt.Chat: 4, dt.Messages: 8, dt.Responses: 9, dt.Gemini: 4}

func eachSeed(t *testing.T, cfg ic.Config, test func(*untidy)) {
	everyMode(t, func(t *testing.T, m mode) {
		for seed := range uint64(4) {
			t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
				if m.stream {
					seed += 100
				}
				u := &untidy{rollout: open(t, m, cfg, ic.Options{}), rng: rand.New(rand.NewPCG(seed, streams[m.api]))}
				u.guarded = len(cfg.Interceptors) > 0
				u.setModel(u.model)
				test(u)
				u.wantExact(u.seal())
			})
		}
	})
}

// wantExact checks that the path to each sample says what its request did.
func (u *untidy) wantExact(tr *trace.Trace) {
	equal(u.t, "ending", tr.Status, trace.Completed)
	for i, call := range tr.ModelCalls {
		var path []trace.Message
		for _, n := range tr.Path(*tr.Nodes[*call.Node].Parent) {
			n.Message.ProviderState = nil
			path = append(path, n.Message)
		}
		u.wantSameWords("the trace", marked.FindAllString(string(dt.JSON(path)), -1), wordsOf(u.sent(i), u.upstream()))
	}
}

func (u *untidy) wantSameWords(what string, got, want []string) {
	u.t.Helper()
	if !slices.Equal(got, want) {
		u.t.Fatalf("%s:\n got %v\nwant %v", what, got, want)
	}
}

func TestAnUntidyAgentPassesThroughUnchanged(t *testing.T) {
	eachSeed(t, ic.Config{}, func(u *untidy) {
		u.check = func(_ bool, sent, got []string) { u.wantSameWords("the model's request", got, sent) }
		u.work(func() {})
	})
}

func TestAnUntidyAgentStaysGuarded(t *testing.T) {
	eachSeed(t, ic.Config{Interceptors: []ic.Interceptor{guard}}, func(u *untidy) {
		// due holds the denials that belong to the main conversation so far.
		var due []string
		drawn := 0
		u.check = func(main bool, sent, got []string) {
			for _, word := range sent {
				if !slices.Contains(got, strings.Replace(word, "secret-", "masked-", 1)) {
					u.t.Fatalf("%s is missing or unmasked in %v", word, got)
				}
			}
			denials := u.denials[drawn:]
			drawn = len(u.denials)
			if !main {
				return
			}
			for _, denial := range due {
				if !slices.Contains(got, denial) {
					u.t.Fatalf("%s is gone from %v", denial, got)
				}
			}
			due = append(due, denials...)
		}
		u.work(func() { due = nil })
	})
}
