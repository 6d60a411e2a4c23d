//! Uses a fast counter only to fill the gaps between reads of a trusted clock.
//!
//! An *anchor* is an offset from the counter to the time, which is valid while the estimate is
//! below `valid_until`. Time never steps back, whatever the counter's speed:
//!
//! - A call that finds the anchor expired returns at least `valid_until`, which is above every
//!   estimate that the anchor gave. If the counter ran fast, time stands still until the trusted
//!   clock catches up, and only then is the anchor replaced.
//! - Such a call raises `floor` to its result, and no estimate below the floor is returned.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicU64, const_fn};

/// How long the counter is trusted after an anchor, and so how long a jump can mislead.
const TRUSTED_NANOS: u64 = 500_000;

/// Two counter reads further apart than this do not locate the trusted reading between them.
const MAX_BRACKET_NANOS: u64 = 5_000;

/// An estimate further below the floor than this means that the counter has jumped back.
const MAX_LAG_NANOS: u64 = 50_000;

/// The two clocks, both in nanoseconds.
pub(crate) trait Sources {
    /// Fast, but from any origin, at not quite the right speed, and free to jump.
    fn read_counter(&self) -> u64;
    fn read_trusted(&self) -> u64;
}

pub(crate) struct Anchor {
    /// Added to the counter, wrapping, to get the time.
    offset: AtomicU64,
    valid_until: AtomicU64,
    floor: AtomicU64,
    /// The `valid_until` of the newest anchor that a thread has claimed the right to publish.
    claimed_until: AtomicU64,
}

