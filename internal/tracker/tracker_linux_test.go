package tracker

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/tracker/trackertest"
	"github.com/interpose/interpose/trace"
)

type rig struct {
	*testing.T
	*Tracker
	dir string
}

func newRig(t *testing.T, setup string, watch ...string) rig {
	r := rig{T: t, dir: t.TempDir()}
	r.Tracker = New(Config{Folders: map[string]string{".": r.dir, files.Home: t.TempDir()}, Processes: func() []Process { return nil }})
	r.shell(setup)
	r.do(files.Order{Start: true})
	r.do(files.Order{Look: &files.Look{Setup: true, Watch: watch}})
	t.Cleanup(func() { r.shell("chmod -R u+rwx .") })
	return r
}

func (r rig) shell(script string) {
	cmd := exec.Command("sh", "-c", script)
	cmd.Dir = r.dir
	cmd.Run() // a random command may fail
}

func (r rig) do(o files.Order) files.Report {
	r.Helper()
	report, err := r.Do(o)
	if err != nil {
		r.Fatal(err)
	}
	return report
}

func (r rig) after(script string) files.Report {
	r.Helper()
	r.shell(script)
	return r.do(files.Order{Look: &files.Look{}})
}

func (r rig) expect(script, want string) {
	r.Helper()
	report := r.after(script)
	if got := fmt.Sprint(files.Changes(report.Step.Edits), report.Step.Touched, report.Blind); got != want {
		r.Errorf("%s: got %s, want %s", script, got, want)
	}
}

// onDisk returns the type, permissions and contents of each path, without the tracker's help.
func (r rig) onDisk() map[string]string {
	found := map[string]string{}
	filepath.WalkDir(r.dir, func(path string, entry fs.DirEntry, _ error) error {
		info, _ := entry.Info()
		content, _ := os.Readlink(path)
		if info.Mode().IsRegular() {
			data, _ := os.ReadFile(path)
			content = fmt.Sprintf("%x", sha256.Sum256(data))
		}
		if path != r.dir {
			found[files.Spell(path[len(r.dir)+1:])] = fmt.Sprintf("%o %s", info.Mode().Perm(), files.Spell(content))
		}
		return nil
	})
	return found
}

func TestStepsAddUpToTheFilesAndCanBeReversed(t *testing.T) {
	for seed := range uint64(10) {
		random, r := rand.New(rand.NewPCG(seed, 0)), newRig(t, "")
		if seed%5 == 4 { // as if the kernel had no queue to spare
			r.events = &events{}
		}
		var steps []trace.FileStep
		for range 12 {
			before, script := r.onDisk(), trackertest.Commands(random, 5)
			step := r.after(script).Step
			steps = append(steps, step)
			if random.IntN(3) == 0 {
				want := map[string]trace.File{}
				for _, edit := range step.Edits {
					want[edit.Path] = edit.Before
				}
				r.do(files.Order{Restore: want})
				steps = append(steps, r.after("").Step)
				if left := files.Net(steps[len(steps)-2:]); len(left) > 0 || !maps.Equal(r.onDisk(), before) {
					t.Fatalf("seed %d: the reverse of %s left %v", seed, script, left)
				}
			}
			told := map[string]string{}
			for _, edit := range files.Net(steps) {
				told[edit.Path] = fmt.Sprintf("%o %s", edit.After.Mode&0o777, edit.After.Hash+edit.After.Target)
			}
			if !maps.Equal(told, r.onDisk()) {
				t.Fatalf("seed %d: after %s\nthe steps say %v\nand the disk   %v", seed, script, told, r.onDisk())
			}
		}
	}
}

func TestAWriteIsSeenUnderAnyName(t *testing.T) {
	r := newRig(t, "mkdir d; echo 0 > d/f")
	for i, script := range []string{
		"ln d/f x; echo %d > x; rm x",
		"ln d/f x; echo %d > x; : > y; mv y x; rm x",
		"ln d/f x; mv x y; echo %d > y; rm y",
		"mkdir e; ln d/f e/x; echo %d > e/x; rm -r e",
		"cp -p d/f ref; echo %d > d/f; touch -r ref d/f; rm ref",
		"cp -a d e; echo %d > e/f; rm -r d; mv e d",
		"echo %d > d/f",
	} {
		r.expect(fmt.Sprintf(script, i+1), "[{d/f modified}] []")
	}
}

func TestALockedFileIsFollowedAndItsReadingIsNoTouch(t *testing.T) {
	r := newRig(t, "mkdir d; echo 0 > d/key; echo 0 > other", "d")
	r.expect("chmod 0 d/key other d", "[{d modified} {d/key modified} {other modified}] [d/key]")
	r.expect("mkdir e; rmdir e", "[] []")
	r.expect("chmod 755 d; chmod 644 d/key; mv d/key k", "[{d modified} {d/key deleted} {k added}] [d/key]")
	r.expect("ls -lR; find .", "[] []")
	r.expect("cat k", "[] [d/key]")
}

func TestAnOverflowNeverPassesForUntouched(t *testing.T) {
	r := newRig(t, ": > a; : > b; : > key", "*")
	limit, _ := os.ReadFile("/proc/sys/fs/inotify/max_queued_events")
	var size int
	fmt.Sscan(string(limit), &size)
	r.watch.queue.Lock() // as if the init got no time on the CPU
	for i := range size {
		os.ReadFile(filepath.Join(r.dir, []string{"a", "b"}[i%2]))
	}
	r.shell("cat key")
	r.watch.queue.Unlock()
	if report := r.after(""); !strings.Contains(report.Blind, "the kernel lost some") {
		t.Errorf("got %+v", report)
	}
}

func TestWhatCannotBeFollowedIsSaid(t *testing.T) {
	r := newRig(t, "ln -s /etc/passwd key")
	if _, err := r.Do(files.Order{Look: &files.Look{Watch: []string{"key"}}}); err == nil {
		t.Error("a link out of the workspace was watched")
	}
	name := strings.Repeat("x", 250)
	deep := strings.Join(slices.Repeat([]string{name}, 9), "/")
	if report := r.after(fmt.Sprintf("mkdir -p a/%[1]s b/%[1]s; mv a b/%[1]s", deep)); !strings.Contains(report.Blind, "is longer than") {
		t.Errorf("got %.200v", report)
	}
}
