use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU64;

use crate::anchor::{Anchor, Sources};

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
