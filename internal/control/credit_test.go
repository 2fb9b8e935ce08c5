package control

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"

	"github.com/interpose/interpose/internal/export"
	"github.com/interpose/interpose/storage"
)

// play opens a rollout, takes three turns in it, and seals it with this body.
func (f *fixture) play(body, seal string) opened {
	f.Helper()
	r := f.open(body)
	messages := `{"role":"user","content":"hi"}`
	for range 3 {
		if status, reply := f.send(r.key, "POST /r/"+r.id+"/v1/chat/completions", `{"messages":[`+messages+`]}`); status != 200 {
			f.Fatalf("%d %s", status, reply)
		}
		messages += `,{"role":"assistant","content":"hello"},{"role":"user","content":"more"}`
	}
	f.call("POST "+r.api+"/seal", seal)
	return r
}

func forkOf(parent opened, turn int, more string) string {
	return fmt.Sprintf(`{"fork":{"id":%q,"turn":%d}%s}`, parent.id, turn, more)
}

func TestOnlyForksThatWereMadeAlikeCount(t *testing.T) {
	f := start(t)
	parent := f.play("", `{"reward":1}`)
	f.expect(200, `"values":[]`, "GET "+parent.api+"/credit", "")
	for range 6 {
		f.play(forkOf(parent, 0, ""), `{"reward":0}`)
		f.play(forkOf(parent, 1, ""), `{"reward":1}`)
	}
	f.play(forkOf(parent, 0, ""), `{"status":"failed"}`)
	f.play(forkOf(parent, 0, `,"sampling":{"temperature":2}`), `{"reward":50}`)
	f.play(`{"replay":"`+parent.id+`"}`, `{"reward":50}`)
	f.call("PUT /api/model", `{"version":2}`)
	f.play(forkOf(parent, 0, ""), `{"reward":50}`)

	for _, want := range []string{
		`{"turn":0,"forks":6,"value":0,`, `{"turn":1,"forks":6,"value":1,`, `"change":1}]`, `"deciding_turn":1`,
		"1 fork without a reward", "1 fork made with another model or other settings", "1 fork of another model version",
	} {
		f.expect(200, want, "GET "+parent.api+"/credit", "")
	}
	f.open(forkOf(parent, 1, ""))
	f.expect(200, `{"turn":1,"forks":0,"value":null,`, "GET "+parent.api+"/credit", "")

	f.expect(400, "no fork of the rollout", "GET "+parent.api+"/credit?run=other", "")
	f.expect(400, "one rollout starts at one turn", "POST /api/rollouts", `{"fork":{"id":"`+parent.id+`","turn":"all"}}`)
}

func TestRowsHaveTurnAdvantagesWhereTheyWereMeasured(t *testing.T) {
	f := start(t)
	parent := f.play("", `{"reward":1}`)
	for turn, reward := range []string{"0.25", "1", "1"} {
		f.play(forkOf(parent, turn, ""), `{"reward":`+reward+`}`)
	}
	var got []any // the engine gives each turn a row of its own
	for _, row := range f.results(parent.api + "/samples?turn_advantages=true") {
		got = append(got, row["turn_advantages"])
	}
	if fmt.Sprint(got) != "[[0.75] [0] [<nil>]]" || f.results(parent.api + "/samples")[0]["turn_advantages"] != nil {
		t.Errorf("the API gave %v, or gave them unasked", got)
	}
	f.expect(400, "true or false", "GET "+parent.api+"/samples?turn_advantages=some", "")

	exported := func(format export.Format) []byte {
		var out bytes.Buffer
		_, err := export.Write(t.Context(), &out, f.cfg.Store, export.Options{Format: format, TurnAdvantages: true, Filter: storage.Filter{IDs: []string{parent.id}}})
		must(t, err)
		return out.Bytes()
	}
	lines := strings.Split(string(exported(export.Samples)), "\n")
	for i, want := range []string{"[0.75]", "[0.0]", "[null]"} {
		if !strings.Contains(lines[i], `"turn_advantages":`+want) {
			t.Errorf("want %s in %s", want, lines[i])
		}
	}
	type row struct {
		Advantages []*float64 `parquet:"turn_advantages,list" parquet-element:",optional"`
	}
	table := exported(export.Parquet)
	rows, err := parquet.Read[row](bytes.NewReader(table), int64(len(table)))
	must(t, err)
	if *rows[0].Advantages[0] != 0.75 || *rows[1].Advantages[0] != 0 || rows[2].Advantages[0] != nil {
		t.Errorf("Parquet has %v", rows)
	}
}
