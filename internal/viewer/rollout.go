package viewer

import (
	"encoding/json"
	"fmt"
	"hash/fnv"
	"net/http"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/trace"
)

// page is a trace as the page wants it: without token ids or the setup's files, and with each list
// of tools once, since those are most of a long rollout's JSON.
type page struct {
	Trace    *trace.Trace      `json:"trace"`
	Toolsets []json.RawMessage `json:"toolsets"`
	// ToolsetOf has, for each model call, its index in Toolsets or -1.
	ToolsetOf []int `json:"toolset_of"`
	// Delivered is [trace.Trace.Replies].
	Delivered []int `json:"delivered"`
	HasTokens bool  `json:"has_tokens"`
	// Superseded is the trace's, which its JSON lacks.
	Superseded bool `json:"superseded"`
	// Credits is [trace.Trace.Credits], and Edits is by the ID of a call.
	Credits  map[int]trace.Credit `json:"credits"`
	Edits    map[string]callEdits `json:"edits"`
	ForkHint string               `json:"fork_hint"`
	Revision string               `json:"revision"`
}

// rollout answers with a page, or with {} if its revision is the known one.
func (v *Viewer) rollout(c echo.Context) error {
	id, err := v.store.Resolve(c.QueryParam("id"))
	if err != nil {
		return err
	}
	known := c.QueryParam("known")
	// Only its scores can change once a rollout is sealed, so it need not be read.
	if summary, err := v.store.Summary(id); err == nil && summary.Sealed && checksum(summary) == known {
		return c.JSON(http.StatusOK, struct{}{})
	}
	t, err := v.store.Trace(id)
	if err != nil {
		return err
	}
	p := v.newPage(t)
	if p.Revision == known {
		return c.JSON(http.StatusOK, struct{}{})
	}
	return c.JSON(http.StatusOK, p)
}

func checksum(v any) string {
	h := fnv.New64a()
	_ = json.NewEncoder(h).Encode(v) // it was read from JSON
	return fmt.Sprintf("%x", h.Sum64())
}

// newPage takes t over.
func (v *Viewer) newPage(t *trace.Trace) page {
	p := page{Trace: t, Toolsets: []json.RawMessage{}, ToolsetOf: []int{}, Delivered: append([]int{}, t.Replies()...)}
	p.Credits, p.Edits, p.ForkHint = t.Credits(), editsByCall(t), v.forkHint(t)
	p.Superseded, t.Files = t.Superseded, nil
	for i, n := range t.Nodes {
		p.HasTokens = p.HasTokens || n.Tokens != nil
		t.Nodes[i].Tokens = nil
	}
	seen := map[string]int{"": -1, "null": -1}
	for i, call := range t.ModelCalls {
		at, ok := seen[string(call.Tools)]
		if !ok {
			at, p.Toolsets = len(p.Toolsets), append(p.Toolsets, call.Tools)
			seen[string(call.Tools)] = at
		}
		p.ToolsetOf, t.ModelCalls[i].Tools = append(p.ToolsetOf, at), nil
	}
	if t.Sealed {
		p.Revision = checksum(t.Summary)
	} else {
		p.Revision = checksum(p)
	}
	return p
}