impl Anchor {
    const_fn! {
        /// Starts expired.
        pub(crate) const fn new() -> Self {
            Self {
                offset: AtomicU64::new(0),
                valid_until: AtomicU64::new(0),
                floor: AtomicU64::new(0),
                claimed_until: AtomicU64::new(0),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn read_time(&self, sources: &impl Sources) -> u64 {
        // Pairs with the store in `read_trusted_time`: the offset is no older than this bound. A newer
        // offset gives estimates past the bound.
        let valid_until = self.valid_until.load(Acquire);
        let estimate = sources.read_counter().wrapping_add(self.offset.load(Relaxed));
        // Relaxed: coherence shows the floor to every call that starts after it was raised.
        if estimate < valid_until && estimate >= self.floor.load(Relaxed) {
            estimate
        } else {
            self.read_trusted_time(sources, valid_until)
        }
    }

    #[cold]
    #[inline(never)]
    fn read_trusted_time(&self, sources: &impl Sources, valid_until: u64) -> u64 {
        // The caller's estimate may predate a suspension, which would look like a jump back.
        let floor = self.floor.load(Relaxed);
        let before = sources.read_counter();
        let estimate = before.wrapping_add(self.offset.load(Relaxed));
        if estimate < valid_until
            && floor < valid_until
            && floor.saturating_sub(estimate) <= MAX_LAG_NANOS
        {
            // A racing call read the trusted clock just after this anchor was measured.
            return floor.max(estimate);
        }
        let trusted = sources.read_trusted();
        let after = sources.read_counter();
        let now = trusted.max(valid_until);
        let now = self.floor.fetch_max(now, Relaxed).max(now);
        let next_bound = trusted + TRUSTED_NANOS;
        if trusted >= valid_until
            && after.wrapping_sub(before) <= MAX_BRACKET_NANOS
            // One thread replaces each anchor. While it is suspended, the others come here.
            && self.claimed_until.compare_exchange(valid_until, next_bound, Relaxed, Relaxed).is_ok()
        {
            self.offset.store(trusted.wrapping_sub(after), Relaxed);
            self.valid_until.store(next_bound, Release);
        }
        now
    }
}

#[cfg(all(test, not(atomic_limiter_loom)))]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// A counter that runs `ppm` off true time. Each reading of either clock takes 10 ns.
    #[derive(Default)]
    struct Script {
        time: Cell<u64>,
        ppm: i64,
        jump: Cell<i64>,
        stall_in_trusted_read: Cell<u64>,
    }

    impl Script {
        fn advance_time(&self, nanos: u64) -> u64 {
            self.time.set(self.time.get() + nanos);
            self.time.get()
        }

        fn measure_error(&self, anchor: &Anchor) -> u64 {
            anchor.read_time(self).abs_diff(self.time.get())
        }
    }

    impl Sources for Script {
        fn read_counter(&self) -> u64 {
            let time = self.advance_time(10);
            let drift = i128::from(time) * i128::from(self.ppm) / 1_000_000;
            time.wrapping_add_signed(drift as i64).wrapping_add_signed(self.jump.get())
        }

        fn read_trusted(&self) -> u64 {
            let time = self.advance_time(10);
            self.advance_time(self.stall_in_trusted_read.take());
            time
        }
    }

    #[test]
    fn drifting_counter_stays_close_for_decades() {
        for ppm in [-2_000, 0, 38, 2_000] {
            let script = Script { ppm, ..Script::default() };
            let anchor = Anchor::new();
            for step in 0..30_000 {
                script.advance_time(if step % 100 == 0 {
                    30 * 86_400 * 1_000_000_000
                } else {
                    17_000
                });
                assert!(script.measure_error(&anchor) < 2_000, "{ppm} ppm, step {step}");
            }
        }
    }

    #[test]
    fn time_never_steps_back_at_any_calibration_error() {
        for ppm in [-500_000, -1_000, 0, 4_543, 50_000, 1_000_000] {
            let (script, anchor) = (Script { ppm, ..Script::default() }, Anchor::new());
            let times: Vec<u64> = (0..500_000).map(|_| anchor.read_time(&script)).collect();
            assert!(times.is_sorted(), "{ppm} ppm");
        }
    }

    /// Another thread anchors first, and less precisely, while this one reads the trusted clock.
    #[test]
    fn losing_the_race_to_anchor_never_steps_back() {
        struct Racing<'a>(&'a Script, &'a Anchor, Cell<bool>);

        impl Sources for Racing<'_> {
            fn read_counter(&self) -> u64 {
                self.0.read_counter()
            }

            fn read_trusted(&self) -> u64 {
                if self.2.take() {
                    self.0.stall_in_trusted_read.set(3_000);
                    self.1.read_time(self.0);
                }
                self.0.read_trusted()
            }
        }

        let script = Script { ppm: -1_000, ..Script::default() };
        let anchor = Anchor::new();
        script.advance_time(10_000_000);
        let first = anchor.read_time(&Racing(&script, &anchor, Cell::new(true)));
        assert!(anchor.read_time(&script) >= first);
    }

    /// A call that found the last anchor expired resumes late, while this one is suspended.
    #[test]
    fn suspension_is_not_taken_for_a_jump() {
        struct Suspended<'a>(&'a Script, &'a Anchor, Cell<bool>);

        impl Sources for Suspended<'_> {
            fn read_counter(&self) -> u64 {
                let counter = self.0.read_counter();
                if self.2.take() {
                    self.0.advance_time(100_000);
                    self.1.read_trusted_time(self.0, 0);
                }
                counter
            }

            fn read_trusted(&self) -> u64 {
                self.0.read_trusted()
            }
        }

        let (script, anchor) = (Script::default(), Anchor::new());
        anchor.read_time(&script);
        let time = anchor.read_time(&Suspended(&script, &anchor, Cell::new(true)));
        assert!(time.abs_diff(script.time.get()) < 100, "{time}");
    }

    #[test]
    fn counter_jump_is_corrected_within_a_millisecond() {
        for size in [60_000, 300_000, 499_000, 2_000_000, 1 << 50] {
            for (jump, age) in [(size, 0), (-size, 0), (size, 490_000), (-size, 490_000)] {
                let script = Script::default();
                let anchor = Anchor::new();
                anchor.read_time(&script);
                script.advance_time(age);
                script.jump.set(jump);
                for elapsed in (0..2_000_000).step_by(10_000) {
                    let allowed = if elapsed < 1_000_000 { TRUSTED_NANOS + 100 } else { 100 };
                    assert!(
                        script.measure_error(&anchor) < allowed,
                        "jump {jump} after {elapsed} ns"
                    );
                    script.advance_time(10_000);
                }
            }
        }
    }

    #[test]
    fn anchor_measured_across_a_stall_is_discarded() {
        let script = Script::default();
        let anchor = Anchor::new();
        script.stall_in_trusted_read.set(200_000);
        anchor.read_time(&script);
        assert!(script.measure_error(&anchor) < 100);
    }
}
