use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU64;

use crate::anchor::{Anchor, Sources};
use crate::wall::{SystemOffset, WallClock};

/// True time, and a counter that runs at this many thousandths of its speed.
struct Drifting(AtomicU64, u64);

impl Sources for Drifting {
    fn read_counter(&self) -> u64 {
        self.read_trusted() / 1_000 * self.1
    }

    fn read_trusted(&self) -> u64 {
        self.0.fetch_add(0, Relaxed)
    }
}

/// After 300 ms, an old offset with a new anchor would be 300 µs wrong and still look fresh.
#[test]
fn old_offset_never_meets_new_anchor() {
    loom::model(|| {
        let sources = Drifting(AtomicU64::new(0), 999);
        let shared = Rc::new((Anchor::new(), sources));
        let other = shared.clone();
        let thread = loom::thread::spawn(move || other.0.read_time(&other.1));
        let (anchor, sources) = &*shared;
        sources.0.fetch_add(300_000_000, Relaxed);
        anchor.read_time(sources);
        thread.join().unwrap();
        sources.0.fetch_add(400_000, Relaxed);
        let now = anchor.read_time(sources);
        assert!(now.abs_diff(300_400_000) <= 400, "{now}");
    });
}

/// A call that starts after another has returned must not read an earlier time.
#[test]
fn racing_anchors_never_step_back() {
    // In the last case the counter passes the anchor's bound long before true time does.
    for (speed, elapsed) in [(999, 496_000), (1_005, 496_000), (2_000, 496_000), (2_000, 249_000)] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(4);
        model.check(move || {
            let shared = Rc::new((Anchor::new(), Drifting(AtomicU64::new(1_000_000), speed)));
            let other = shared.clone();
            let (anchor, sources) = &*shared;
            anchor.read_time(sources);
            sources.0.fetch_add(elapsed, Relaxed);
            let thread = loom::thread::spawn(move || other.0.read_time(&other.1));
            let first = anchor.read_time(sources);
            sources.0.fetch_add(6_000, Relaxed);
            let second = anchor.read_time(sources);
            let theirs = thread.join().unwrap();
            assert!(first <= second && anchor.read_time(sources) >= second.max(theirs));
        });
    }
}

const SECOND: u64 = 1_000_000_000;

std::thread_local! {
    /// The monotonic time, and how far the system's time is ahead of it.
    static SYSTEM_TIME: std::cell::Cell<(u64, i64)> = const { std::cell::Cell::new((0, 0)) };
}

fn create_wall_clock() -> WallClock {
    let system = SystemOffset::new(|| SYSTEM_TIME.get());
    WallClock { offset: 0, system: Some(Box::leak(Box::new(system))) }
}

fn read_unix_time(clock: WallClock, now: u64, offset_seconds: u64) -> u64 {
    SYSTEM_TIME.set((now, (offset_seconds * SECOND).cast_signed()));
    clock.load_mapping(now).to_unix_time(now)
}

#[test]
fn unix_time_follows_step_forward_and_stands_still_after_step_back() {
    loom::model(|| {
        let clock = create_wall_clock();
        let readings = [(1, 1_000), (2, 5_000), (3, 4_000), (500, 4_000), (1_010, 4_000)];
        let times = readings
            .map(|(seconds, offset)| read_unix_time(clock, seconds * SECOND, offset) / SECOND);
        assert_eq!(times, [1_001, 5_002, 5_002, 5_002, 5_010]);
    });
}

#[test]
fn racing_callers_never_see_unix_time_step_back() {
    loom::model(|| {
        let clock = create_wall_clock();
        let before = read_unix_time(clock, SECOND, 5_000);
        let read_after_step = move || assert!(read_unix_time(clock, 2 * SECOND, 4_000) >= before);
        let thread = loom::thread::spawn(read_after_step);
        read_after_step();
        thread.join().unwrap();
    });
}
