package trace

import (
	"cmp"
	"iter"
	"maps"
	"slices"
)

// Row is one token sequence to train on. For each token whose LossMask is 1,
// the ids before it are exactly those that the engine conditioned on, its
// logprob is the engine's, and no other row trains on it.
type Row struct {
	RolloutID string `json:"rollout_id"`
	Group     string `json:"group"`
	// Row counts the rollout's rows from 0, and Rows is their number.
	Row    int      `json:"row"`
	Rows   int      `json:"rows"`
	Branch Branch   `json:"branch"`
	Status Status   `json:"status"`
	Reward *float64 `json:"reward"`
	// TokenIDs, LossMask and Logprobs are equally long. Under mask 0 the logprob is 0.
	TokenIDs []int32   `json:"token_ids"`
	LossMask []int8    `json:"loss_mask"`
	Logprobs []float64 `json:"logprobs"`
	// Nodes and ModelVersions have an entry for each turn that the row trains on.
	Nodes         []int    `json:"nodes"`
	ModelVersions []string `json:"model_versions"`
	// SplitReason says why the row's first turn is not in an earlier row, and is
	// empty for a rollout's first. It is one of new_conversation, fork,
	// prompt_changed, reply_cut and reply_changed. If splicing was on and was
	// not done, ": " and the reason for that follow.
	SplitReason string `json:"split_reason"`
	// TurnRewards has, for each of Nodes, the sum of the rewards that were given to that turn.
	TurnRewards []float64 `json:"turn_rewards"`
	// Agent and Model are those of the row's first turn. Agent is empty unless the harness named one.
	// Reward is that agent's, if it has its own.
	Agent string `json:"agent"`
	Model string `json:"model"`
	// TaskID, Run and Scores are the rollout's. Its rows share the map.
	TaskID string             `json:"task_id"`
	Run    string             `json:"run"`
	Scores map[string]float64 `json:"scores"`
	// Experts is set if the engine reported its routing for the whole row.
	Experts *Experts `json:"routed_experts,omitempty"`
	// VersionSpans is set only if one of the row's replies has several versions. It then
	// covers all trained tokens, and ModelVersions has the first version of each reply.
	VersionSpans []VersionSpan `json:"version_spans,omitempty"`
	// KeptSets is as long as TokenIDs, with an empty set under mask 0. It is set if the
	// engine gave them for the whole row.
	KeptSets [][]int32 `json:"kept_sets,omitempty"`
	// Images has the URL of each picture that TokenIDs has placeholders for, in order.
	Images []string `json:"images,omitempty"`
}

// RowOptions chooses among the rows of a trace.
type RowOptions struct {
	// AllBranches includes the Side and Abandoned branches.
	AllBranches bool
	// OnlyOutlines leaves out TokenIDs, LossMask, Logprobs, Experts, KeptSets and Images,
	// which are nearly all of a row.
	OnlyOutlines bool
	// ReuseMemory lets [Trace.EachRow] write a row's Experts over those of the row before.
	ReuseMemory bool
}

// Rows returns the training rows of a labelled trace, in the order of their
// first turns. A turn joins the row of the turn before it if both are on one
// branch and its prompt starts with all of that row. A turn without Tokens is
// trained on in no row; its model call says why.
func (t *Trace) Rows(opts RowOptions) []Row {
	opts.ReuseMemory = false
	return slices.Collect(t.EachRow(opts))
}

// EachRow yields the rows of [Trace.Rows], and builds each only when it is due. Rows repeat
// their context, so together they can be a hundred times the size of the trace.
func (t *Trace) EachRow(opts RowOptions) iter.Seq[Row] {
	return func(yield func(Row) bool) {
		if t.Superseded {
			return
		}
		rows, members := withoutMasked(t.outlines(opts))
		scores := map[string]float64{}
		maps.Copy(scores, t.Scores)
		var spare []byte
		if opts.ReuseMemory && !opts.OnlyOutlines {
			spare = make([]byte, 0, largestRouting(members))
		}
		for i, row := range rows {
			row.Rows, row.TaskID, row.Run, row.Scores = len(rows), t.TaskID, t.Run, scores
			row.Agent, row.Model = t.Nodes[members[i][0].node].Agent, cmp.Or(members[i][0].call.NamedModel, members[i][0].call.Model)
			row.Reward = t.RewardOf(row.Agent)
			for _, turn := range members[i] {
				if !turn.trains() {
					continue
				}
				row.TurnRewards = append(row.TurnRewards, turn.credit.Reward)
				row.Nodes = append(row.Nodes, turn.node)
				row.ModelVersions = append(row.ModelVersions, turn.call.ModelVersion)
			}
			row.VersionSpans = versionSpans(members[i])
			if !opts.OnlyOutlines {
				row.fill(members[i], spare)
				row.KeptSets, row.Images = keptSets(members[i]), t.imagesBefore(members[i][len(members[i])-1].node)
			}
			if !yield(row) {
				return
			}
		}
	}
}

// largestRouting returns the most bytes that the Experts of one of these rows take.
func largestRouting(rows [][]*turn) (most int) {
	for _, turns := range rows {
		_, size := turns[len(turns)-1].routing()
		most = max(most, size)
	}
	return most
}

