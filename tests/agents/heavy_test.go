//go:build installed && heavy

package agents

import (
	"maps"
	"slices"
)

func init() { everyAgent = slices.Sorted(maps.Keys(realAgents)) }
