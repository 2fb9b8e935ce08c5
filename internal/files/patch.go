package files

import (
	"bytes"
	"compress/zlib"
	"crypto/sha1" //nolint:gosec // git names contents by it
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"github.com/interpose/interpose/trace"
)

// Patch writes what the agent of a tracked rollout did to its workspace in so many turns, as a patch that git
// applies. It returns the paths that are left out because their contents were not kept. Like git, it
// knows nothing of .git, of empty folders, or of permissions other than that to execute.
func Patch(w io.Writer, steps []trace.FileStep, turns int, read func(hash string) ([]byte, error)) (lacking []string, err error) {
	stored := Stored(steps)
	steps = slices.DeleteFunc(slices.Clone(steps), func(s trace.FileStep) bool { return s.Kind == Setup || s.Turn > turns })
	for _, edit := range Net(steps) {
		before, after := blobOf(edit.Before), blobOf(edit.After)
		unchanged := before.mode == after.mode && edit.Before.Hash == edit.After.Hash && edit.Before.Target == edit.After.Target
		if path.IsAbs(edit.Path) || slices.Contains(strings.Split(edit.Path, "/"), ".git") || unchanged && !Unread(edit.After) {
			continue
		}
		lacks := func(f trace.File) bool { return Type(f) == Regular && !stored[f.Hash] }
		if lacks(edit.Before) || lacks(edit.After) {
			lacking = append(lacking, edit.Path)
			continue
		}
		for side, file := range map[*blob]trace.File{&before: edit.Before, &after: edit.After} {
			if Type(file) != Regular {
				continue
			}
			if side.data, err = read(file.Hash); err != nil {
				return lacking, err
			}
		}
		text := patchOf(Unspell(edit.Path), before, after)
		if _, err := io.WriteString(w, text); err != nil {
			return lacking, err
		}
	}
	return lacking, nil
}

// blob is a file as git knows it. The mode is 0 if git would have nothing there.
type blob struct {
	mode uint32
	data []byte
}

func blobOf(f trace.File) blob {
	switch {
	case Type(f) == Symlink:
		return blob{Symlink, []byte(Unspell(f.Target))}
	case Type(f) != Regular:
		return blob{}
	case f.Mode&0o100 != 0:
		return blob{mode: Regular | 0o755}
	}
	return blob{mode: Regular | 0o644}
}

func (b blob) id() []byte {
	if b.mode == 0 {
		return make([]byte, sha1.Size)
	}
	sum := sha1.New() //nolint:gosec // as above
	fmt.Fprintf(sum, "blob %d\x00", len(b.data))
	sum.Write(b.data)
	return sum.Sum(nil)
}

// isText is false also for what could steer the terminal that a patch is printed in.
func (b blob) isText() bool {
	steers := func(r rune) bool {
		return r < ' ' && !strings.ContainsRune("\t\n\r\f", r) || r >= 0x7f && r < 0xa0 || r == '\uFFFD'
	}
	return !bytes.ContainsFunc(b.data, steers)
}

func patchOf(name string, before, after blob) string {
	if before.mode != 0 && after.mode != 0 && (before.mode == Symlink) != (after.mode == Symlink) {
		return patchOf(name, before, blob{}) + patchOf(name, blob{}, after)
	}
	var b strings.Builder
	from, to := quote("a/"+name), quote("b/"+name)
	fmt.Fprintf(&b, "diff --git %s %s\n", from, to)
	mode := ""
	switch {
	case before.mode == 0:
		fmt.Fprintf(&b, "new file mode %o\n", after.mode)
		from = "/dev/null"
	case after.mode == 0:
		fmt.Fprintf(&b, "deleted file mode %o\n", before.mode)
		to = "/dev/null"
	case before.mode != after.mode:
		fmt.Fprintf(&b, "old mode %o\nnew mode %o\n", before.mode, after.mode)
	default:
		mode = fmt.Sprintf(" %o", after.mode)
	}
	if bytes.Equal(before.id(), after.id()) {
		return b.String()
	}
	fmt.Fprintf(&b, "index %x..%x%s\n", before.id(), after.id(), mode)
	if before.isText() && after.isText() {
		b.WriteString(udiff.Unified(from, to, string(before.data), string(after.data)))
	} else {
		b.WriteString("GIT binary patch\n" + literal(after.data) + literal(before.data))
	}
	return b.String()
}

// quote writes a name as git does, and also quotes one with a space.
func quote(name string) string {
	var b strings.Builder
	for _, c := range []byte(name) {
		switch {
		case c == '"' || c == '\\':
			b.Write([]byte{'\\', c})
		case c < ' ' || c > '~':
			fmt.Fprintf(&b, `\%03o`, c)
		default:
			b.WriteByte(c)
		}
	}
	if b.String() == name && !strings.Contains(name, " ") {
		return name
	}
	return `"` + b.String() + `"`
}

// literal returns one half of a binary patch: the compressed data in base 85, in lines that each start with their length.
func literal(data []byte) string {
	const digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
	const lengths = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	var packed bytes.Buffer
	packer := zlib.NewWriter(&packed)
	_, _ = packer.Write(data) // a buffer takes all
	packer.Close()

	var b strings.Builder
	fmt.Fprintf(&b, "literal %d\n", len(data))
	for line := range slices.Chunk(packed.Bytes(), len(lengths)) {
		b.WriteByte(lengths[len(line)-1])
		for group := range slices.Chunk(line, 4) {
			var value uint32
			for i, c := range group {
				value |= uint32(c) << (24 - 8*i)
			}
			var written [5]byte
			for i := range slices.Backward(written[:]) {
				written[i], value = digits[value%85], value/85
			}
			b.Write(written[:])
		}
		b.WriteByte('\n')
	}
	return b.String() + "\n"
}
