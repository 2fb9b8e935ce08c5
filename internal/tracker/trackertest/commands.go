// Package trackertest makes random work for tests of file tracking.
package trackertest

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

// Commands returns shell text that does count things to a few paths. Some of them fail, and some write what no second run would.
func Commands(random *rand.Rand, count int) string {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	path := func() string {
		return pick("", "", "d/", "e/", "d/e/") + pick("a", "b", "d", "e", "'c c'", `"$(printf 'x\351')"`)
	}
	script := "mkdir -p d/e e"
	for range count {
		command := pick(
			"echo N > P", "echo N >> P", "head -c 20 /dev/urandom > P", "date +%N >> P", ": > P", "truncate -s 3 P",
			"mkdir -p P", "rm -rf P", "rm -f P", "mv P Q", "mv -T P Q", "cp -a P Q", "sed -i s/1/2/ P", "touch -d @N P",
			"ln P Q", "ln -f P Q", "ln P t && echo N >> t; rm -f t", "ln -sfn a P", "ln -sfn missing P",
			"chmod 700 P", "chmod 755 P", "chmod g+w,o-r P",
		)
		script += "; " + strings.NewReplacer("%N", "%N", "N", fmt.Sprint(random.IntN(1000)), "P", path(), "Q", path()).Replace(command)
	}
	return script
}
