package viewer

import (
	"bytes"
	"net/http"
	"slices"
	"unicode/utf8"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

const (
	// maxEdits is how many of a call's files the page gets, and maxDiffed the most bytes of each.
	maxEdits  = 200
	maxDiffed = 1 << 20
)

// edit is what a call did to one path.
type edit struct {
	trace.FileEdit
	// Undiffed says why the page cannot ask for the contents, if it cannot.
	Undiffed string `json:"undiffed,omitempty"`
}

// callEdits holds the edits behind a call's changes. Together is from [files.Together].
type callEdits struct {
	Files    []edit `json:"files,omitempty"`
	Together int    `json:"together,omitempty"`
}

func editsByCall(t *trace.Trace) map[string]callEdits {
	steps := map[string][]trace.FileStep{}
	for _, step := range t.Files {
		if step.Kind == files.Setup || step.Kind == files.Undo {
			continue
		}
		for _, call := range step.Calls {
			steps[call] = append(steps[call], step)
		}
	}
	stored, together := files.Stored(t.Files), files.Together(t.Files)
	edits := map[string]callEdits{}
	for call, steps := range steps {
		own := callEdits{Together: together[call]}
		net := files.Net(steps)
		for _, e := range net[:min(len(net), maxEdits)] {
			lacks := func(f trace.File) bool { return files.Type(f) == files.Regular && !stored[f.Hash] }
			shown := edit{FileEdit: e}
			if slices.ContainsFunc([]trace.File{e.Before, e.After}, lacks) {
				shown.Undiffed = "Its contents were not kept."
			} else if max(e.Before.Size, e.After.Size) > maxDiffed {
				shown.Undiffed = "It is too large to show. `interpose diff` prints it."
			}
			own.Files = append(own.Files, shown)
		}
		edits[call] = own
	}
	return edits
}

// contents answers with the text of a tracked file, or with null if it is not text.
func (v *Viewer) contents(c echo.Context) error {
	data, err := v.store.Contents(c.QueryParam("hash"))
	if err != nil {
		return err
	}
	if !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
		return c.JSON(http.StatusOK, nil)
	}
	return c.JSON(http.StatusOK, string(data))
}
