package files

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/bmatcuk/doublestar/v4"
)

// A file's name is any bytes, and JSON holds only UTF-8. So a byte that is no part
// of a character is spelt as the private-use character escapeBase plus that byte.
const escapeBase = 0xF700

func isEscape(r rune) bool { return r >= escapeBase+0x80 && r <= escapeBase+0xFF }

// Spell returns a name as a trace has it. [Unspell] gives it back.
func Spell(name string) string {
	if utf8.ValidString(name) && !strings.ContainsFunc(name, isEscape) {
		return name
	}
	var b strings.Builder
	for name != "" {
		r, size := utf8.DecodeRuneInString(name)
		if isEscape(r) || r == utf8.RuneError && size == 1 {
			r, size = escapeBase+rune(name[0]), 1
		}
		b.WriteRune(r)
		name = name[size:]
	}
	return b.String()
}

// Unspell is the reverse of [Spell].
func Unspell(spelt string) string {
	var b strings.Builder
	for _, r := range spelt {
		if isEscape(r) {
			b.WriteByte(byte(r - escapeBase))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}

// outside lists the tracked folders that are not the workspace.
var outside = []string{Home, Temp, "/var/tmp"}

// CleanGlob returns a glob in the form that [Match] takes, or says why it can match nothing.
func CleanGlob(glob string) (string, error) {
	clean := path.Clean(glob)
	if rest, ok := strings.CutPrefix(clean, "~/"); ok {
		clean = Home + "/" + rest
	}
	isBelow := func(folder string) bool { return strings.HasPrefix(clean+"/", folder+"/") }
	switch {
	case strings.TrimSpace(glob) == "" || !doublestar.ValidatePattern(clean):
		return "", fmt.Errorf("%q is not a glob; write one like 'tests/**/*.py'", glob)
	case clean == ".":
		return "**", nil
	case strings.HasPrefix(clean+"/", "../"), path.IsAbs(clean) && !slices.ContainsFunc(outside, isBelow):
		return "", fmt.Errorf("%q is not tracked; write a path from the workspace, such as 'tests/**', or one in ~/ or /tmp", glob)
	}
	return clean, nil
}

// Match reports whether a glob matches a path, or a folder above it. A relative glob matches only in the workspace.
func Match(glob, name string) bool {
	if path.IsAbs(glob) != path.IsAbs(name) {
		return false
	}
	return doublestar.MatchUnvalidated(glob, name) || doublestar.MatchUnvalidated(glob+"/**", name)
}

// MatchAny is [Match] for several globs.
func MatchAny(globs []string, name string) bool {
	return slices.ContainsFunc(globs, func(glob string) bool { return Match(glob, name) })
}
