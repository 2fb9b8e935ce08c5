package control

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
)

var document = sync.OnceValue(func() object {
	doc, err := jsonschema.UnmarshalJSON(bytes.NewReader(openAPI))
	if err != nil {
		panic(err)
	}
	return doc.(object)
})

// at returns the object at this place in the document, or nil.
func at(place ...string) object {
	node := document()
	for _, key := range place {
		node, _ = node[key].(object)
	}
	return node
}

var schemas sync.Map

// validate checks a JSON text against the schema at this place. A member that the
// schema does not name is an error here, so the document cannot fall behind.
func validate(text []byte, place ...string) error {
	key := strings.Join(place, " ")
	schema, ok := schemas.Load(key)
	if !ok {
		strict := maps.Clone(at(append(place, "schema")...))
		if strict == nil {
			return fmt.Errorf("the document has no %s", key)
		}
		if strict["$ref"] != nil {
			strict["unevaluatedProperties"] = false
		}
		strict["components"] = at("components")
		compiler := jsonschema.NewCompiler()
		compiler.AddResource("schema.json", strict)
		schema = compiler.MustCompile("schema.json")
		schemas.Store(key, schema)
	}
	value, err := jsonschema.UnmarshalJSON(bytes.NewReader(text))
	if err != nil {
		return err
	}
	return schema.(*jsonschema.Schema).Validate(value)
}

var idInPath = regexp.MustCompile(`^(/api/\w+/)[^/]+`)

// conform holds one real exchange to the document.
func conform(t *testing.T, req *http.Request, body string, resp *http.Response, reply []byte) {
	t.Helper()
	if strings.HasPrefix(req.URL.Path, "/r/") || strings.HasPrefix(req.URL.Path, "/v1") {
		return
	}
	path, method := idInPath.ReplaceAllString(req.URL.Path, "$1{id}"), strings.ToLower(req.Method)
	media, _, _ := strings.Cut(resp.Header.Get("Content-Type"), ";")
	place := []string{"paths", path, method, "responses", strconv.Itoa(resp.StatusCode), "content", media}
	values := [][]byte{reply}
	switch {
	case resp.StatusCode >= 400:
		place = []string{"components", "responses", "Error", "content", media}
	case media == "application/x-ndjson":
		values = slices.Collect(bytes.Lines(reply))
	case media == "text/plain":
		values[0], _ = json.Marshal(string(reply))
	}
	for _, value := range values {
		if err := validate(value, place...); err != nil {
			t.Errorf("the reply to %s %s is not as documented: %v", req.Method, path, err)
		}
	}
	if resp.StatusCode < 300 && strings.HasPrefix(body, "{") {
		if err := validate([]byte(body), "paths", path, method, "requestBody", "content", "application/json"); err != nil {
			t.Errorf("%s %s took a body that is not documented: %v", req.Method, path, err)
		}
	}
}

func TestOpenAPIDescribesExactlyTheRoutes(t *testing.T) {
	f := startWithRuns(t)
	var documented, served []string
	for _, route := range f.routes.Routes() {
		served = append(served, route.Method+" "+strings.ReplaceAll(route.Path, ":id", "{id}"))
	}
	for path := range at("paths") {
		for method := range at("paths", path) {
			route := strings.ToUpper(method) + " " + path
			documented = append(documented, route)

			_, public := at("paths", path, method)["security"]
			if status, _ := f.send("", route, ""); public != (status != 401) {
				t.Errorf("%s answers %d without a key", route, status)
			}
			// The refusal of an unknown field lists the known ones.
			if members := at("paths", path, method, "requestBody", "content", "application/json", "schema", "properties"); members != nil {
				f.expect(400, "the fields are "+strings.Join(slices.Sorted(maps.Keys(members)), ", ")+`"`, route, `{"?":1}`)
			}
		}
	}
	slices.Sort(documented)
	slices.Sort(served)
	if !slices.Equal(documented, served) {
		t.Errorf("documented: %q\nserved: %q", documented, served)
	}
}
