package dialect

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// builtIn is a tool of the Responses API that runs at the harness, and is declared
// by its type alone. A chat model is offered a function of that name, whose
// arguments are the members of the call's body.
type builtIn struct {
	description string
	parameters  value
	// member is where the item of a call has its body.
	member string
	// body returns a valid one, which holds nothing that an interceptor could not read
	// in the arguments. For bad arguments it is one that fails, and does nothing else.
	body func(arguments object) value
	// result reads the item that answers a call.
	result func(item object) (text string, isError bool)
}

// builtIns has each by its type. Its calls have the type TYPE_call, and its results TYPE_call_output.
var builtIns = map[string]builtIn{
	"shell": {
		description: "Run shell commands, one after another, and return their output.",
		parameters: value(`{"type":"object","properties":{"commands":{"type":"array","items":{"type":"string"},"description":"Each is a line of shell."},` +
			`"timeout_ms":{"type":"integer"},"max_output_length":{"type":"integer"}},"required":["commands"]}`),
		member: "action", body: shellAction, result: shellResult,
	},
	"local_shell": {
		description: "Run a program, and return its output.",
		parameters: value(`{"type":"object","properties":{"command":{"type":"array","items":{"type":"string"},` +
			`"description":"The program and its arguments, such as [\"bash\", \"-c\", \"ls | wc\"]."},"working_directory":{"type":"string"},` +
			`"env":{"type":"object","additionalProperties":{"type":"string"}},"timeout_ms":{"type":"integer"}},"required":["command"]}`),
		member: "action", body: localShellAction,
		result: func(item object) (string, bool) { return item.Get("output").Text(), false },
	},
	"apply_patch": {
		description: "Create, change or delete one file.",
		parameters: value(`{"type":"object","properties":{"type":{"type":"string","enum":["create_file","update_file","delete_file"]},"path":{"type":"string"},` +
			`"diff":{"type":"string","description":"For create_file: each line of the file, after a +. For update_file: hunks that start with a line @@, ` +
			`in which a line starts with a space if it stays, - if it goes, and + if it is new. No file headers or line numbers."}},"required":["type","path"]}`),
		member: "operation", body: patchOperation,
		result: func(item object) (string, bool) {
			status := item.Get("status").Text()
			return cmp.Or(item.Get("output").Text(), status), status == "failed"
		},
	},
}

// builtInOf returns the name of the tool whose item or declaration o is, if its type
// ends in suffix. It is empty for any other, and for a shell in the provider's container.
func builtInOf(o object, suffix string) string {
	name, found := strings.CutSuffix(o.Get("type").Text(), suffix)
	if !found || builtIns[name].member == "" || strings.HasPrefix(typeOf(o.Get("environment")), "container") {
		return ""
	}
	return name
}

// arguments returns those of the call that has this item.
func (b builtIn) arguments(item object) string {
	body := slices.Clone(item.Get(b.member).Object())
	if b.member == "action" {
		body = body.Without("type")
	}
	for _, m := range slices.Clone(body) {
		if m.Value.IsNull() || string(m.Value.Compact()) == "{}" {
			body = body.Without(m.Key)
		}
	}
	return string(body.Value().Compact())
}

// complaint returns shell text that only tells the model what its arguments lacked.
func complaint(lack string) string {
	return fmt.Sprintf("echo 'Nothing was run: %s must be a list of strings.' >&2; false", lack)
}

// stringList returns a list that holds strings alone, or else nil.
func stringList(v value) value {
	list := v.List()
	if len(list) == 0 || slices.ContainsFunc(list, func(item value) bool { return !item.IsString() }) {
		return nil
	}
	return v
}

func onlyString(v value) value {
	if !v.IsString() {
		return nil
	}
	return v
}

func onlyCount(v value) value {
	if v.Int() <= 0 {
		return nil
	}
	return value(fmt.Sprint(v.Int()))
}

func shellAction(args object) value {
	commands := stringList(args.Get("commands"))
	if commands == nil {
		return build("commands", []value{rawjson.String(complaint("commands"))})
	}
	return build("commands", commands, "timeout_ms", onlyCount(args.Get("timeout_ms")), "max_output_length", onlyCount(args.Get("max_output_length")))
}

func localShellAction(args object) value {
	env, command := object{}, stringList(args.Get("command"))
	if command == nil {
		return build("type", "exec", "command", []value{rawjson.String("sh"), rawjson.String("-c"), rawjson.String(complaint("command"))}, "env", value("{}"))
	}
	for _, m := range args.Get("env").Object() {
		if m.Value.IsString() {
			env = append(env, m)
		}
	}
	return build("type", "exec", "command", command, "env", env.Value(),
		"working_directory", onlyString(args.Get("working_directory")), "timeout_ms", onlyCount(args.Get("timeout_ms")))
}

func patchOperation(args object) value {
	if nested := args.Get("operation"); nested.IsObject() { // as OpenAI's own models know it
		args = nested.Object()
	}
	kind, path, diff := args.Get("type").Text(), onlyString(args.Get("path")), onlyString(args.Get("diff"))
	switch {
	case path.Text() == "":
	case kind == "delete_file":
		return build("type", kind, "path", path)
	case diff != nil && (kind == "create_file" || kind == "update_file"):
		return build("type", kind, "path", path, "diff", diff)
	}
	return build("type", "update_file", "path", "(nothing was changed: the call needs type, path and diff)", "diff", "@@\n")
}

// shellResult gives each command's output, and after it how the command ended if that was not well.
func shellResult(item object) (text string, isError bool) {
	if output := item.Get("output"); output.IsString() {
		return output.Text(), false
	}
	var all strings.Builder
	add := func(piece string) {
		if piece != "" && all.Len() > 0 && !strings.HasSuffix(all.String(), "\n") {
			all.WriteByte('\n')
		}
		all.WriteString(piece)
	}
	for _, one := range item.Get("output").Elements() {
		add(one.Get("stdout").Text())
		add(one.Get("stderr").Text())
		outcome := one.Get("outcome")
		if code := outcome.Get("exit_code").Int(); code != 0 {
			add(fmt.Sprintf("Exit code %d", code))
			isError = true
		}
		if typeOf(outcome) == "timeout" {
			add("Timed out")
			isError = true
		}
	}
	return all.String(), isError
}

// readBuiltInResult reads the item that answers a call to the tool of this name.
func readBuiltInResult(d *decoder, name string, item object) trace.Message {
	d.unrelayable = "an item of type " + name + "_call_output"
	key := "call_id"
	if name == "local_shell" && item.Get(key).IsNull() { // OpenAI's SDK has this one name its call by id
		key = "id"
	}
	text, isError := builtIns[name].result(item)
	return trace.Message{Role: trace.Tool, ToolCallID: d.text(item, "", key), Content: trace.Text(text), IsError: isError}
}
