package harbor

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// wildcard matches what is special in a glob.
var wildcard = regexp.MustCompile(`\\.|\*\*/|\*\*|\*|\?|\[[!^]?[^\[\]]+\]`)

// globExpression turns a glob into a regular expression. within is what one wildcard character matches.
func globExpression(glob, within string) string {
	var expression strings.Builder
	done := 0
	for _, at := range wildcard.FindAllStringIndex(glob, -1) {
		expression.WriteString(regexp.QuoteMeta(glob[done:at[0]]))
		done = at[1]
		switch token := glob[at[0]:at[1]]; {
		case token == "**/":
			expression.WriteString(`(?:.*/)?`)
		case token == "**":
			expression.WriteString(`.*`)
		case token == "*":
			expression.WriteString(within + "*")
		case token == "?":
			expression.WriteString(within)
		case token[0] == '\\':
			expression.WriteString(regexp.QuoteMeta(token[1:]))
		default:
			expression.WriteString(strings.Replace(token, "[!", "[^", 1))
		}
	}
	return expression.String() + regexp.QuoteMeta(glob[done:])
}

// excluding returns whether tar's --exclude with these patterns would leave out a path: whether
// one matches any run of its parts. A pattern that is not valid matches nothing.
func excluding(patterns []string) func(name string) bool {
	var expressions []*regexp.Regexp
	for _, pattern := range patterns {
		if e, err := regexp.Compile(`(?s)(?:^|/)` + globExpression(pattern, ".") + `(?:/|$)`); err == nil {
			expressions = append(expressions, e)
		}
	}
	return func(name string) bool {
		return slices.ContainsFunc(expressions, func(e *regexp.Regexp) bool { return e.MatchString("./" + name) })
	}
}

// ignoreFile has the syntax of a .gitignore.
const ignoreFile = ".harborignore"

type ignoreRule struct {
	paths           *regexp.Regexp
	keeps, onlyDirs bool
}

type ignoreRules []ignoreRule

// parseIgnoreRules reads the ignoreFile of the folder dir.
func parseIgnoreRules(dir, text string) ignoreRules {
	var rules ignoreRules
	for line := range strings.Lines(text) {
		line = strings.TrimRight(line, " \n")
		if line == "" || line[0] == '#' {
			continue
		}
		var rule ignoreRule
		line, rule.keeps = strings.CutPrefix(line, "!")
		line, rule.onlyDirs = strings.CutSuffix(line, "/")
		if !strings.Contains(line, "/") { // it holds at any depth
			line = "**/" + line
		}
		base := strings.TrimPrefix(dir+"/", "./")
		var err error
		rule.paths, err = regexp.Compile("^" + regexp.QuoteMeta(base) + globExpression(strings.TrimPrefix(line, "/"), "[^/]") + "$")
		if err == nil {
			rules = append(rules, rule)
		}
	}
	return rules
}

// ignore reports whether to leave out a path. The last rule that matches decides.
func (rules ignoreRules) ignore(name string, isDir bool) bool {
	ignored := false
	for _, rule := range rules {
		applies := isDir || !rule.onlyDirs
		if applies && rule.paths.MatchString(name) {
			ignored = !rule.keeps
		}
	}
	return ignored || path.Base(name) == ignoreFile
}
