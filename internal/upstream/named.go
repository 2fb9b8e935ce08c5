package upstream

import "strings"

// KeyVariable names the variable that holds a named model's API key.
func KeyVariable(name string) string {
	return "INTERPOSE_MODEL_" + strings.ToUpper(strings.NewReplacer("-", "_", ".", "_").Replace(name)) + "_KEY"
}

// cureFor rewrites a cure, which names the default model's settings, for a named model.
func cureFor(name, cure string) string {
	if name == "" {
		return cure
	}
	table := "models." + name + "."
	return strings.NewReplacer("INTERPOSE_MODEL_KEY", KeyVariable(name), "--model-", table, "--model", table+"name", "--finish-", table+"finish-").Replace(cure)
}
