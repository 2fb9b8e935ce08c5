package trace

import "slices"

// versionSpans returns nil unless one of a row's turns has several versions.
func versionSpans(turns []*turn) (spans []VersionSpan) {
	if !slices.ContainsFunc(turns, func(t *turn) bool { return t.trains() && t.VersionSpans != nil }) {
		return nil
	}
	for _, t := range turns {
		if !t.trains() {
			continue
		}
		if t.VersionSpans == nil {
			spans = append(spans, VersionSpan{t.promptEnd(), t.end(), t.call.ModelVersion})
		}
		for _, span := range t.VersionSpans {
			spans = append(spans, VersionSpan{t.promptEnd() + span.Start, t.promptEnd() + span.End, span.Version})
		}
	}
	return spans
}

// keptSets returns nil unless each turn that a row trains on has them.
func keptSets(turns []*turn) [][]int32 {
	if slices.ContainsFunc(turns, func(t *turn) bool { return t.trains() && len(t.KeptSets) != len(t.Completion) }) {
		return nil
	}
	sets := slices.Repeat([][]int32{{}}, turns[len(turns)-1].end())
	for _, t := range turns {
		if t.trains() {
			copy(sets[t.promptEnd():], t.KeptSets)
		}
	}
	return sets
}

// imagesBefore returns the pictures in the prompt of a sampled node.
func (t *Trace) imagesBefore(node int) (urls []string) {
	for at := t.Nodes[node].Parent; at != nil; at = t.Nodes[*at].Parent {
		for _, part := range slices.Backward(t.Nodes[*at].Message.Content) {
			if part.ImageURL != "" {
				urls = append(urls, part.ImageURL)
			}
		}
	}
	slices.Reverse(urls)
	return urls
}
