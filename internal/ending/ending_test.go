package ending

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/interpose/interpose/trace"
)

var update = flag.Bool("update", false, "write the table into docs/concepts.md")

func TestTheDocsPrintTheTable(t *testing.T) {
	const path, start, end = "../../docs/concepts.md", "<!-- table of internal/ending -->\n", "<!-- end of table -->"
	table := "| What happened | Whose doing | Status and cause | Reward | Run again |\n|---|---|---|---|---|\n"
	for _, r := range Table {
		status, again := "as it was", "no"
		if r.Status != "" {
			status = strings.TrimSuffix(fmt.Sprintf("`%s`, `%s`", r.Status, r.Cause), ", ``")
		}
		if r.Retry {
			again = "yes"
		}
		table += fmt.Sprintf("| %s | %s | %s | %s | %s |\n", r.What, r.Whose, status, r.Reward, again)
	}
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	before, rest, _ := strings.Cut(string(page), start)
	printed, after, _ := strings.Cut(rest, end)
	if *update {
		os.WriteFile(path, []byte(before+start+table+end+after), 0o644)
	} else if printed != table {
		t.Errorf("%s has another table; run this test with -update. It should be:\n%s", path, table)
	}
}

// Each row is tried on a rollout that scored 1, with every fault priced at -5 and without.
func TestRewardsAreAsTheTableSays(t *testing.T) {
	broke := errors.New("broke")
	extraScores := map[Kind][]trace.Score{
		ScorerFailed:    {FailedScore("judge", broke, "broke", false)},
		MetricFailed:    {FailedScore("judge", broke, "broke", true)},
		ScorerBystander: {FailedScore("judge", Bystander(broke), "broke", false)},
		Unclaimed:       {UnclaimedScore("idle")},
	}
	for i, row := range Table {
		kind := Kind(i)
		stop := kind.Because("")
		if row.Status == "" {
			stop = Finished.Because("")
		} else if kind == Terminated {
			stop = Terminate("", -2)
		}
		prices := Prices{}
		for _, cause := range Causes() {
			prices[cause] = -5
		}
		scores := append(extraScores[kind], trace.Score{Name: "check", Value: 1, Weight: 1})
		plain := trace.Reward(stop.Ending(), scores)
		if kind != Unclaimed { // no scorer runs on a trainer's rollout
			scores = Priced(scores, new(-5.0))
		}
		// An ending goes through the public API on its way to the session.
		priced := trace.Reward(Decide(prices, Stated(stop.Ending())), scores)

		want := map[Reward]string{Scored: "1 1", Fixed: "-2 -2", Priceable: "null -5", Never: "null null"}[row.Reward]
		if got := show(plain) + " " + show(priced); got != want {
			t.Errorf("%s: the rewards are %s, want %s", row.What, got, want)
		}
		if row.Status != "" && Retryable(stop.Ending()) != row.Retry {
			t.Errorf("%s: Retryable is not %t", row.What, row.Retry)
		}
	}
}

func show(reward *float64) string {
	if reward == nil {
		return "null"
	}
	return fmt.Sprint(*reward)
}

func TestNothingElseMakesAnEnding(t *testing.T) {
	sets := regexp.MustCompile(`Ending\{[^}]|\.(FixedReward|Bystander|Cause) = |[eE]nd\w*\.Status = `)
	for _, pattern := range []string{"interception", "rollout", "storage", "internal/*", "internal/*/*"} {
		files, _ := filepath.Glob("../../" + pattern + "/*.go")
		if len(files) == 0 {
			t.Fatalf("%s has no files", pattern)
		}
		for _, file := range files {
			folder := filepath.Base(filepath.Dir(file))
			if strings.HasSuffix(file, "_test.go") || strings.HasSuffix(folder, "test") || folder == "ending" {
				continue
			}
			source, _ := os.ReadFile(file)
			if found := sets.Find(source); found != nil {
				t.Errorf("%s has %q; report what happened with a Kind, as in ending.ModelFailed.Because", file, found)
			}
		}
	}
}