// outlines returns the rows without what comes from their turns, and the turns of each.
func (t *Trace) outlines(opts RowOptions) (rows []Row, members [][]*turn) {
	for _, next := range t.turns() {
		branch := t.Nodes[next.node].Branch
		if !opts.AllBranches && (branch == Side || branch == Abandoned) {
			continue
		}
		reason := next.splitReason()
		if before := next.before; reason == "" {
			if before.endsRow && rows[before.row].Branch == branch && t.canShareRow(before, next) {
				before.endsRow, next.endsRow, next.row = false, true, before.row
				members[next.row] = append(members[next.row], next)
				continue
			}
			reason = "fork"
		}
		if len(rows) == 0 {
			reason = ""
		}
		next.endsRow, next.row = true, len(rows)
		members = append(members, []*turn{next})
		rows = append(rows, Row{
			RolloutID: t.ID, Group: t.Group, Row: len(rows), Branch: branch,
			Status: t.Status, SplitReason: reason,
		})
	}
	return rows, members
}

// withoutMasked leaves out each row that has only masked turns.
func withoutMasked(all []Row, turns [][]*turn) (rows []Row, members [][]*turn) {
	for i, row := range all {
		if !slices.ContainsFunc(turns[i], (*turn).trains) {
			continue
		}
		row.Row = len(rows)
		if row.Row == 0 {
			row.SplitReason = ""
		}
		rows, members = append(rows, row), append(members, turns[i])
	}
	return rows, members
}

func (r *Row) fill(turns []*turn, spare []byte) {
	last := turns[len(turns)-1]
	r.TokenIDs, r.Experts = last.ids(0, last.end()), last.experts(spare)
	r.LossMask, r.Logprobs = make([]int8, last.end()), make([]float64, last.end())
	for _, turn := range turns {
		if !turn.trains() {
			continue
		}
		for i, logprob := range turn.Logprobs {
			r.LossMask[turn.promptEnd()+i], r.Logprobs[turn.promptEnd()+i] = 1, logprob
		}
	}
}

// turn is a sampled node whose whole token sequence is known.
type turn struct {
	*Tokens
	node   int
	call   ModelCall
	credit Credit
	before *turn // the nearest ancestor that has Tokens

	row     int
	endsRow bool
}

// turns leaves out each node whose Tokens do not add up, and all that builds on them.
func (t *Trace) turns() []*turn {
	calls := make(map[int]ModelCall, len(t.ModelCalls))
	for _, call := range t.ModelCalls {
		if call.Node != nil {
			calls[*call.Node] = call
		}
	}
	credits := t.Credits()
	var turns []*turn
	nearest := make([]*turn, len(t.Nodes))
	for id, n := range t.Nodes {
		if n.Parent != nil {
			nearest[id] = nearest[*n.Parent]
		}
		if n.Tokens == nil {
			continue
		}
		next := &turn{Tokens: n.Tokens, node: id, call: calls[id], credit: credits[id], before: nearest[id]}
		nearest[id] = nil
		if next.Shared < 0 || next.Shared > next.before.end() {
			continue
		}
		nearest[id] = next
		if n.Sampled && len(next.Completion) > 0 && len(next.Logprobs) == len(next.Completion) {
			turns = append(turns, next)
		}
	}
	return turns
}

func (t *turn) trains() bool { return t.credit.Mask == "" }

func (t *turn) promptEnd() int { return t.Shared + len(t.Prompt) }

func (t *turn) end() int {
	if t == nil {
		return 0
	}
	return t.promptEnd() + len(t.Completion)
}

// ids returns the positions from..to of the turn's prompt and completion.
func (t *turn) ids(from, to int) []int32 {
	ids := make([]int32, to-from)
	take := func(part []int32, start int) {
		if first := max(from, start); first < to {
			copy(ids[first-from:to-from], part[first-start:])
			to = first
		}
	}
	for ; to > from; t = t.before {
		take(t.Completion, t.promptEnd())
		take(t.Prompt, t.Shared)
	}
	return ids
}

// experts returns the routing of the turn's whole sequence, or nil if any is missing.
// It uses the memory of spare if that has room.
func (t *turn) experts(spare []byte) *Experts {
	parts, size := t.routing()
	if size < 0 {
		return nil
	}
	data := slices.Grow(spare[:0], size)
	for _, part := range slices.Backward(parts) {
		data = append(data, part...)
	}
	return &Experts{Shape: t.Experts.Shape, Data: data}
}

// routing returns the parts of what experts returns, the last first, and their size. That is -1 if any is missing.
func (t *turn) routing() (parts [][]byte, size int) {
	if t.Experts == nil {
		return nil, -1
	}
	shape, entry := t.Experts.Shape, t.Experts.entrySize()
	for to := t.end() - 1; to > 0; t = t.before {
		if t == nil || t.Experts == nil {
			return nil, -1
		}
		e := t.Experts
		if !slices.Equal(e.Shape, shape) || entry <= 0 || e.Start < 0 || len(e.Data)/entry < to-e.Start {
			return nil, -1
		}
		if e.Start < to {
			part := e.Data[:(to-e.Start)*entry]
			parts, size, to = append(parts, part), size+len(part), e.Start
		}
	}
	return parts, size
}

// splitReason is empty if the turn's prompt starts with the whole sequence of
// the turn before it.
func (t *turn) splitReason() string {
	if t.before == nil {
		return "new_conversation"
	}
	equal := t.Shared
	for i, id := range t.before.ids(t.Shared, min(t.before.end(), t.promptEnd())) {
		if id != t.Prompt[i] {
			break
		}
		equal++
	}
	var reason string
	switch {
	case equal == t.before.end():
		return ""
	case equal < t.before.promptEnd():
		reason = "prompt_changed"
	case t.before.call.FinishReason == "length":
		reason = "reply_cut"
	default:
		reason = "reply_changed"
	}
	if t.Unspliced != "" {
		reason += ": " + t.Unspliced
	}
	return reason
}
