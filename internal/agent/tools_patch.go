package agent

import (
	"cmp"
	"strings"
)

// readPatch reads the format of apply_patch. It takes whatever looks like a change, also
// from a patch that is not whole, since agents differ in what they forgive.
func readPatch(patch string) []Write {
	var p patchReader
	for line := range strings.Lines(patch) {
		p.read(strings.TrimRight(line, "\r\n"))
	}
	p.finishFile()
	return p.writes
}

type patchReader struct {
	writes []Write
	// file is the one whose lines are being read, if its Kind is set.
	file           Write
	added, removed strings.Builder
}

func (p *patchReader) read(line string) {
	header, name, _ := strings.Cut(strings.TrimSpace(line), ":")
	name = strings.TrimSpace(name)
	switch {
	case header == "*** Add File":
		p.startFile(name, wholeFile)
	case header == "*** Update File":
		p.startFile(name, partOfOne)
	case header == "*** Delete File":
		p.startFile(name, deletion)
	case p.file.Kind == "":
	case header == "*** Move to":
		p.writes = append(p.writes, Write{Path: p.file.Path, Kind: deletion})
		p.file.Path = name
	default:
		p.readChange(line)
	}
}

func (p *patchReader) readChange(line string) {
	if rest, isNew := strings.CutPrefix(line, "+"); isNew {
		p.added.WriteString(rest + "\n")
	}
	if rest, isOld := strings.CutPrefix(line, "-"); isOld {
		p.removed.WriteString(rest + "\n")
	}
}

func (p *patchReader) startFile(name, kind string) {
	p.finishFile()
	p.file = Write{Path: name, Kind: kind}
}

func (p *patchReader) finishFile() {
	if p.file.Kind != "" {
		p.file.Text, p.file.Old = p.added.String(), p.removed.String()
		p.writes = append(p.writes, p.file)
	}
	p.file = Write{}
	p.added.Reset()
	p.removed.Reset()
}

// patchOperation reads a call to the Responses API's own apply_patch, which is about one file.
func patchOperation(args map[string]any) []Write {
	var writes []Write
	nested, _ := args["operation"].(map[string]any)
	for _, operation := range []map[string]any{args, nested} {
		file, given := text(operation, "path")
		if !given {
			continue
		}
		kind, _ := text(operation, "type")
		diff, _ := text(operation, "diff")
		var p patchReader
		p.startFile(file, cmp.Or(map[string]string{"create_file": wholeFile, "delete_file": deletion}[kind], partOfOne))
		for line := range strings.Lines(diff) {
			p.readChange(strings.TrimRight(line, "\r\n"))
		}
		p.finishFile()
		writes = append(writes, p.writes...)
	}
	return writes
}
