package hooks

import (
	"fmt"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"mvdan.cc/sh/v3/syntax"
)

// condition is a hook's "if": one of Claude Code's permission rules, such as
// "Bash(git push *)". Where it cannot be told whether a call matches, it does.
type condition func(shaper, shape) bool

var ruleForm = regexp.MustCompile(`(?s)^\s*([\w*-]+)(?:\((.*)\))?\s*$`)

// editors are the tools that a rule for Edit is about.
var editors = []string{"Edit", "Write", "MultiEdit", "NotebookEdit"}

func readCondition(rule string) (condition, error) {
	parts := ruleForm.FindStringSubmatch(rule)
	if parts == nil || !utf8.ValidString(rule) {
		return nil, fmt.Errorf(`"if" is %q; want one rule, such as "Bash(git push *)" or "Edit(*.py)"`, rule)
	}
	tool, inside := parts[1], parts[2]
	name := wildcards(tool)
	isTool := func(s shaper, shown shape) bool {
		switch {
		case tool == "Edit" && slices.Contains(editors, shown.name), name.MatchString(shown.name):
			return true
		case strings.HasPrefix(tool, "mcp__") && strings.HasPrefix(shown.name, tool+"__"): // a whole server
			return true
		}
		return shown.name != "Bash" && slices.ContainsFunc(s.call.Names(), name.MatchString) && tool != "Bash"
	}
	var holds condition
	switch {
	case inside == "" || inside == "*":
		return isTool, nil
	case tool == "Bash":
		holds = commandCondition(inside)
	case ownPaths[tool] != "":
		holds = pathCondition(inside)
	case tool == "Agent" || tool == "Task":
		holds = func(_ shaper, shown shape) bool { return mayMatch(wildcards(inside), shown.input["subagent_type"]) }
	case tool == "Skill":
		holds = func(_ shaper, shown shape) bool { return mayMatch(prefixed(inside), shown.input["skill"]) }
	case tool == "WebFetch" && strings.HasPrefix(inside, "domain:"):
		holds = domainCondition(strings.TrimPrefix(inside, "domain:"))
	default:
		return nil, unsupported(fmt.Sprintf(`"if" cannot test the input of %s, as %q does; write %q, and test it in the hook itself`, tool, rule, tool))
	}
	return func(s shaper, shown shape) bool { return isTool(s, shown) && holds(s, shown) }, nil
}

// wildcards matches a whole text, in which "*" stands for anything.
func wildcards(pattern string) *regexp.Regexp {
	return regexp.MustCompile(`(?s)^` + strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*") + `$`)
}

// prefixed is wildcards, but a last " *" or ":*" stands for any further words, or none.
func prefixed(pattern string) *regexp.Regexp {
	for _, ending := range []string{" *", ":*"} {
		if start, found := strings.CutSuffix(pattern, ending); found {
			return regexp.MustCompile(strings.TrimSuffix(wildcards(start).String(), "$") + `( .*)?$`)
		}
	}
	return wildcards(pattern)
}

func mayMatch(re *regexp.Regexp, value any) bool {
	text, known := value.(string)
	return !known || re.MatchString(text)
}

func domainCondition(domain string) condition {
	re := wildcards(strings.ToLower(domain))
	return func(_ shaper, shown shape) bool {
		address, _ := shown.input["url"].(string)
		u, err := url.Parse(address)
		return err != nil || u.Host == "" || re.MatchString(strings.ToLower(strings.TrimSuffix(u.Hostname(), ".")))
	}
}

// wrappers run the command that follows them.
var wrappers = []string{"command", "env", "exec", "nice", "nohup", "stdbuf", "sudo", "time", "timeout", "xargs"}

// A command is not taken apart if it has more than maxParsed bytes, or maxWrapped words after a wrapper.
const (
	maxParsed  = 64 << 10
	maxWrapped = 200
)

// commandCondition holds if any simple command in the shell text matches.
func commandCondition(pattern string) condition {
	re := prefixed(pattern)
	return func(_ shaper, shown shape) (found bool) {
		command, _ := shown.input["command"].(string)
		if len(command) > maxParsed || re.MatchString(command) {
			return true
		}
		script, err := syntax.NewParser().Parse(strings.NewReader(command), "")
		if err != nil {
			return true
		}
		syntax.Walk(script, func(node syntax.Node) bool {
			if call, isCall := node.(*syntax.CallExpr); isCall && mayRun(re, call.Args) {
				found = true
			}
			return !found
		})
		return found
	}
}

// mayRun reports whether the words of a simple command match, or could once the shell has expanded them.
func mayRun(re *regexp.Regexp, args []*syntax.Word) bool {
	var words []string
	expands := false
	for _, arg := range args {
		word, isPlain := plain(arg.Parts)
		if !isPlain {
			expands = true
			break
		}
		words = append(words, word)
	}
	if len(words) == 0 {
		return expands
	}
	starts := 1
	if slices.Contains(wrappers, words[0]) {
		starts = len(words)
	}
	if starts > maxWrapped {
		return true
	}
	fixed, _ := re.LiteralPrefix()
	for i := range starts {
		text := strings.Join(words[i:], " ")
		mayGoOn := strings.HasPrefix(fixed, text+" ") || strings.HasPrefix(text, fixed)
		if re.MatchString(text) || expands && (mayGoOn || starts > 1) {
			return true
		}
	}
	return false
}

// plain returns a word without its quotes, unless the shell would expand some of it.
func plain(parts []syntax.WordPart) (text string, _ bool) {
	for _, part := range parts {
		switch part := part.(type) {
		case *syntax.Lit:
			text += strings.ReplaceAll(part.Value, `\`, "")
		case *syntax.SglQuoted:
			if part.Dollar {
				return "", false
			}
			text += part.Value
		case *syntax.DblQuoted:
			inner, isPlain := plain(part.Parts)
			if !isPlain {
				return "", false
			}
			text += inner
		default:
			return "", false
		}
	}
	return text, true
}

var globMarks = strings.NewReplacer(`\*\*/`, `(.*/)?`, `\*\*`, `.*`, `\*`, `[^/]*`, `\?`, `[^/]`, `\[!`, `[^`, `\[`, `[`, `\]`, `]`)

// pathCondition reads a pattern as .gitignore has them. "//" starts at the root, and "~/" at the
// home. Any other starts at the working folder, unless it is a bare name, which matches at any depth.
func pathCondition(pattern string) condition {
	return func(s shaper, shown shape) bool {
		start, rest := s.agentDir, pattern
		switch {
		case strings.HasPrefix(pattern, "//"):
			start = "/"
		case strings.HasPrefix(pattern, "~/"):
			start, rest = s.call.Rollout.Home, pattern[1:]
		case !strings.Contains(strings.TrimSuffix(pattern, "/"), "/"):
			start = ""
		}
		folder := ".*" // where it is not known, any
		if start != "" {
			folder = regexp.QuoteMeta(strings.TrimSuffix(start, "/"))
		}
		re, err := regexp.Compile(`(?s)^` + folder + globMarks.Replace(regexp.QuoteMeta(path.Join("/", rest))) + `(/.*)?$`)
		return err != nil || shown.file == "" || re.MatchString(shown.file)
	}
}
