package viewer

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/trace"
)

// rowOutline is a training row without its ids.
type rowOutline struct {
	Row int `json:"row"`
	// LeftOut marks one that the default export does not have. Those come last.
	LeftOut     bool         `json:"left_out"`
	Branch      trace.Branch `json:"branch"`
	Length      int          `json:"length"`
	Turns       []turnSpan   `json:"turns"`
	SplitReason string       `json:"split_reason"`
	Split       *split       `json:"split"`
}

// turnSpan says that a node sampled the ids from Start up to End.
type turnSpan struct {
	Node  int `json:"node"`
	Start int `json:"start"`
	End   int `json:"end"`
}

// split is the first place At which a row's ids are not those of the earlier
// Row that it grew from, with the ids up to there and each side's from there.
type split struct {
	Row    int     `json:"row"`
	At     int     `json:"at"`
	Shared []int32 `json:"shared"`
	Before []int32 `json:"before"`
	After  []int32 `json:"after"`
}

// splitContext is the number of ids shown on each side of a split.
const splitContext = 10

// tokens answers with the outline of every row, and one row whole: the one asked
// for, else the one that trains on the node asked for, else the first.
func (v *Viewer) tokens(c echo.Context) error {
	t, err := v.store.Trace(c.QueryParam("id"))
	if err != nil {
		return err
	}
	rows, exported := allRows(t)
	if len(rows) == 0 {
		return c.JSON(http.StatusOK, struct{}{})
	}
	shown, err := strconv.Atoi(c.QueryParam("row"))
	if err != nil {
		node, _ := strconv.Atoi(c.QueryParam("node"))
		shown = slices.IndexFunc(rows, func(row trace.Row) bool { return slices.Contains(row.Nodes, node) })
	}
	row := rows[max(0, min(shown, len(rows)-1))]
	texts := map[int][]string{}
	for _, node := range row.Nodes {
		texts[node] = t.Nodes[node].Tokens.Texts
	}
	return c.JSON(http.StatusOK, echo.Map{"rows": outline(t, rows, exported), "shown": row, "texts": texts, "vocabulary": vocabulary(t, row.Model)})
}

// allRows returns the rows of the default export as it numbers them, and then those that only --all-branches has.
func allRows(t *trace.Trace) (rows []trace.Row, exported int) {
	add := func(row trace.Row) {
		row.Row = len(rows)
		row.Experts, row.KeptSets, row.Images = nil, nil, nil // the page does not show them, and they are nearly all of a row
		rows = append(rows, row)
	}
	for row := range t.EachRow(trace.RowOptions{ReuseMemory: true}) {
		add(row)
	}
	exported = len(rows)
	if !slices.ContainsFunc(t.Nodes, func(n trace.Node) bool { return isLeftOut(n.Branch) }) {
		return rows, exported
	}
	for row := range t.EachRow(trace.RowOptions{AllBranches: true, ReuseMemory: true}) {
		if isLeftOut(row.Branch) {
			add(row)
		}
	}
	return rows, exported
}

func isLeftOut(branch trace.Branch) bool { return branch == trace.Side || branch == trace.Abandoned }

// vocabulary returns the text of each id that this model sampled, where its engine gave that. It leaves out the parts
// of a character: an engine gives the whole character to the last of them, so that id's text varies.
func vocabulary(t *trace.Trace, model string) map[int32]string {
	texts := map[int32]string{}
	for _, call := range t.ModelCalls {
		if call.Node == nil || cmp.Or(call.NamedModel, call.Model) != model {
			continue
		}
		if tokens := t.Nodes[*call.Node].Tokens; tokens != nil && len(tokens.Texts) == len(tokens.Completion) {
			for i, id := range tokens.Completion {
				if tokens.Texts[i] != "" && (i == 0 || tokens.Texts[i-1] != "") {
					texts[id] = tokens.Texts[i]
				}
			}
		}
	}
	return texts
}

func outline(t *trace.Trace, rows []trace.Row, exported int) []rowOutline {
	outlines := make([]rowOutline, len(rows))
	rowOf := map[int]int{}
	for i, row := range rows {
		o := rowOutline{Row: i, LeftOut: i >= exported, Branch: row.Branch, Length: len(row.TokenIDs), SplitReason: row.SplitReason}
		for _, node := range row.Nodes {
			tokens := t.Nodes[node].Tokens
			start := tokens.Shared + len(tokens.Prompt)
			o.Turns = append(o.Turns, turnSpan{node, start, start + len(tokens.Completion)})
			rowOf[node] = i
		}
		for at := t.Nodes[row.Nodes[0]].Parent; at != nil && o.Split == nil; at = t.Nodes[*at].Parent {
			if earlier, ok := rowOf[*at]; ok {
				o.Split = findSplit(rows[earlier], row)
			}
		}
		outlines[i] = o
	}
	return outlines
}

func findSplit(earlier, row trace.Row) *split {
	before, after := earlier.TokenIDs, row.TokenIDs
	at := 0
	for at < min(len(before), len(after)) && before[at] == after[at] {
		at++
	}
	from := func(ids []int32) []int32 { return ids[at:min(len(ids), at+splitContext)] }
	return &split{earlier.Row, at, after[max(0, at-splitContext):at], from(before), from(after)}
}
