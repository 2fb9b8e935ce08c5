package viewer

import (
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/internal/search"
)

// maxSpellings bounds what the page highlights. A query such as a* has very many.
const maxSpellings = 500

// found says where a query's phrases are in a rollout, and how they are spelt there.
type found struct {
	Nodes     []int    `json:"nodes"`
	Calls     []string `json:"calls"`
	Spellings []string `json:"spellings"`
	// Summary is what [search.InSummary] says.
	Summary string `json:"summary"`
}

func (v *Viewer) find(c echo.Context) error {
	t, err := v.store.Trace(c.QueryParam("id"))
	if err != nil {
		return err
	}
	query := strings.TrimSpace(c.QueryParam("q"))
	phrases := search.Parse(query)
	f := found{Summary: search.InSummary(query, t.Summary)}
	spellings := map[string]bool{}
	if whole := map[string]string{"task": t.TaskID, "ending": t.Reason}[f.Summary]; whole != "" {
		spellings[whole] = true
	}
	for _, text := range search.Texts(t.Nodes, t.ToolCalls, t.ModelCalls, t.Receipts, t.Files) {
		var here []string
		for _, phrase := range phrases {
			here = append(here, phrase.In(text.Text)...)
		}
		if here == nil {
			continue
		}
		for _, spelling := range here {
			if len(spellings) < maxSpellings {
				spellings[spelling] = true
			}
		}
		switch {
		case text.Call != "":
			f.Calls = append(f.Calls, text.Call)
		case text.Node != nil:
			f.Nodes = append(f.Nodes, *text.Node)
		default:
			f.Summary = "ending" // which is where the page shows what has no place
		}
	}
	f.Spellings = slices.Collect(maps.Keys(spellings))
	return c.JSON(http.StatusOK, f)
}
