package timelimit

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

// endsIn waits for ctx, on the fake clock.
func endsIn(t *testing.T, ctx context.Context, want time.Duration, cause string) {
	t.Helper()
	began := time.Now()
	<-ctx.Done()
	if got := time.Since(began); got != want || context.Cause(ctx).Error() != cause {
		t.Errorf("ended after %v with %q, want %v and %q", got, context.Cause(ctx), want, cause)
	}
}

func TestALimitLeftAloneIsATimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := With(t.Context(), time.Minute)
		defer cancel()
		if deadline, ok := ctx.Deadline(); !ok || time.Until(deadline) != time.Minute {
			t.Errorf("the deadline is %v, %v", deadline, ok)
		}
		endsIn(t, ctx, time.Minute, "timed out after 1m0s")
		if !errors.Is(ctx.Err(), context.DeadlineExceeded) {
			t.Errorf("the error is %v", ctx.Err())
		}
	})
}

func TestAPauseStopsEveryClockAndEveryCharge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		outer, cancel := With(t.Context(), 10*time.Second)
		defer cancel()
		inner, cancel := With(outer, 5*time.Second)
		defer cancel()
		time.Sleep(time.Second)

		resume, meter := Pause(inner), NewMeter(inner)
		if deadline, ok := inner.Deadline(); ok {
			t.Errorf("a stopped clock has the deadline %v", deadline)
		}
		time.Sleep(time.Hour)
		meter.Charge(time.Hour)
		meter.Close()
		time.Sleep(time.Hour)
		resume()

		endsIn(t, inner, 4*time.Second, "timed out after 5s")
		endsIn(t, outer, 5*time.Second, "timed out after 10s")
	})
}

func TestUnderAMeterOnlyChargesCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		outer, cancel := With(t.Context(), 3*time.Second)
		defer cancel()
		inner, cancel := With(outer, 5*time.Second)
		defer cancel()
		meter := NewMeter(inner)
		defer meter.Close()
		time.Sleep(time.Hour)
		meter.Charge(2 * time.Second)
		if meter.Left() != time.Second || inner.Err() != nil {
			t.Errorf("%v is left, and the error is %v", meter.Left(), inner.Err())
		}
		meter.Charge(time.Second)
		endsIn(t, inner, 0, "timed out after 3s")
	})
}
