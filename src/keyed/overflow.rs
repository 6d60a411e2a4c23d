//! The limiters that keys share while the table is full.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use crate::policy::algorithm::Algorithm;
use crate::policy::{Policy, State};
use crate::sync::{AtomicU64, Mutex};

pub(super) struct Overflow<P: Policy> {
    pub policy: P,
    /// Made when the table is first full.
    limiters: OnceLock<Box<[Shared<P>]>>,
    decisions: CachePadded<AtomicU64>,
}

pub(super) struct Shared<P: Policy> {
    pub state: State<P>,
    /// Held to charge the state, and to copy it.
    pub lock: Mutex<()>,
}

impl<P: Policy> Overflow<P> {
    pub fn new(policy: P) -> Self {
        Self {
            policy: policy.for_sharing(),
            limiters: OnceLock::new(),
            decisions: CachePadded::new(AtomicU64::new(0)),
        }
    }

    /// The limiter for this hash, if the table has ever been full.
    pub fn get(&self, hash: u32) -> Option<&Shared<P>> {
        self.limiters.get().map(|limiters| &limiters[hash as usize % limiters.len()])
    }

    /// Counts a decision that is about to be made, and makes `count` limiters if there are none.
    pub fn open(&self, count: impl FnOnce() -> usize) {
        let shared = |_| Shared { state: self.policy.algorithm().rested(0), lock: Mutex::new(()) };
        self.limiters.get_or_init(|| (0..count()).map(shared).collect());
        self.decisions.fetch_add(1, Relaxed);
    }

    pub fn decisions(&self) -> u64 {
        self.decisions.load(Relaxed)
    }
}
