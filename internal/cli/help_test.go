package cli

import (
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestHelpOpensWithAnExampleAndHasEachFlagUnderATopic(t *testing.T) {
	for _, name := range []string{"run", "serve", "fork", "replay", "validate"} {
		var out strings.Builder
		root := rootCommand(new(bool))
		root.SetOut(&out)
		root.SetArgs([]string{name, "--help"})
		if err := root.Execute(); err != nil {
			t.Fatal(err)
		}
		_, general, _ := strings.Cut(out.String(), "\nGeneral:\n")
		left := regexp.MustCompile(`(?m)^ +(?:-., )?--[\w-]+`).FindAllString(general, -1)
		if !strings.HasPrefix(out.String(), "Examples:\n  interpose "+name) || len(left) != 5 || !slices.Contains(left, "      --db") {
			t.Errorf("%s: under no topic are %q, in\n%.200s", name, left, &out)
		}
	}
}
