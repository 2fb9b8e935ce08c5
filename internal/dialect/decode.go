package dialect

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
)

// notes is what reading a part of a request finds besides its messages.
type notes struct {
	// dropped names what a chat upstream is not sent, and can do without.
	dropped []string
	// droppedTools names the types of the tools among those.
	droppedTools []string
	// untranslatable names something that only a native upstream can be sent,
	// and unrelayable something that only a chat upstream can.
	untranslatable, unrelayable string
	// strangeTurn is set if the former is an item of an assistant turn. All else
	// that is untranslatable is an opaque part.
	strangeTurn bool
	// updates is set if an element of the history changes settings.
	updates bool
}

// maxDropped bounds the list of names, which is stored with each model call.
const maxDropped = 32

func withName(dropped []string, name string) []string {
	if name = clip(name); len(dropped) < maxDropped && !slices.Contains(dropped, name) {
		return append(dropped, name)
	}
	return dropped
}

// withRest adds each member of o that has a value and is not one of known.
func withRest(dropped []string, prefix string, o object, known []string) []string {
	for _, m := range o {
		if !m.Value.IsEmpty() && !slices.Contains(known, m.Key) {
			dropped = withName(dropped, prefix+m.Key)
		}
	}
	return dropped
}

func (n *notes) drop(name string) { n.dropped = withName(n.dropped, name) }

func (n *notes) dropTool(kind string) {
	n.drop("tools." + kind)
	n.droppedTools = withName(n.droppedTools, kind)
}

func (n *notes) dropRest(prefix string, o object, known ...string) {
	n.dropped = withRest(n.dropped, prefix, o, known)
}

func (n *notes) cannotTranslate(what, kind string) {
	n.untranslatable = cmp.Or(n.untranslatable, what+" "+clip(kind))
}

func (n *notes) add(other *notes) {
	for _, name := range other.dropped {
		n.drop(name)
	}
	for _, kind := range other.droppedTools {
		n.dropTool(kind)
	}
	n.untranslatable, n.unrelayable = cmp.Or(n.untranslatable, other.untranslatable), cmp.Or(n.unrelayable, other.unrelayable)
	n.strangeTurn, n.updates = n.strangeTurn || other.strangeTurn, n.updates || other.updates
}

// clip shortens a name that came from outside, for an error or a record.
func clip(name string) string {
	if len(name) <= 80 {
		return name
	}
	return fmt.Sprintf("%.80s", name)
}

// decoder checks the shape of valid JSON. It keeps the first error, and its
// methods return zero values after a mismatch, so callers check once, at the end.
// Each at is the path from the value being read, such as ".content[2]".
type decoder struct {
	notes
	err *Error
	// tools are those that an element of the history declares.
	tools *toolset
}

func (d *decoder) fail(at, format string, args ...any) {
	if d.err == nil {
		d.err = &Error{Kind: Invalid, Param: at, Message: fmt.Sprintf(format, args...)}
	}
}

// errorAt returns the error, if any, for a value that was found at root.
func (d *decoder) errorAt(root string) error {
	if d.err == nil {
		return nil
	}
	return invalid(root+d.err.Param, d.err.Message)
}

func (d *decoder) expect(ok bool, v value, at, want string) {
	switch {
	case ok:
	case v == nil:
		d.fail(at, "is required, and must be %s", want)
	default:
		d.fail(at, "must be %s", want)
	}
}

func (d *decoder) object(v value, at string) object {
	d.expect(v.IsObject(), v, at, "an object")
	return v.Object()
}

// list returns the elements of an array that may be absent.
func (d *decoder) list(v value, at string) []value {
	d.expect(v.IsNull() || v.IsArray(), v, at, "an array")
	return v.List()
}

// text returns a member that must be a string.
func (d *decoder) text(o object, at, key string) string {
	v := o.Get(key)
	if !v.IsString() {
		d.expect(false, v, at+"."+key, "a string")
	}
	return v.Text()
}

// optionalText returns a member that must be a string, null or absent.
func (d *decoder) optionalText(o object, at, key string) string {
	if o.Get(key).IsNull() {
		return ""
	}
	return d.text(o, at, key)
}

func index(at string, i int) string { return at + "[" + strconv.Itoa(i) + "]" }
